"""`onebit serve`: take the port, plan, and run until told to stop."""

import signal
import sys
from collections.abc import Callable

from onebit.app.gates import patiently
from onebit.app.listener import listen
from onebit.app.serving import Server
from onebit.desktop.notify import Notifier


def serve(
    first_plan: Callable[[], Server],
    replan: Callable[[], Server],
    on_wait: Callable[[str], None],
    announcement: Callable[[str, Server], str],
    trial: bool = False,
) -> None:
    """`first_plan` may ask the user and fetch what is missing; `replan` is for reloads, and may not."""
    notifier = Notifier()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    def wait(message: str) -> None:
        notifier.status(message)
        on_wait(message)

    server = patiently(first_plan, wait, Server.lacks)
    listener = listen(server.settings.host, server.settings.port)

    import uvloop

    from onebit.app.server import RunningServer

    async def run() -> None:
        await RunningServer(server, replan, listener, notifier, trial).run(announcement)

    uvloop.run(run())
