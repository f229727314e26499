"""Each stated limit on requests and connections, on a server with little memory and few descriptors."""

import gzip
import json
import resource
import signal
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.support.serving import chat_body, serving, until
from tests.support.standin import journal, standin

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHAT = "/v1/chat/completions"
MIB = 1 << 20


def options(tiny, fake):
    return (tiny, "--llama-server", fake, "--device", "cpu", "-np", "1", "--no-self-check")


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def with_text(size):
    return b'{"messages": [{"role": "user", "content": "' + b"x" * size + b'"}]}'


def test_each_limit_is_refused_by_name_and_costs_little(tiny, tmp_path):
    fake = standin(tmp_path / "engine")
    turn = {"role": "user", "content": "a"}
    endless = zstd.compress(b" " * (64 * MIB), 1) * 256
    cases = [
        (413, "limit of 128 MiB", CHAT, {"content": with_text(129 * MIB)}),
        (413, "address space", CHAT, {"content": with_text(120 * MIB)}),
        (413, "limit of 128 MiB", CHAT, {"content": endless, "headers": {"Content-Encoding": "zstd"}}),
        (413, "2,000,000 commas", CHAT, {"content": b'{"a": [' + b"{}," * (10 * MIB) + b"{}]}"}),
        (400, "nested deeper", CHAT, {"content": b'{"a":' + b"[" * 500_000}),
        (400, "limit is 8,192", CHAT, {"json": {"messages": [turn] * 40_000}}),
        (400, "limit is 8,192", "/v1/responses", {"json": {"input": [turn] * 40_000}}),
        (
            400,
            "limit is 8,192",
            "/v1/messages/count_tokens",
            {"json": {"messages": [{"content": [{}] * 40_000}]}},
        ),
        (400, "limit is 1,024", CHAT, {"json": chat_body(tools=[{}] * 2000)}),
        (400, "not encoded as", CHAT, {"content": b"plain", "headers": {"Content-Encoding": "zstd"}}),
        (400, "not valid JSON", CHAT, {"content": b"{"}),
        (400, "JSON object", CHAT, {"content": b"[]"}),
        (400, "JSON object", CHAT, {"content": b""}),
        (
            431,
            "a model takes 90",
            CHAT,
            {"json": chat_body(), "headers": {f"X-{n}": "1" for n in range(100)}},
        ),
        (431, "X-Long is over", CHAT, {"json": chat_body(), "headers": {"X-Long": "x" * 9000}}),
    ]
    with serving(*options(tiny, fake), preexec_fn=capped) as server:
        process = psutil.Process(server.process.pid)
        for status, reason, path, request in cases:
            before = sum(process.cpu_times()[:2])
            response = server.http.post(path, **request)
            assert (response.status_code, reason in response.text) == (status, True), response.text
            assert server.http.get("/health").status_code == 200
            assert sum(process.cpu_times()[:2]) - before < 3, reason
        assert server.http.get("/health", headers={"X-Long": "x" * 20000}).status_code == 400
        assert journal(fake, "request") == []

        body = json.dumps(chat_body()).encode()
        for encoding, packed in (("zstd", zstd.compress(body)), ("gzip", gzip.compress(body))):
            assert server.http.post(CHAT, content=packed, headers={"Content-Encoding": encoding}).is_success
        assert server.http.post(CHAT, content=body, headers={"Cookie": "a=" + "x" * 9000}).is_success
        assert "Cookie" not in journal(fake, "request")[-1]["headers"]
        assert server.http.post(CHAT, content=body, headers={"Expect": "100-continue"}).is_success

        with ExitStack() as idle:
            for _ in range(300):
                idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            until(lambda: "turned away" in server.output())
            assert process.num_fds() < 160
            assert server.model()["state"] == "ready"
            until(lambda: served(server))
        assert len(journal(fake, "start")) == 1


def served(server):
    with server.send_raw(chat_body()) as link:
        try:
            return link.recv(12).endswith(b"200")
        except ConnectionError:
            return False


def test_a_stop_lets_a_slow_reader_finish_a_whole_answer(tiny, tmp_path):
    size = 20 * MIB
    fake = standin(tmp_path / "engine")
    with (
        serving(*options(tiny, fake)) as server,
        server.send_raw(chat_body(timings_are={"padding": "x" * size})) as link,
    ):
        received = len(link.recv(100))
        server.process.send_signal(signal.SIGTERM)
        until(lambda: journal(fake, "exit"))
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(server.process.pid).wait(2.5)
        while piece := link.recv(MIB):
            received += len(piece)
        assert received > size
        assert server.process.wait(60) == 0
