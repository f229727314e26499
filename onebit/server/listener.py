"""The public port, taken before anything is loaded."""

import errno
import socket

from onebit.errors import NotNowError, UsageError, from_os_error, is_own_shortage
from onebit.host import instances
from onebit.server.notify import activated_socket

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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
