"""`onebit serve`: take the port, plan, and run until told to stop."""

import signal
import sys
from collections.abc import Callable

from onebit.resolve.server_plan import ServerPlan
from onebit.server.listener import listen
from onebit.server.notify import Notifier
from onebit.server.start_checks import retry_until_ready


def serve(
    first_plan: Callable[[], ServerPlan],
    replan: Callable[[], ServerPlan],
    on_wait: Callable[[str], None],
    announcement: Callable[[str, ServerPlan], str],
    trial: bool = False,
) -> None:
    """`first_plan` may ask the user and fetch what is missing; `replan` is for reloads, and may not."""
    notifier = Notifier()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    def wait(message: str) -> None:
        notifier.status(message)
        on_wait(message)

    with notifier.reporting_failure():
        server = retry_until_ready(first_plan, wait, ServerPlan.lacks)
        listener = listen(server.settings.host, server.settings.port)

        import uvloop

        from onebit.server.daemon import RunningServer

        async def run() -> None:
            await RunningServer(server, replan, listener, notifier, trial).run(announcement)

        uvloop.run(run())
