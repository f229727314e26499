"""`onebit serve`: take the port, plan, and run until told to stop."""

import errno
import signal
import socket
import sys
from collections.abc import Callable

from onebit.errors import NotNowError, UsageError, from_os_error, is_own_shortage
from onebit.host import instances
from onebit.server.plan import ServerPlan
from onebit.server.start_checks import retry_until_ready
from onebit.server.systemd import Notifier, activated_socket

_BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError):
        raise UsageError(
            f"{host} is not an address.", "Give --host an IP address, such as 127.0.0.1."
        ) from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise taken(port) from None
        if error.errno == errno.EADDRNOTAVAIL:
            raise NotNowError(
                f"This machine does not have the address {host}.", "Check --host, and the network."
            ) from None
        if is_own_shortage(error):
            raise from_os_error(error) from None
        raise UsageError(
            f"Cannot listen on {host} port {port}: {error.strerror}.", "Pick a port above 1023."
        ) from None


def taken(port: int) -> NotNowError:
    ours = next((each for each in instances.running() if each.port == port), None)
    if ours:
        hint = f"Run `onebit stop --port {port}`, or pick another with --port."
        return NotNowError(f"Port {port} is taken by onebit (pid {ours.pid}).", hint)
    return NotNowError(f"Port {port} is taken by another program.", "Pick another with --port.")


def listen(host: str, port: int) -> socket.socket:
    """An instance is known by its port, so two may not share one even on different addresses."""
    listener = activated_socket() or bind(host, port)
    if any(each.port == listener.getsockname()[1] for each in instances.running()):
        raise taken(listener.getsockname()[1])
    return listener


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
