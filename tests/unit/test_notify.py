"""What systemd hears from onebit."""

import errno
import os
import socket

import pytest

from onebit.server.systemd import Notifier


@pytest.fixture
def manager(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind(path := f"{os.environ['XDG_RUNTIME_DIR']}/notify")
        inbox.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", path)
        monkeypatch.setenv("WATCHDOG_USEC", "60000000")
        yield inbox


def heard(inbox):
    messages = []
    with pytest.raises(BlockingIOError):
        while True:
            messages.append(inbox.recv(4096).decode())
    return messages


def test_a_lack_of_descriptors_does_not_look_like_a_hang(manager, monkeypatch):
    def lacking(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    notifier = Notifier()
    monkeypatch.setattr(socket, "socket", lacking)
    notifier.beat(busy=False)
    assert heard(manager) == ["WATCHDOG=1"]


def test_a_status_that_a_busy_manager_did_not_take_is_sent_again_and_then_no_more(manager):
    notifier = Notifier()
    for _ in range(5000):
        notifier.beat(busy=False)
    notifier.status("Serving")
    assert "STATUS=Serving" not in heard(manager)
    for _ in range(2):
        notifier.status("Serving")
    assert heard(manager) == ["STATUS=Serving"]
