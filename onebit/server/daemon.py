"""A running server: wires the fleet to the gateway, and answers signals, reloads and the memory floor."""

import asyncio
import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.gateway.app import Gateway
from onebit.gateway.own_handlers import Controls
from onebit.gateway.status import unready_reason
from onebit.host import instances
from onebit.runtime.fleet import Fleet
from onebit.runtime.log import Log
from onebit.runtime.reload import reload
from onebit.runtime.served_model import ServedModel
from onebit.runtime.sockets import remove_stale_sockets
from onebit.runtime.supervisor import Supervisor
from onebit.runtime.tasks import Tasks, as_onebit_error, first_of
from onebit.server import corrections, memory_watch, start_checks
from onebit.server.plan import ServerPlan, check_keys
from onebit.server.registration import Registration
from onebit.server.systemd import Notifier

_TICK_SECONDS = 0.25
_GARBAGE_SECONDS = 15
_LEAK_CHECK_SECONDS = 1
_USAGE_SECONDS = 5
_CORRECTION_SECONDS = 1
_MOST_DESCRIPTORS = 65536


@dataclass(frozen=True)
class _Pause:
    pid: int
    mark: str
    were_loaded: list[ServedModel]


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _raise_descriptor_limit() -> None:
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _MOST_DESCRIPTORS), most))


