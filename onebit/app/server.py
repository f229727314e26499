"""A running server: wires the fleet to the gateway, and answers signals, reloads and the memory floor."""

import asyncio
import itertools
import os
import re
import resource
import signal
import socket
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from onebit.app import gates, instances
from onebit.app.listener import url_of
from onebit.app.serving import Server, checked_keys
from onebit.config import folders
from onebit.config.values import MIB, show_bytes
from onebit.desktop.notify import Notifier
from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.gateway.front import Controls, Front
from onebit.gateway.guard import Guard
from onebit.gateway.status import unready_reason
from onebit.host.machine import memory
from onebit.planning.facts import Plan
from onebit.runtime.fleet import Fleet, Member
from onebit.runtime.log import Log
from onebit.runtime.supervisor import State, Supervisor

_TICK_SECONDS = 0.25


def _sweep_sockets() -> None:
    """Those that a killed onebit left behind."""
    for path in folders.socket_dir().glob("*.sock"):
        if (found := re.match(r"(\d+)-", path.name)) and not instances.start_mark(int(found[1])):
            path.unlink(missing_ok=True)


class RunningServer:
    def __init__(
        self,
        server: Server,
        replan: Callable[[], Server],
        listener: socket.socket,
        notifier: Notifier,
        trial: bool,
    ) -> None:
        self._server, self._replan, self._listener, self._notifier = server, replan, listener, notifier
        _sweep_sockets()
        self._sockets = (folders.socket_dir() / f"{os.getpid()}-{n}.sock" for n in itertools.count())
        host, port = listener.getsockname()[:2]
        self._bound_host = host
        self._had_terminal = os.isatty(2)
        checked_keys(replace(server.settings, host=host))
        pid = os.getpid()
        bare = instances.Instance(
            pid, instances.start_mark(pid), port, url_of(listener), str(next(self._sockets))
        )
        self._record = self._described(replace(bare, trial=trial))
        self._log = Log(self._record.log)
        self._fleet = Fleet(server.plans, server.settings, self._supervisor, gates.has_room_now, self._log)
        controls = Controls(self._reload, self._pause, self._resume)
        self._front = Front(
            self._fleet, Guard(server.settings, server.keys), controls, self._log, bare.url, port
        )
        self._end: asyncio.Future[OnebitError | None] = asyncio.get_running_loop().create_future()
        self._forced = asyncio.Event()
        self._changing = asyncio.Lock()
        self._paused: tuple[int, str | None, list[Member]] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def _supervisor(self, plan: Plan) -> Supervisor:
        return Supervisor(plan, next(self._sockets), gates.HOOKS, self._log)

    def _described(self, record: instances.Instance) -> instances.Instance:
        workers: dict[str, list[int]] = {}
        for plan in self._server.plans:
            own = [each for each in plan.facts.accelerators if each.worker]
            workers |= {str(e.worker): [d.vram or 0 for d in own if d.worker == e.worker] for e in own}
        names = [setup.stack.profile for setup in self._server.setups if setup.stack.profile]
        return replace(
            record, profiles=names, drain_timeout=self._server.settings.drain_timeout, workers=workers
        )

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    def _finish(self, error: OnebitError | None = None) -> None:
        if not self._end.done():
            self._end.set_result(error)
        elif error is None:
            self._forced.set()

    async def run(self, announcement: Callable[[str, Server], str]) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._finish)
        loop.add_signal_handler(signal.SIGHUP, self._hang_up)
        with suppress(ValueError, OSError):
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
        self._had_terminal = os.isatty(2)
        public, private = self._front.server(trusted=False), self._front.server(trusted=True)
        listeners = [
            await loop.create_server(public, sock=self._listener, backlog=2048),
            await loop.create_unix_server(private, self._record.socket),
        ]
        try:
            with self._record.registered():
                self._log.info(f"Listening on {self._record.url}. The log is {self._log.path}.")
                self._report_warnings()
                self._spawn(self._start(announcement))
                self._spawn(self._tick())
                error = await self._end
                await self._shut_down(error)
                for listener in listeners:
                    listener.close()
                for server in (public, private):
                    server.pre_shutdown()
                    await server.shutdown(1)
        finally:
            for task in self._tasks:
                task.cancel()
            with suppress(FileNotFoundError):
                os.unlink(self._record.socket)
            self._log.close()
            if self._record.trial:
                self._log.path.unlink(missing_ok=True)
        if error:
            raise error

    def _report_warnings(self) -> None:
        for name, error in self._server.skipped.items():
            self._log.warning(f"{name} is left out: {error.message}")
        for plan in self._server.plans:
            for notice in plan.warnings:
                self._log.warning(f"[{plan.name}] {notice.message} {notice.hint}")

    async def _preload(self, new: Collection[str]) -> None:
        for member in list(self._fleet.members.values()):
            first = member.name in new and (member.settings.preload or not self._server.on_demand)
            if first or member.settings.keep_loaded:
                await self._fleet.load(member)

    async def _start(self, announcement: Callable[[str, Server], str]) -> None:
        try:
            await self._preload(self._fleet.members)
        except OnebitError as error:
            self._finish(error)
            return
        self._fleet.started = True
        self._notifier.ready()
        self._log.announce(announcement(self._record.url, self._server))

    async def _tick(self) -> None:
        fleet = self._fleet
        while True:
            await asyncio.sleep(min(_TICK_SECONDS, self._notifier.beat_seconds))
            await self._front.traffic.tend()
            fleet.unload_idle()
            self._notifier.beat(busy=not fleet.started or self._changing.locked() or self._end.done())
            self._notifier.status(
                unready_reason(fleet) or f"Serving {', '.join(fleet.members)} at {self._record.url}"
            )
            self._check_floor()
            if self._changing.locked():
                continue
            if self._paused and instances.start_mark(self._paused[0]) != self._paused[1]:
                self._spawn(self._resume())
            lone = next(iter(fleet.members.values())).supervisor
            # A model that could not wake just now is tried again at its next request.
            final = lone.has_served or not isinstance(lone.error, NotNowError)
            if not self._server.on_demand and lone.state is State.FAILED and lone.error and final:
                self._finish(lone.error)

    def _check_floor(self) -> None:
        floor = (
            max((m.settings.memory_floor for m in self._fleet.members.values() if m.resident), default=0)
            * MIB
        )
        running = any(m.supervisor.engine for m in self._fleet.members.values())
        if floor and running and (available := memory()[1]) is not None and available < floor:
            message = (
                f"Available memory fell to {show_bytes(available)}, below the floor of {show_bytes(floor)}."
            )
            self._finish(NotNowError(message, "Free some memory, or lower the context or --memory-floor."))

    async def _shut_down(self, error: OnebitError | None) -> None:
        self._notifier.stopping()
        if error:
            self._log.detail(f"Stopping: {error.message}")
        else:
            self._log.info("Stopping. Running requests may finish; a second signal ends them now.")
        refusal = error or NotNowError("onebit is stopping.")
        closing = self._spawn(self._fleet.close(0 if error else self._fleet.server.drain_timeout, refusal))
        await asyncio.wait([closing, self._spawn(self._forced.wait())], return_when=asyncio.FIRST_COMPLETED)
        for member in self._fleet.members.values():
            member.supervisor.kill()
        await closing

    def _hang_up(self) -> None:
        """A reload, unless it comes from a terminal that has closed."""
        if self._had_terminal and not os.isatty(2):
            self._finish()
        else:
            self._spawn(self._reload())

    async def _reload(self) -> dict[str, Any]:
        return await asyncio.shield(self._spawn(self._apply_new_plans()))  # type: ignore[no-any-return]

    async def _apply_new_plans(self) -> dict[str, Any]:
        async with self._changing:
            while not self._fleet.started and not self._end.done():
                await asyncio.sleep(0.1)
            if self._fleet.refusal:
                raise self._fleet.refusal
            self._notifier.reloading()
            try:
                server, old = await asyncio.to_thread(self._replan), self._server.settings
                if (server.settings.host, server.settings.port) != (old.host, old.port):
                    raise UsageError(
                        "A reload cannot change the address or port.", "Stop onebit and start it again."
                    )
                checked_keys(replace(server.settings, host=self._bound_host))
                for name, mistake in server.skipped.items():
                    if any(member.answers_to(name) for member in self._fleet.members.values()):
                        raise mistake
                changes = await self._fleet.apply(server.plans, server.settings)
                self._server, self._front.guard = server, Guard(server.settings, server.keys)
                self._record = self._described(self._record)
                self._record.register()
                self._report_warnings()
                await self._preload(changes["added"])
            except OnebitError as error:
                self._log.error(f"The reload failed. {error.message}")
                raise
            finally:
                self._notifier.ready()
            self._log.info(f"Reloaded; restarted: {', '.join(changes['restarted']) or 'nothing'}.")
            return changes

    async def _pause(self, pid: int) -> None:
        async def work() -> None:
            async with self._changing:
                if self._fleet.refusal:
                    raise self._fleet.refusal
                if not (mark := instances.start_mark(pid)):
                    raise UsageError(f"There is no process {pid} to pause for.")
                resident = await self._fleet.pause(NotNowError(f"onebit is paused for process {pid}."))
                self._paused = (pid, mark, resident)
                replace(self._record, workers={}).register()

        await asyncio.shield(self._spawn(work()))

    async def _resume(self) -> None:
        async def work() -> None:
            async with self._changing:
                if self._paused and not self._end.done():
                    resident, self._paused, self._fleet.refusal = self._paused[2], None, None
                    self._record.register()
                    for member in resident:
                        await self._fleet.load(member)

        await asyncio.shield(self._spawn(work()))
