"""Boot Debian under emulation, and run onebit's units on its real systemd.

A user unit, a socket unit and a system unit each start, reload, fail to reload, come back after a kill and
after a hang, are upgraded, and survive a logout and a reboot. The machine has no network. It runs conda-forge's
engine, because the emulated processor may lack instructions that this machine's own build uses.
"""

import subprocess
import tempfile
from pathlib import Path

from scripts import testbed
from scripts.machines import booted_guest
from scripts.machines.debian import Root, arguments, demand, make_root, step
from tests.support import tiny_models

_PACKAGES = (
    "python3-venv", "libgomp1", "procps", "systemd", "systemd-sysv", "udev", "dbus", "dbus-user-session",
    "libpam-systemd", "linux-image-cloud-amd64",
)  # fmt: skip
_LONGEST_RUN = "90m"
_UNIT = """\
[Unit]
After=multi-user.target
SuccessAction=reboot
FailureAction=poweroff

[Service]
ExecStart=/usr/bin/python3 -u /opt/check/guest.py
StandardOutput=tty
TTYPath=/dev/ttyS0

[Install]
WantedBy=multi-user.target
"""


def furnish(root: Root) -> None:
    root.install_onebit()
    step("Add two users, an engine, a model and the check")
    root.user(booted_guest.USER, booted_guest.USER_ID)
    root.user(booted_guest.SERVICE_USER, booted_guest.USER_ID + 1)
    if not root.path(booted_guest.ENGINE).exists():
        root.copy_in(testbed.old_engine().parents[1], "/opt/engine")
    root.copy_in(tiny_models.model(), booted_guest.MODEL)
    root.copy_in(Path(booted_guest.__file__), "/opt/check/guest.py")
    root.path("/etc/hostname").write_text("booted\n")
    root.path("/etc/systemd/system/check.service").write_text(_UNIT)
    root.run("systemctl", "--quiet", "enable", "check.service")
    root.run("systemctl", "--quiet", "mask", "serial-getty@ttyS0.service")


def boot(root: Root, disk: Path) -> list[str]:
    """Returns what the machine printed on its console, until it turned itself off."""
    step("Boot")
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root.folder, disk, "6G"], check=True)
    kernel, initrd = (max(root.path("/boot").glob(f"{name}-*")) for name in ("vmlinuz", "initrd.img"))
    options = "root=/dev/vda rw console=ttyS0 quiet systemd.show_status=no mitigations=off"
    command = [
        *("timeout", "--foreground", _LONGEST_RUN, "qemu-system-x86_64", "-accel", "tcg", "-cpu", "max"),
        # Its clock counts instructions, so a slow or busy host cannot make the units' deadlines pass.
        *("-icount", "shift=0"),
        *("-m", "3072", "-nic", "none", "-display", "none", "-monitor", "none", "-serial", "stdio"),
        *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
        *("-kernel", kernel, "-initrd", initrd, "-append", options),
    ]
    printed = []
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace"
    ) as machine:
        for line in machine.stdout:
            printed.append(line.strip())
            print(line.rstrip(), flush=True)
    return printed


def main() -> None:
    root = make_root(arguments(__doc__, "booted").parse_args().root, "trixie", _PACKAGES)
    testbed.install_packages({"qemu-system-x86_64": "qemu-system-x86", "mke2fs": "e2fsprogs"})
    furnish(root)
    with tempfile.TemporaryDirectory(dir=root.folder.parent) as folder:
        printed = boot(root, Path(folder, "disk"))
    failed = [line for line in printed if "FAILED: " in line]
    demand(booted_guest.FINISHED in printed and not failed, "every check, on both boots", "\n".join(failed))


if __name__ == "__main__":
    main()