class RunningServer:
    def __init__(
        self,
        server: ServerPlan,
        replan: Callable[[], ServerPlan],
        listener: socket.socket,
        notifier: Notifier,
        trial: bool,
    ) -> None:
        self._server, self._replan, self._listener, self._notifier = server, replan, listener, notifier
        remove_stale_sockets()
        self._bound_host, port = listener.getsockname()[:2]
        self._url = _url_of(listener)
        self._had_terminal = os.isatty(2)
        if not trial:
            check_keys(replace(server.settings, host=self._bound_host))
        self._registration = Registration(port, self._url, trial)
        self._registration.describe(server)
        self._log = log = Log(self._registration.record.log)
        hooks = replace(start_checks.HOOKS, gave_up=self._on_giving_up)
        self._fleet = Fleet(
            server.plans,
            server.settings,
            lambda plan: Supervisor(plan, hooks, log),
            start_checks.has_room_now,
            log,
            server.everything,
        )
        controls = Controls(self._reload, self._pause, self._resume)
        self._gateway = Gateway(self._fleet, controls, log, self._url, port, trial)
        self._gateway.apply_settings(server.asks_for_keys)
        self._end: asyncio.Future[OnebitError | None] = asyncio.get_running_loop().create_future()
        self._forced = asyncio.Event()
        self._changing = asyncio.Lock()
        self._paused: _Pause | None = None
        self._next_reload: asyncio.Task[dict[str, Any]] | None = None
        self._reload_failure = ""
        self._tasks = Tasks(log.error)

    def _finish(self, error: OnebitError | None = None) -> None:
        if not self._end.done():
            self._end.set_result(error)
        elif error is None:
            self._forced.set()

    async def run(self, announcement: Callable[[str, ServerPlan], str]) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._on_stray_exception)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._finish)
        loop.add_signal_handler(signal.SIGHUP, self._hang_up)
        _raise_descriptor_limit()
        public, private = self._gateway.server(trusted=False), self._gateway.server(trusted=True)
        try:
            listeners = [
                await loop.create_server(public, sock=self._listener, backlog=2048),
                await loop.create_unix_server(private, str(self._registration.socket_file.prepare())),
            ]
            self._registration.write()
            self._log.info(f"Listening on {self._url}. The log is {self._log.path}.")
            self._report_warnings()
            self._tasks.spawn(self._start(announcement))
            self._start_chores()
            error = await self._end
            await self._shut_down(error)
            for listener in listeners:
                listener.close()
            for server in (public, private):
                server.pre_shutdown()
                await server.shutdown(1)
        finally:
            await self._gateway.context.request_log.save_usage()
            self._tasks.cancel()
            self._registration.remove()
            self._log.close()
            if self._registration.record.trial:
                self._log.path.unlink(missing_ok=True)
        if error:
            raise error

    def _on_stray_exception(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Logs what a callback raised. asyncio's own report would print objects that may hold a prompt."""
        error = context.get("exception")
        if isinstance(error, Exception) and not isinstance(error, ConnectionError | OnebitError):
            self._log.error(as_onebit_error(error).message)

    def _report_warnings(self) -> None:
        for name, error in self._server.skipped.items():
            self._log.warning(f"{name} is left out: {error.message}")
        for plan in self._server.plans:
            for notice in plan.warnings:
                self._log.warning(f"[{plan.name}] {notice.message} {notice.hint}")

    async def _start(self, announcement: Callable[[str, ServerPlan], str]) -> None:
        try:
            for model in self._fleet.models.values():
                if model.settings.preload or model.keep_loaded or not self._server.on_demand:
                    await self._fleet.load(model)
            self._log.announce(announcement(self._url, self._server))
        except Exception as error:
            self._finish(as_onebit_error(error))
            return
        self._fleet.started.set()
        self._notifier.ready()

    def _start_chores(self) -> None:
        """Each runs in a task of its own, so that one which fails or hangs stops no other."""
        self._tell_systemd()  # A small model is ready before the first tick.
        repeat = self._tasks.repeat
        repeat(min(_TICK_SECONDS, self._notifier.beat_seconds), self._tell_systemd)
        repeat(_TICK_SECONDS, self._gateway.tick)
        repeat(_TICK_SECONDS, self._fleet.unload_idle)
        repeat(_TICK_SECONDS, self._check_floor)
        repeat(_TICK_SECONDS, self._end_pause_of_ended_process)
        repeat(_TICK_SECONDS, self._keep_engines_reachable)
        repeat(_TICK_SECONDS, self._registration.write)
        repeat(_USAGE_SECONDS, self._gateway.context.request_log.save_usage)
        repeat(_LEAK_CHECK_SECONDS, lambda: memory_watch.check_engines(self._fleet, self._tasks, self._log))
        if not self._registration.record.trial:  # That one is measured as it was planned.
            repeat(_CORRECTION_SECONDS, lambda: corrections.correct_engines(self._fleet, self._log))
        # Python looks for cycles among old objects only once they have grown by a quarter, which is megabytes.
        # Looking more often is quick, once all that was loaded before the start has been frozen.
        gc.freeze()
        repeat(_GARBAGE_SECONDS, gc.collect)

    def _tell_systemd(self) -> None:
        fleet = self._fleet
        self._notifier.beat(busy=not fleet.started.is_set() or self._changing.locked() or self._end.done())
        state = unready_reason(fleet) or f"Serving {', '.join(fleet.models)} at {self._url}"
        self._notifier.status(f"{self._reload_failure} {state}")

    def _check_floor(self) -> None:
        if error := memory_watch.below_floor(self._fleet):
            self._finish(error)

    def _keep_engines_reachable(self) -> None:
        for model in self._fleet.arbiter.residents:
            model.supervisor.keep_reachable()

    def _on_giving_up(self, supervisor: Supervisor) -> None:
        """A lone model that has failed ends onebit. One that could not wake just now waits for its next request."""
        final = supervisor.has_served or not isinstance(supervisor.error, NotNowError)
        if final and not (self._server.on_demand or supervisor.held):
            self._finish(supervisor.error)

    async def _shut_down(self, error: OnebitError | None) -> None:
        self._notifier.stopping()
        if error:
            self._log.detail(f"Stopping: {error.message}")
        else:
            self._log.info("Stopping. Running requests may finish; a second signal ends them now.")
        drain = 0 if error else self._fleet.server.drain_timeout
        deadline = time.monotonic() + drain
        refusal = error or NotNowError("onebit is stopping.")
        closing = self._tasks.spawn(self._fleet.close(drain, refusal, saves=error is None))
        await first_of(asyncio.wait([closing]), self._forced.wait())
        for model in self._fleet.arbiter.residents:
            model.supervisor.kill()
        await closing
        await first_of(self._gateway.drain(max(deadline - time.monotonic(), 0)), self._forced.wait())

    def _hang_up(self) -> None:
        """A reload, unless it comes from a terminal that has closed."""
        if self._had_terminal and not os.isatty(2):
            self._finish()
        else:
            self._tasks.spawn(self._reload())

    async def _reload(self) -> dict[str, Any]:
        """All who ask before a reload has read the settings share it, so that reloads cannot pile up."""
        self._next_reload = self._next_reload or self._tasks.spawn(self._reload_and_report())
        return await asyncio.shield(self._next_reload)

    async def _reload_and_report(self) -> dict[str, Any]:
        async with self._changing:
            await first_of(self._fleet.started.wait(), asyncio.wait([self._end]))
            self._next_reload = None
            if self._fleet.refusal:
                raise self._fleet.refusal
            self._notifier.reloading()
            self._reload_failure = ""
            try:
                changes = await self._apply(await asyncio.to_thread(self._replan))
            except Exception as caught:
                error = as_onebit_error(caught)
                self._reload_failure = f"The last reload failed: {error.message}"
                self._log.error(f"The reload failed. {error.message} {error.hint}")
                raise error from None
            finally:
                self._tell_systemd()
                if not self._end.done():
                    self._notifier.ready()
            self._log.info(f"Reloaded; restarted: {', '.join(changes['restarted']) or 'nothing'}.")
            return changes

    def _check_reload(self, server: ServerPlan) -> None:
        old = self._server.settings
        if (server.settings.host, server.settings.port) != (old.host, old.port):
            raise UsageError("A reload cannot change the address or port.", "Stop onebit and start it again.")
        check_keys(replace(server.settings, host=self._bound_host))
        for name, mistake in server.skipped.items():
            if any(model.answers_to(name) for model in self._fleet.models.values()):
                raise mistake

    async def _apply(self, server: ServerPlan) -> dict[str, list[str]]:
        """Whatever can fail comes before the commit."""
        self._check_reload(server)

        def commit() -> None:
            self._server = server
            self._gateway.apply_settings(server.asks_for_keys)

        try:
            self._registration.describe(server)
            self._registration.write()
            changes = await reload(self._fleet, server.plans, server.settings, commit)
        finally:
            self._registration.describe(self._server)
        self._report_warnings()
        for model in self._fleet.models.values():
            if model.keep_loaded and not model.staying:
                self._tasks.spawn(self._fleet.load(model))
        return changes | {"left_out": [f"{name}: {error.message}" for name, error in server.skipped.items()]}

    async def _pause(self, pid: int) -> None:
        async def work() -> None:
            async with self._changing:
                if not (mark := instances.start_mark(pid)):
                    raise UsageError(f"There is no process {pid} to pause for.")
                were_loaded = await self._fleet.pause(NotNowError(f"onebit is paused for process {pid}."))
                self._paused = _Pause(pid, mark, were_loaded)
                self._registration.describe(self._server, paused=True)
                self._registration.write()

        await asyncio.shield(self._tasks.spawn(work()))

    async def _resume(self) -> None:
        async def work() -> None:
            async with self._changing:
                if (pause := self._paused) and not self._end.done():
                    self._paused = None
                    self._fleet.resume()
                    self._registration.describe(self._server)
                    for model in pause.were_loaded:
                        await self._fleet.load(model)

        await asyncio.shield(self._tasks.spawn(work()))

    async def _end_pause_of_ended_process(self) -> None:
        if self._paused and instances.start_mark(self._paused.pid) != self._paused.mark:
            await self._resume()
