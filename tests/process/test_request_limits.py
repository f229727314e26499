"""Each stated limit on requests and connections, on a server with little memory and few descriptors."""

import gzip
import json
import resource
import signal
import socket
import sys
import tracemalloc
from contextlib import ExitStack

import psutil
import pytest

from onebit.gateway import body as bodies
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
    wide = {"properties": {"a": {"enum": list(range(100_000))}}}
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
        (
            400,
            "limit is 1,024",
            "/v1/responses",
            {"json": {"tools": [{"type": "namespace", "tools": [{}] * 2000}]}},
        ),
        (
            400,
            "4,096 enum values",
            CHAT,
            {"json": chat_body(response_format={"json_schema": {"schema": wide}})},
        ),
        (400, "4,096 enum values", "/v1/messages", {"json": chat_body(tools=[{"input_schema": wide}])}),
        (400, "4,096 enum values", "/api/chat", {"json": chat_body(model="tiny", format=wide)}),
        (400, "4,096 enum values", "/completion", {"json": {"grammar": "root ::= " + '"a" | ' * 100_000}}),
        (
            400,
            "2,000 properties",
            CHAT,
            {"json": chat_body(json_schema={"properties": dict.fromkeys(range(2000))})},
        ),
        (400, "exceeds the available context", CHAT, {"content": with_text(43 * MIB)}),
        (400, "exceeds the available context", "/tokenize", {"json": {"content": "x" * 3 * MIB}}),
        (400, "exceeds the available context", "/v1/embeddings", {"json": {"input": ["a", "x" * 3 * MIB]}}),
        (400, "exceeds the available context", "/completion", {"json": {"prompt": [1, *["x" * MIB] * 3]}}),
        (400, "characters in one batch", "/v1/embeddings", {"json": {"input": ["x" * MIB] * 17}}),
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

        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 3 * MIB}}
        earlier = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "A cat."}, turn]
        assert server.http.post(CHAT, json={"messages": earlier}).is_success
        assert server.http.post("/v1/completions", json={"prompt": ["x" * MIB] * 3}).is_success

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
        server.send_raw(chat_body(timings_are={"data": "x" * size})) as link,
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


@pytest.mark.parametrize(
    "item", ["{}", "[]", '{"a":{"b":{"c":1.5}}}', '"ab"', '"🙂' + "x" * 999 + '"'], ids=len
)
def test_a_waiting_body_is_counted_at_no_less_than_it_takes(item):
    body = ('{"a":[' + ",".join([item] * 5000) + "]}").encode()
    tracemalloc.start()
    document = bodies.parse_object(body, required=True)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert document and 2 * len(body) + taken <= bodies.size_when_held(body)


def test_waiting_bodies_of_many_small_objects_stay_within_the_limit(tiny, tmp_path):
    body = chat_body(padding=[{}] * 900_000)
    with serving(*options(tiny, standin(tmp_path / "engine"))) as server, ExitStack() as waiting:
        waiting.enter_context(server.stream("do:wait"))
        for count in range(1, 4):
            waiting.enter_context(server.send_raw(body))
            until(lambda count=count: server.model()["queued"] == count)
        assert server.http.post(CHAT, json=body, timeout=30).status_code == 429
