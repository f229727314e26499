"""Noticing that something else uses the CPU or the GPU while speed is measured."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx
import psutil

from onebit.config.values import is_loopback
from onebit.host.machine import read_machine

_BUSY_GPU_PERCENT = 25
_SETTLE_READINGS = 10
_LEAST_SECONDS = 0.5


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.steal)


def _own_seconds(roots: Sequence[int]) -> float:
    processes: dict[int, psutil.Process] = {}
    for pid in roots:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            processes |= {each.pid: each for each in (root, *root.children(recursive=True))}
    total = 0.0
    for process in processes.values():
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def listening_pid(address: httpx.URL) -> int | None:
    """The process that listens at a local address, if this user may see it."""
    port = address.port or 80
    with suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
                return each.pid
    return None


@dataclass
class LoadWatch:
    """The highest load from other programs that was seen during a run. None means that it could not be seen."""

    remote: bool = False
    """Whether the server is on another machine, where nothing can be seen."""
    foreign_cores: float | None = None
    gpu_percent: int | None = None
    _pids: list[int] = field(default_factory=lambda: [os.getpid()])
    _server_unknown: bool = False

    @classmethod
    def for_server(cls, address: httpx.URL) -> "LoadWatch":
        """For a server that is not our child. Its CPU time counts as our own, if its process can be found."""
        if not is_loopback(address.host):
            return cls(remote=True)
        pid = listening_pid(address)
        return cls(_pids=[os.getpid(), pid]) if pid else cls(_server_unknown=True)

    def _look_at_gpu(self) -> None:
        """Reads the GPU's load while the server is idle. The counter lags, so it gets a second to fall."""
        readings: list[int] = []
        while len(readings) < _SETTLE_READINGS:
            known = [gpu.busy_percent for gpu in read_machine().gpus if gpu.busy_percent is not None]
            if not known:
                return
            readings.append(max(known))
            if readings[-1] < _BUSY_GPU_PERCENT:
                break
            time.sleep(0.1)
        self.gpu_percent = max(self.gpu_percent or 0, min(readings))

    @contextmanager
    def _cpu(self) -> Iterator[None]:
        own, busy, start = _own_seconds(self._pids), _busy_seconds(), time.monotonic()
        yield
        # The kernel counts in hundredths of a second, which says little about a shorter time.
        time.sleep(max(0.0, start + _LEAST_SECONDS - time.monotonic()))
        foreign = (_busy_seconds() - busy) - (_own_seconds(self._pids) - own)
        self.foreign_cores = max(self.foreign_cores or 0.0, foreign / (time.monotonic() - start))

    @contextmanager
    def over(self, *, gpu: bool) -> Iterator[None]:
        """Watches the CPU during a measurement, and the GPU before and after it."""
        if self.remote:
            yield
            return
        if gpu:
            self._look_at_gpu()
        if self._server_unknown:
            with self._cpu():
                pass  # The server's own work would look foreign, so only this pause is judged.
            yield
        else:
            with self._cpu():
                yield
        if gpu:
            self._look_at_gpu()

    @property
    def findings(self) -> list[str]:
        found = []
        if (self.foreign_cores or 0) > max(0.4, 0.1 * (psutil.cpu_count() or 1)):
            found.append(f"Other programs kept up to {self.foreign_cores:.1f} CPU cores busy.")
        if (self.gpu_percent or 0) >= _BUSY_GPU_PERCENT:
            found.append(f"The GPU was {self.gpu_percent}% busy while the server was idle.")
        return found

    def to_json(self) -> dict[str, object]:
        load = {"foreign_cores": self.foreign_cores, "idle_gpu_percent": self.gpu_percent}
        return {"contaminated": bool(self.findings), "contamination": self.findings, "load": load}
