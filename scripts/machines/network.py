"""Hosts as network namespaces, and links between them that have a delay and a rate.

Nothing here has a route to any other network, and all of it ends with the check. The delay comes from a relay of
Ethernet frames, since not every kernel has `tc netem`. So TCP itself sees it, in its handshakes and its windows.
"""

import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from scripts.machines.debian import CHECKOUT

_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
_EVERY_PROTOCOL, _SOL_PACKET, _PACKET_VNET_HDR = 3, 263, 15
_BUFFER_BYTES = 1 << 23


def run_alone(module: str, *arguments: object, programs: tuple[Path, ...] = ()) -> int:
    """Runs a module with only loopback, an empty environment, a new home and process ids of its own."""
    folders = (*programs, Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin")
    with tempfile.TemporaryDirectory(prefix="check") as home:
        env = dict.fromkeys(("HOME", "ONEBIT_HOME", "XDG_RUNTIME_DIR"), home)
        env |= {"PATH": ":".join(map(str, folders)), "PYTHONPATH": str(CHECKOUT)}
        with_loopback = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")
        command = [*_UNSHARE, *with_loopback, sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=home, stdin=subprocess.DEVNULL, check=False).returncode


def is_alone() -> bool:
    return os.getpid() == 1


@dataclass(frozen=True)
class Link:
    name: str
    round_trip_ms: float = 0
    megabits: float = float("inf")


@dataclass(frozen=True)
class Host:
    """Its link passes through a namespace of its own, and carries frames only while it is `connected`."""

    number: int

    @property
    def address(self) -> str:
        return f"10.0.{self.number}.2"

    def command(self, *words: object) -> list[str]:
        return ["ip", "netns", "exec", f"host{self.number}", *map(str, words)]

    @contextmanager
    def connected(self, link: Link) -> Iterator[None]:
        relay = [sys.executable, "-m", __name__, str(link.round_trip_ms / 2000), str(link.megabits * 1e6 / 8)]
        command = ["ip", "netns", "exec", f"link{self.number}", *relay]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout and process.stdout.readline(), "The link's relay did not start."
                yield
            finally:
                process.kill()


def make_hosts(count: int) -> list[Host]:
    assert is_alone(), "This hides /run, where `ip netns` keeps its names."
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    hosts = [Host(number) for number in range(1, count + 1)]
    for each in hosts:
        host, link = f"host{each.number}", f"link{each.number}"
        for words in (
            f"netns add {host}",
            f"netns add {link}",
            f"link add {host} up type veth peer name near netns {link}",
            f"-n {host} link add eth0 up type veth peer name far netns {link}",
            f"-n {link} link set near up",
            f"-n {link} link set far up",
            f"address add 10.0.{each.number}.1/24 dev {host}",
            f"-n {host} address add {each.address}/24 dev eth0",
            f"-n {host} link set lo up",
        ):
            subprocess.run(["ip", *words.split()], check=True)
    return hosts


def _frames_of(interface: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    # With this header, large frames and those whose checksum is left to the device pass as they are.
    port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    port.bind((interface, _EVERY_PROTOCOL))
    return port


def _relay(delay: float, bytes_a_second: float) -> None:
    near, far = _frames_of("near"), _frames_of("far")
    bound_for: dict[socket.socket, deque[tuple[float, bytes]]] = {near: deque(), far: deque()}
    print("ready", flush=True)
    while True:
        due = min((queue[0][0] for queue in bound_for.values() if queue), default=None)
        wait = None if due is None else max(due - time.monotonic(), 0)
        for source in select.select([near, far], [], [], wait)[0]:
            frame, queue = source.recv(1 << 17), bound_for[far if source is near else near]
            begins = max(time.monotonic() + delay, queue[-1][0] if queue else 0)
            queue.append((begins + len(frame) / bytes_a_second, frame))
        for port, queue in bound_for.items():
            while queue and queue[0][0] <= time.monotonic():
                with suppress(OSError):  # A full device drops the frame, as a real one does.
                    port.send(queue.popleft()[1])


if __name__ == "__main__":
    _relay(*map(float, sys.argv[1:]))
