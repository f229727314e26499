"""Running instances: each leaves a record named after its port, and listens on a private control socket."""

import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onebit.config import folders
from onebit.config.files import read_cache, write_record
from onebit.errors import NotNowError, OnebitError, UsageError, error_for_exit

if TYPE_CHECKING:
    import httpx

_ANSWER_SECONDS = 10
# The server bounds each step of a load by its progress; this only ends a wait on a frozen server.
_LONGEST_CONTROL_SECONDS = 4 * 3600


def start_mark(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None once it has ended, even as a zombie."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except (OSError, ValueError):
        return None
    with suppress(OSError):
        rest[18] += "@" + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state in "ZX" else rest[18]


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

    @property
    def log(self) -> Path:
        return log_path(0 if self.trial else self.port).with_suffix(
            f".{self.pid}.log" if self.trial else ".log"
        )

    @property
    def alive(self) -> bool:
        return self.mark is not None and start_mark(self.pid) == self.mark

    def client(self) -> "httpx.Client":
        import httpx

        transport = httpx.HTTPTransport(uds=self.socket, verify=False)
        return httpx.Client(
            transport=transport, base_url="http://localhost", timeout=_ANSWER_SECONDS, trust_env=False
        )

    def _call(
        self, method: str, path: str, body: Any = None, timeout: float = _ANSWER_SECONDS
    ) -> dict[str, Any]:
        import httpx

        try:
            with self.client() as client:
                response = client.request(method, path, json=body, timeout=timeout)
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

    def status(self) -> dict[str, Any]:
        return self._call("GET", "/onebit/status")

    def post(self, path: str, body: Any = None) -> dict[str, Any]:
        return self._call("POST", path, body or {}, _LONGEST_CONTROL_SECONDS)

    def is_ready(self) -> bool:
        try:
            return bool(self.status()["ready"])
        except OnebitError:
            return False

    def stop(self, force: bool = False) -> None:
        """As signals do: the first drains, the second forces, and SIGKILL ends one that is frozen."""
        patience = 0.2 if force else self.drain_timeout + 120
        for number, seconds in ((signal.SIGTERM, patience), (signal.SIGTERM, 10), (signal.SIGKILL, 10)):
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

    def register(self) -> None:
        write_record(_records() / f"{self.port}.json", asdict(self))

    @contextmanager
    def registered(self) -> Iterator[None]:
        self.register()
        try:
            yield
        finally:
            (_records() / f"{self.port}.json").unlink(missing_ok=True)


def running() -> list[Instance]:
    """A record whose process is gone means nothing, and is overwritten by the port's next user."""
    found = []
    for path in _records().glob("*.json"):
        record = read_cache(path)
        with suppress(TypeError):
            found.append(Instance(**{f.name: record[f.name] for f in fields(Instance) if f.name in record}))
    return sorted((each for each in found if each.alive), key=lambda each: each.port)


def find(port: int | None = None, profile: str | None = None) -> Instance:
    everything = [each for each in running() if not each.trial or each.port == port]
    matches = [
        each
        for each in everything
        if port in (None, each.port) and (not profile or profile.lower() in map(str.lower, each.profiles))
    ]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(
        f"{e.port} ({', '.join(e.profiles)})" if e.profiles else str(e.port) for e in everything
    )
    if matches:
        raise UsageError(
            f"Several instances are running, on ports {listed}.", "Pick one with --port or --profile."
        )
    where = f" on port {port}" if port is not None else f" with profile {profile}" if profile else ""
    hint = f"It runs on {listed}." if everything else "Start it with `onebit serve`."
    raise NotRunningError(f"onebit is not running{where}.", hint)


class NotRunningError(OnebitError):
    code = "not_running"
