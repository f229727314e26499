"""A Debian system in a folder, and running commands inside it."""

import argparse
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import psutil

from scripts import testbed

CHECKOUT = Path(__file__).parents[2]
ONEBIT = "/opt/onebit/bin/onebit"
_CERTIFICATES = "/etc/ssl/certs/host.crt"
_WITH_TERMINALS = 'mount -t devpts devpts "$0" && exec "$@"'
# How this machine reaches its package indexes must hold inside too.
_APT_SETTINGS = ("Acquire::Check-Valid-Until", "Acquire::Check-Date", "Acquire::http::Proxy")
_PASSED_ON = (
    "PIP_INDEX_URL",
    "HF_ENDPOINT",
    "HF_HUB_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "ONEBIT_ENGINE_",
)


def step(text: str) -> None:
    print(f"== {text}", flush=True)


def demand(holds: object, what: str, evidence: object = "") -> None:
    if not holds:
        raise SystemExit(f"FAILED: {what}\n{evidence}")
    print(f"passed: {what}", flush=True)


def arguments(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    default = testbed.FOLDER / "roots" / name
    parser.add_argument("--root", type=Path, default=default, help="Where the system is made, or was before.")
    return parser


@dataclass(frozen=True)
class Root:
    folder: Path
    uid: int = 0
    home: str = "/root"

    def path(self, inside: str) -> Path:
        return self.folder / inside.lstrip("/")

    def command(self, *argv: object, env: Mapping[str, str] | None = None) -> list[str]:
        """It runs in a mount namespace of its own, so nothing stays mounted. No GPU shows there."""
        variables = {name: value for name, value in os.environ.items() if name.upper().startswith(_PASSED_ON)}
        variables |= {"HOME": self.home, "LANG": "C.UTF-8", "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        variables |= dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "GIT_SSL_CAINFO"), _CERTIFICATES)
        assignments = [f"{name}={value}" for name, value in (variables | dict(env or {})).items()]
        mount = ["unshare", "--mount", "sh", "-c", _WITH_TERMINALS, str(self.path("/dev/pts"))]
        enter = ["unshare", "--mount-proc", f"--root={self.folder}", f"--wd={self.home}"]
        identity = [f"--setuid={self.uid}", f"--setgid={self.uid}"]
        return [*mount, *enter, *identity, "env", "-i", *assignments, *map(str, argv)]

    def run(self, *argv: object, env: Mapping[str, str] | None = None, hours: float = 1) -> None:
        print(f"$ {shlex.join(map(str, argv))}", flush=True)
        done = subprocess.run(self.command(*argv, env=env), stdin=subprocess.DEVNULL, timeout=hours * 3600)
        if done.returncode:
            raise SystemExit(f"FAILED with status {done.returncode}.")

    def capture(self, *argv: object) -> subprocess.CompletedProcess[str]:
        print(f"$ {shlex.join(map(str, argv))}", flush=True)
        command = self.command(*argv)
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=3600)

    @contextmanager
    def running(self, *argv: object) -> Iterator[subprocess.Popen[bytes]]:
        print(f"$ {shlex.join(map(str, argv))} &", flush=True)
        with subprocess.Popen(self.command(*argv), stdin=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    family = psutil.Process(process.pid).children(recursive=True)
                    process.terminate()
                    for left in psutil.wait_procs(family, timeout=60)[1]:
                        left.kill()

    def copy_in(self, source: Path, inside: str) -> str:
        self.run("mkdir", "-p", os.path.dirname(inside))
        subprocess.run(["cp", "-aT", source, self.path(inside)], check=True)
        subprocess.run(["chown", "-hR", f"{self.uid}:{self.uid}", self.path(inside)], check=True)
        return inside

    def user(self, name: str, uid: int) -> "Root":
        """The same system, as a user without privileges, who is made if need be."""
        user = replace(self, uid=uid, home=f"/home/{name}")
        # A minimal system has no useradd.
        lines = {"passwd": f"{name}:*:{uid}:{uid}::{user.home}:/bin/bash\n", "group": f"{name}:*:{uid}:\n"}
        for file, line in lines.items():
            if line not in (text := self.path(f"/etc/{file}").read_text()):
                self.path(f"/etc/{file}").write_text(text + line)
        self.path(user.home).mkdir(exist_ok=True)
        os.chown(self.path(user.home), uid, uid)
        return user

    def install_onebit(self, *others: str) -> None:
        """Installs this checkout's wheel under /opt/onebit, in place of an earlier one."""
        step("Install the wheel")
        with tempfile.TemporaryDirectory(dir=self.path("/tmp")) as folder:
            build = [sys.executable, "-m", "build", "--wheel", "--outdir", folder, CHECKOUT]
            subprocess.run(build, check=True, stdout=subprocess.DEVNULL, timeout=600)
            wheel = "/" / next(Path(folder).glob("*.whl")).relative_to(self.folder)
            if not self.path("/opt/onebit/bin/pip").exists():
                self.run("python3", "-m", "venv", "/opt/onebit")
            else:
                self.run("/opt/onebit/bin/pip", "uninstall", "--quiet", "--yes", "onebit")
            self.run("/opt/onebit/bin/pip", "install", "--quiet", wheel, *others)


def make_root(folder: Path, suite: str, packages: Sequence[str]) -> Root:
    """Makes a minimal system with only these packages added, unless the folder holds one already."""
    if os.geteuid():
        raise SystemExit("This makes and enters a Debian root, so run it as root.")
    root, partial = Root(folder.resolve()), folder.with_name(f"{folder.name}.partial")
    if not folder.exists():
        step(f"Make a Debian {suite} root in {folder}")
        testbed.install_packages({"mmdebstrap": "mmdebstrap"})
        settings = subprocess.check_output(["apt-config", "dump", *_APT_SETTINGS], text=True).splitlines()
        subprocess.run(["rm", "-rf", "--one-file-system", partial], check=True)
        partial.parent.mkdir(parents=True, exist_ok=True)
        options = ["--mode=root", "--variant=apt", "--format=directory", *(f"--aptopt={e}" for e in settings)]
        include = f"--include={','.join(['ca-certificates', *packages])}"
        subprocess.run(["mmdebstrap", *options, include, suite, partial], check=True, timeout=3600)
        partial.rename(folder)
    elif not root.path("/etc/debian_version").exists():
        raise SystemExit(f"{folder} is not a Debian root. Give --root a folder that does not exist yet.")
    shutil.copy(
        ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt",
        root.path(_CERTIFICATES),
    )
    shutil.copy("/etc/resolv.conf", root.path("/etc/resolv.conf"))
    return root


def first_answer(server: subprocess.Popen[bytes], port: int, question: str, minutes: float) -> str:
    """Waits for a server that is starting, and returns its answer to a chat request."""
    deadline = time.monotonic() + minutes * 60
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 16, "temperature": 0}
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    while server.poll() is None and time.monotonic() < deadline:
        try:
            answer = httpx.post(url, json=body, timeout=300, trust_env=False).raise_for_status()
            return str(answer.json()["choices"][0]["message"]["content"])
        except httpx.HTTPError:
            time.sleep(2)
    raise SystemExit("FAILED: the server never answered.")
