"""Running another project's client with only loopback, an empty environment and an empty home.

The client gets a network of its own, in which one port leads to the server under test.
"""

import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

import pytest

_UNSHARE = ("unshare", "--map-root-user", "--net")
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def _pass_bytes(client, port):
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        while True:
            source = select.select([client, server], [], [])[0][0]
            if not (data := source.recv(1 << 16)):
                return
            (server if source is client else client).sendall(data)


def _forward(listener, port):
    with suppress(OSError):
        while True:
            threading.Thread(target=_pass_bytes, args=(listener.accept()[0], port), daemon=True).start()


def run_isolated(command, port, **variables):
    """Like `subprocess.run`, with no input. The test is skipped where the kernel allows no such network."""
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"The client cannot be given a network of its own: {trial.stderr.strip()}")
    ours, theirs = socket.socketpair()
    inside = [*_UNSHARE, sys.executable, "-I", __file__, theirs.fileno(), port, *command]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with ours, tempfile.TemporaryDirectory() as home:
        with theirs:
            env = {"HOME": home, **variables}
            process = subprocess.Popen(
                list(map(str, inside)), env=env, pass_fds=[theirs.fileno()], text=True, **pipes
            )
        with process, socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]) as listener:
            threading.Thread(target=_forward, args=(listener, port), daemon=True).start()
            try:
                output = process.communicate("", timeout=120)
            finally:
                process.kill()
                listener.shutdown(socket.SHUT_RDWR)
    return subprocess.CompletedProcess(command, process.returncode, *output)


def _become_the_client(channel, port, *command):
    """Runs inside the new network. It hands a listening socket out, so that no process need stay behind."""
    with socket.socket(fileno=int(channel)) as parent, socket.socket() as listener:
        fcntl.ioctl(listener, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        listener.bind(("127.0.0.1", int(port)))
        listener.listen()
        socket.send_fds(parent, [b"."], [listener.fileno()])
    os.execv(command[0], command)


if __name__ == "__main__":
    _become_the_client(*sys.argv[1:])
