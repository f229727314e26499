"""How commands find a running server: its record, and its private control socket. Both are kept in place."""

import os
from dataclasses import replace

from onebit.host import instances
from onebit.runtime.sockets import SocketFile
from onebit.server.plan import ServerPlan


def _workers(server: ServerPlan) -> dict[str, list[int]]:
    """Gives the memory of each device of each worker."""
    workers: dict[str, list[int]] = {}
    for plan in server.plans:
        for worker in {device.worker for device in plan.accelerators if device.worker}:
            workers[worker] = [device.vram or 0 for device in plan.accelerators if device.worker == worker]
    return workers


class Registration:
    def __init__(self, port: int, url: str, trial: bool) -> None:
        self.socket_file = SocketFile()
        pid = os.getpid()
        record = instances.Instance(pid, instances.start_mark(pid), port, url, str(self.socket_file.path))
        record = replace(record, trial=trial, code=instances.installed_code())
        self.record = replace(record, log_file=str(record.log))
        self._written: instances.Instance | None = None

    def describe(self, server: ServerPlan, paused: bool = False) -> None:
        """Takes effect at the next `write`. A paused server has let go of its workers."""
        self.record = replace(
            self.record,
            profiles=[plan.profile for plan in server.plans if plan.profile],
            drain_timeout=server.settings.drain_timeout,
            workers={} if paused else _workers(server),
        )

    def write(self) -> None:
        """Writes only what has changed or has been removed, so it may be called often."""
        if self.socket_file.keep_reachable():
            self.record = replace(self.record, socket=str(self.socket_file.path))
        if self.record != self._written or not all(path.exists() for path in self.record.record_files):
            self.record.register()
            self._written = self.record

    def remove(self) -> None:
        if self._written:
            self.record.unregister()
        self.socket_file.remove()
