"""What `booted.py` runs inside the emulated machine, as root, at each boot. It has only the standard library."""

import hashlib
import json
import os
import shlex
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

USER, USER_ID, SERVICE_USER = "user", 1000, "llm"
ENGINE, MODEL = "/opt/engine/bin/llama-server", "/opt/check/tiny.gguf"
FINISHED = "The checks are over."
_ONEBIT = "/opt/onebit/bin/onebit"
_KEY, _KEY_FILE = "a-key-that-only-root-can-read", Path("/etc/onebit.key")
_REBOOTED = Path("/var/lib/check-rebooted")
_PATIENCE = 600


def run(*argv: str, login: str | None = None) -> subprocess.CompletedProcess[str]:
    """With `login`, the command has a login session of that user to itself, which ends with it."""
    command = ["runuser", "--login", login, "--command", shlex.join(argv)] if login else list(argv)
    return subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE)


def until(condition: Callable[[], object], seconds: float = _PATIENCE) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(3)
    return True


@dataclass(frozen=True)
class Unit:
    profile: str
    port: int
    system: bool = False
    socket: bool = False

    @property
    def name(self) -> str:
        return f"onebit-{self.profile}.service"

    def systemctl(self, *args: str) -> subprocess.CompletedProcess[str]:
        if self.system:
            return run("systemctl", *args)
        as_user = ("setpriv", f"--reuid={USER}", "env", f"XDG_RUNTIME_DIR=/run/user/{USER_ID}")
        return run(*as_user, "systemctl", "--user", *args)

    def show(self, setting: str) -> str:
        return self.systemctl("show", "--value", "--property", setting, self.name).stdout.strip()

    def journal(self, *options: str) -> str:
        field = "_SYSTEMD_UNIT" if self.system else "_SYSTEMD_USER_UNIT"
        return run("journalctl", "--boot", "--output=cat", *options, f"{field}={self.name}").stdout

    def expect(self, holds: object, what: str, evidence: object = "") -> None:
        print(f"{'passed' if holds else 'FAILED'}: {self.name} {what}")
        if not holds:
            print(evidence, self.systemctl("status", "--lines=0", self.name).stdout, self.journal("-n", "25"))

    def write_profile(self, **changes: object) -> None:
        owner = SERVICE_USER if self.system else USER
        settings = {"model": MODEL, "llama_server": ENGINE, "device": "cpu", "threads": 1, "parallel": 1}
        settings |= {"ctx_size": 256, "cache_ram": 0, "port": self.port}
        if self.system:
            settings["api_key_file"] = str(_KEY_FILE)
        path = Path(f"/home/{owner}/.config/onebit/profiles/{self.profile}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings | changes))
        run("chown", "-R", owner, f"/home/{owner}/.config")

    def request(self, path: str, body: object = None) -> dict:
        """Empty if there is no good answer."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_KEY}"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        with suppress(OSError), urllib.request.urlopen(request, timeout=_PATIENCE) as answer:
            return json.load(answer)
        return {}

    def answers(self) -> bool:
        return self.request("/completion", {"prompt": "Hello", "n_predict": 2}).get("tokens_predicted") == 2

    def status(self) -> dict:
        return self.request("/onebit/status")

    def context(self) -> int | None:
        return self.status().get("models", [{}])[0].get("ctx_per_slot")


UNITS = (Unit("chat", 8001), Unit("lazy", 8002, socket=True), Unit("shared", 8003, system=True))


def check_start(unit: Unit) -> None:
    unit.write_profile()
    install = (_ONEBIT, "service", "install", unit.profile, *(["--socket"] if unit.socket else []))
    done = run(*install, "--system", "--run-as", SERVICE_USER) if unit.system else run(*install, login=USER)
    unit.expect(done.returncode == 0, "is installed", done.stderr)
    done = unit.systemctl(
        "enable", "--now", f"onebit-{unit.profile}.{'socket' if unit.socket else 'service'}"
    )
    if unit.socket:
        unit.expect(unit.show("ActiveState") == "inactive", "waits for a connection")
    unit.expect(done.returncode == 0 and unit.answers(), "starts, and answers its first request", done.stderr)
    done = run(_ONEBIT, "status", "--json", "--port", str(unit.port))
    unit.expect(done.returncode == 0, "is found by root's `onebit status`", done.stderr)


def check_reload(unit: Unit) -> None:
    unit.write_profile(ctx_size=512)
    done = unit.systemctl("reload", unit.name)
    unit.expect(
        done.returncode == 0 and unit.context() == 512, "has reloaded when systemctl returns", done.stderr
    )
    unit.write_profile(ctx_sise=1024)
    unit.expect(unit.systemctl("reload", unit.name).returncode, "fails a reload with a bad profile")
    unit.expect("ctx_sise" in unit.show("StatusText"), "says why in its status line")
    unit.expect("ctx_sise" in unit.journal("--priority=err"), "says why at error priority")
    unit.expect(unit.answers() and unit.context() == 512, "serves on as before")
    unit.write_profile()


def check_comeback(number: signal.Signals, what: str) -> None:
    before = {unit: unit.status() for unit in UNITS}
    for status in before.values():
        os.kill(status["pid"], number)
    for unit, status in before.items():
        old = (status["pid"], status["models"][0]["engine_pid"])
        gone = until(lambda old=old: not any(os.path.exists(f"/proc/{pid}") for pid in old))
        # Asked first, since a connection would start a socket unit by itself.
        restarted = until(lambda unit=unit: unit.show("SubState") == "running")
        unit.expect(
            gone and restarted and unit.answers(), f"comes back after {what}, with no engine left over"
        )


def check_upgrade() -> None:
    """The code changes under the servers, and each unit is made to look as another release wrote it."""
    with next(Path("/opt/onebit/lib").glob("*/site-packages/onebit/__init__.py")).open("a") as file:
        file.write("# A later commit.\n")
    before = {unit: unit.status()["pid"] for unit in UNITS}
    for unit in UNITS:
        path = Path(unit.show("FragmentPath"))
        text = path.read_text().partition("\n")[2].replace("RestartSec=10", "RestartSec=11")
        seal = hashlib.sha256(text.encode()).hexdigest()[:16]
        path.write_text(f"# Written by onebit, format 1, seal {seal}.\n{text}")
        unit.systemctl("daemon-reload")
    as_root, as_user = run(_ONEBIT, "upgrade"), run(_ONEBIT, "upgrade", login=USER)
    for unit, pid in before.items():
        said = (as_root if unit.system else as_user).stderr
        unit.expect(unit.show("RestartUSec") == "10s", "is rewritten by an upgrade", said)
        now = unit.status().get("pid")
        unit.expect(
            now != pid and str(now) == unit.show("MainPID") and unit.answers(), "is restarted by it", said
        )
    done = run(_ONEBIT, "upgrade")
    UNITS[-1].expect("up to date" in done.stdout, "is left alone by a second upgrade", done.stderr)


def check_bad_start(unit: Unit) -> None:
    unit.write_profile(model="/nowhere/a.gguf")
    unit.expect(unit.systemctl("restart", unit.name).returncode, "fails a start with a bad profile")
    unit.expect("/nowhere/a.gguf" in unit.show("StatusText"), "says why in its status line")
    unit.expect("/nowhere/a.gguf" in unit.journal("--priority=err"), "says why at error priority")
    unit.expect(unit.show("SubState") == "failed", "is not restarted in vain")
    unit.write_profile()


def check_logout() -> None:
    """Without lingering, a user's manager would end 10 s after the last login."""
    before = {unit: unit.status()["pid"] for unit in UNITS}
    run("true", login=USER)
    time.sleep(20)
    logins = [each for each in Path("/run/systemd/sessions").iterdir() if each.is_file()]
    logins = [each for each in logins if "CLASS=manager" not in each.read_text()]
    for unit, pid in before.items():
        unit.expect(
            not logins and unit.status().get("pid") == pid and unit.answers(), "outlives a logout", logins
        )


def first_boot() -> None:
    _KEY_FILE.touch(0o600)
    _KEY_FILE.write_text(f"admin: {_KEY}")
    run("loginctl", "enable-linger", USER)
    for check in (check_start, check_reload):
        for unit in UNITS:
            check(unit)
    check_comeback(signal.SIGKILL, "a kill")
    check_comeback(signal.SIGSTOP, "a hang")
    check_upgrade()
    check_logout()
    for unit in UNITS:
        check_bad_start(unit)


def second_boot() -> None:
    for unit in UNITS:
        unit.expect(until(unit.answers), "answers after a reboot, with nobody logged in")
    for unit in UNITS:
        uninstall = (_ONEBIT, "service", "uninstall", unit.profile)
        done = run(*uninstall, "--system") if unit.system else run(*uninstall, login=USER)
        unit.expect(done.returncode == 0 and not unit.status(), "is stopped and removed", done.stderr)


def main() -> None:
    """Its unit reboots the machine after a success, and turns it off after a failure."""
    print(run("systemctl", "--version").stdout.partition("\n")[0])
    if not _REBOOTED.exists():
        _REBOOTED.touch()
        first_boot()
        return
    second_boot()
    print(FINISHED)
    raise SystemExit("Turning the machine off.")


if __name__ == "__main__":
    main()
