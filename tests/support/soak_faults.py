"""What the soak does to a server while its clients go on. Each fault returns once it is over."""

import os
import signal
import socket
import time
from contextlib import ExitStack, suppress

from onebit.errors import OnebitError
from tests.support.serving import alive, until
from tests.support.soak_clients import EXTRA

DESCRIPTOR_LIMIT = 256
_HOLD_SECONDS = 2


class Faults:
    def __init__(self, server, setup, chance):
        self._server, self._setup, self._chance = server, setup, chance
        self.engines = set()

    def _signal(self, number):
        def ready():
            return [
                each["engine_pid"] for each in self._server.status()["models"] if each["state"] == "ready"
            ]

        self.engines.add(pid := self._chance.choice(until(ready)))
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        until(lambda: not alive(pid), 120)

    def kill(self):
        self._signal(signal.SIGKILL)

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def _names(self):
        return {each["name"] for each in self._server.status()["models"]}

    def _change_profiles(self, more):
        self._setup.write_extra(EXTRA not in self._names())
        self._setup.write_plain(f"args: -kvu --seed {self._chance.randrange(1 << 30)} {more}")

    def reload(self):
        before = self._names()
        self._change_profiles("")
        self._server.instance.post("/onebit/reload")
        assert self._names() == before ^ {EXTRA}

    def failed_reload(self):
        """The new plan is sound, and only its engine finds that the template does not parse."""
        before = self._names()
        self._change_profiles("--chat-template '{% broken'")
        try:
            self._server.instance.post("/onebit/reload")
        except OnebitError as error:
            assert "Nothing has changed" in error.message, error.message
        else:
            raise AssertionError("the reload did not fail")
        assert self._names() == before

    def silent_clients(self):
        """More connections than the server has descriptors, which send nothing or half a request."""
        with ExitStack() as links:
            for at in range(DESCRIPTOR_LIMIT + 44):
                link = links.enter_context(socket.create_connection(("127.0.0.1", self._server.port), 60))
                with suppress(OSError):
                    link.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHo" * (at % 2))
            time.sleep(_HOLD_SECONDS)

    def full_disk(self):
        """The log and the kept caches find no room, also for the save at an unload."""
        filler = self._setup.disk / "filler"
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        try:
            self._server.instance.post("/onebit/unload", {"model": "hybrid"})
            time.sleep(_HOLD_SECONDS)
        finally:
            filler.unlink()
