"""Running instances: each leaves a record named after its port, and listens on a private control socket."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from glob import glob
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onebit.config import folders
from onebit.config.files import read_record, validate_record, write_record
from onebit.errors import NotNowError, OnebitError, UsageError, error_for_exit

if TYPE_CHECKING:
    import httpx

_ANSWER_SECONDS = 10
_UNIT_RECORDS = ("run/*.run/onebit/*.json", "run/user/*/*.run/onebit/*.json")
# The server bounds each step of a load by its progress; this only ends a wait on a frozen server.
_LONGEST_CONTROL_SECONDS = 4 * 3600


class NotRunningError(OnebitError):
    code = "not_running"


def start_mark(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None once it has ended, even as a zombie."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except (OSError, ValueError):
        return None
    if state in ("Z", "X"):
        return None
    start_time = rest[18]
    with suppress(OSError):
        return f"{start_time}@{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return start_time


@cache
def installed_code() -> str:
    """A digest of this onebit's files, since two commits may have the same version number."""
    import hashlib

    digest = hashlib.sha256()
    for folder in (Path(__file__).parents[1], folders.shipped("profiles")):
        for name in sorted(glob("**/*.*", root_dir=folder, recursive=True)):
            if name.endswith((".py", ".yaml", ".toml", ".js", ".css", ".html")):
                digest.update((folder / name).read_bytes())
    return digest.hexdigest()[:12]


def log_path(port: int) -> Path:
    return folders.state_dir() / "logs" / f"{port}.log"


def _records() -> Path:
    return folders.state_dir() / "instances"


@dataclass(frozen=True)
class Instance:
    pid: int
    mark: str | None
    port: int
    url: str
    socket: str
    profiles: Sequence[str] = ()
    drain_timeout: float = 0
    trial: bool = False
    workers: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The memory of the workers that it is attached to, which cannot be asked meanwhile."""
    log_file: str | None = None
    """Set so that another user, whose folders differ, finds the log."""
    code: str | None = None
    """What `installed_code` gave when it started."""

    @property
    def log(self) -> Path:
        if self.log_file:
            return Path(self.log_file)
        return log_path(0).with_suffix(f".{self.pid}.log") if self.trial else log_path(self.port)

    @property
    def alive(self) -> bool:
        return self.mark is not None and start_mark(self.pid) == self.mark

    def client(self) -> "httpx.Client":
        import httpx

        transport = httpx.HTTPTransport(uds=self.socket, verify=False)
        return httpx.Client(
            transport=transport, base_url="http://localhost", timeout=_ANSWER_SECONDS, trust_env=False
        )

    def _call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        import httpx

        try:
            with self.client() as client:
                response = client.request(method, path, **options)
        except httpx.TransportError:
            raise NotNowError(
                f"onebit on port {self.port} (pid {self.pid}) does not answer.",
                f"See `onebit logs --port {self.port}`; `onebit stop --port {self.port}` ends it.",
            ) from None
        answer: dict[str, Any] = response.json()
        if response.is_error:
            error = answer["error"]
            raise error_for_exit(error.get("exit_code", 1))(error["message"], error.get("hint", ""))
        return answer

    def get(self, path: str) -> dict[str, Any]:
        return self._call("GET", path)

    def post(self, path: str, body: Any = None) -> dict[str, Any]:
        return self._call("POST", path, json=body or {}, timeout=_LONGEST_CONTROL_SECONDS)

    def status(self) -> dict[str, Any]:
        return self.get("/onebit/status")

    def is_ready(self) -> bool:
        try:
            return bool(self.status()["ready"])
        except OnebitError:
            return False

    def stop(self, force: bool = False) -> None:
        """The first SIGTERM drains, the second forces, and SIGKILL ends a server that is frozen."""
        drain_seconds = 0.2 if force else self.drain_timeout + 120
        for number, seconds in ((signal.SIGTERM, drain_seconds), (signal.SIGTERM, 10), (signal.SIGKILL, 10)):
            deadline = time.monotonic() + seconds
            if self.alive:
                with suppress(ProcessLookupError):
                    os.kill(self.pid, number)
                    os.kill(self.pid, signal.SIGCONT)
            while self.alive and time.monotonic() < deadline:
                time.sleep(0.05)
        if self.alive:
            raise NotNowError(
                f"Process {self.pid} does not end.", "It may be stuck in the GPU driver: see `dmesg`."
            )

    @property
    def record_files(self) -> list[Path]:
        """A unit's record is also beside its socket, where root can find it without knowing the unit's home."""
        beside_socket = (
            [Path(self.socket).with_suffix(".json")] if os.environ.get("RUNTIME_DIRECTORY") else []
        )
        return [_records() / f"{self.port}.json", *beside_socket]

    def register(self) -> None:
        for path in self.record_files:
            write_record(path, asdict(self))

    def unregister(self) -> None:
        for path in self.record_files:
            with suppress(OSError):
                path.unlink()


def _read_instance(path: Path) -> Instance | None:
    try:
        found = validate_record(Instance, read_record(path), path)
    except (OSError, UsageError):
        return None
    return found if found.alive else None


def _unit_records() -> list[Path]:
    root = Path(os.environ.get("ONEBIT_SYSROOT") or "/")
    found = [root / each for pattern in _UNIT_RECORDS for each in glob(pattern, root_dir=root)]
    return [path for path in found if path.is_file()]


def running() -> list[Instance]:
    """Gives this user's instances, and for root those of every unit. A record of an ended process is ignored."""
    found = {each.pid: each for path in _records().glob("*.json") if (each := _read_instance(path))}
    for path in _unit_records() if os.geteuid() == 0 else ():
        with suppress(OSError):
            # Root must not signal a process on the word of a user who does not own it.
            if (each := _read_instance(path)) and path.lstat().st_uid == os.stat(f"/proc/{each.pid}").st_uid:
                found.setdefault(each.pid, each)
    return sorted(found.values(), key=lambda each: each.port)


def _other_users_server() -> str | None:
    """Describes a `onebit serve` whose record this user cannot see."""
    import psutil

    for process in psutil.process_iter(["cmdline", "uids", "username"]):
        words, uids = [os.path.basename(word) for word in process.info["cmdline"] or ()], process.info["uids"]
        if ("onebit", "serve") in pairwise(words) and uids and uids.effective != os.geteuid():
            return f"The user {process.info['username']} runs one, as process {process.pid}."
    return None


def find(port: int | None = None, profile: str | None = None, pid: int | None = None) -> Instance:
    instances = [each for each in running() if not each.trial or each.port == port]
    matches = [
        each
        for each in instances
        if port in (None, each.port)
        and pid in (None, each.pid)
        and (not profile or profile.lower() in map(str.lower, each.profiles))
    ]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(
        f"{e.port} ({', '.join(e.profiles)})" if e.profiles else str(e.port) for e in instances
    )
    if matches:
        raise UsageError(
            f"Several instances are running, on ports {listed}.", "Pick one with --port or --profile."
        )
    asked = {" on port": port, " with profile": profile, " as process": pid}
    where = "".join(f"{words} {value}" for words, value in asked.items() if value is not None)
    if instances:
        raise NotRunningError(f"onebit is not running{where}.", f"It runs on {listed}.")
    if other := _other_users_server():
        hint = "Run this command as that user; if it is a systemd unit, sudo will do."
        raise NotRunningError(f"onebit is not running{where} for this user. {other}", hint)
    raise NotRunningError(f"onebit is not running{where}.", "Start it with `onebit serve`.")
