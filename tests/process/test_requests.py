"""The record of requests, and what a server says about its models, as a user sees them."""

import json
import os
import socket
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support import headers
from tests.support.cli import ONEBIT, onebit
from tests.support.serving import chat_body, serving, until
from tests.support.standin import behave, journal, standin

FLAGS = ("--device", "cpu", "--no-self-check")


def test_every_request_is_on_record_whatever_its_end(tiny, tmp_path):
    fake = standin(tmp_path / "engine")
    (tmp_path / "keys").write_text("first-secret\nadmin: second-secret\n")
    with serving(
        tiny, "--llama-server", fake, *FLAGS, "-np", "1", "--api-key-file", tmp_path / "keys"
    ) as server:
        follower = subprocess.Popen([ONEBIT, "requests", "-f", "--json"], stdout=subprocess.PIPE)
        try:
            refused = server.http.post("/v1/messages?key=url-secret", json={})
            assert json.loads(follower.stdout.readline())["id"] == refused.headers["X-Request-Id"]
            server.http.headers.update({"x-api-key": "second-secret", "User-Agent": "tester/1"})
            figures = {"cache_n": 30, "prompt_n": 12}
            answered = server.chat("private words", model="any", timings_are=figures)
            assert json.loads(follower.stdout.readline())["id"] == answered.headers["X-Request-Id"]
        finally:
            follower.terminate()
            follower.communicate()
        server.chat("do:fail-mid", stream=True)
        assert [server.http.get(path).status_code for path in ("/health", "/slots", "/metrics")] == [200] * 3

        def listed():
            return server.http.get("/onebit/requests").json()

        behave(fake, prefill=600)
        with send(server, chat_body("left", stream=True)):
            until(lambda: "left" in [each["text"] for each in journal(fake, "request")])
            assert [each["outcome"] for each in listed()["running"]] == ["running"]
        until(lambda: not listed()["running"])

        entries = json.loads(onebit("requests", "--json").stdout)["requests"]
        assert [(each["status"], each["outcome"], each["key"]) for each in entries] == [
            (401, "rejected", None),
            (200, "ok", 2),
            (500, "failed", 2),
            (499, "abandoned", 1),
        ]
        expected = {"client": "127.0.0.1", "program": "tester/1", "model": "tiny", "asked_model": "any"}
        expected |= {"computed_tokens": 12, "reused_tokens": 30, "written_tokens": 8}
        assert {key: entries[1][key] for key in expected} == expected
        assert [each["cause"] for each in entries[2:]] == [
            "Compute error.",
            "The connection closed during prefill.",
        ]
        assert server.model()["requests"] == 3

        table = onebit("requests").stdout
        until(lambda: f"request {entries[-1]['id']}:" in server.instance.log.read_text())
        log = server.instance.log.read_text()
        for each in entries:  # As whole words, since one id may be the start of another.
            assert (table.split().count(each["id"]), log.count(f"request {each['id']}:")) == (1, 1)
        assert not [word for word in ("secret", "private") if word in table + log + json.dumps(entries)]

        for _ in range(1000):
            server.http.post("/v1/messages", content=b"")
        until(lambda: listed()["requests"][-1]["number"] == 1004)
        assert [each["number"] for each in listed()["requests"]] == list(range(5, 1005))
        assert len(server.http.get("/onebit/requests?after=1001").json()["requests"]) == 3
        assert server.http.get("/onebit/key").status_code == 404


def send(server, body):
    link = socket.create_connection(("127.0.0.1", server.port))
    data = json.dumps(body).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nx-api-key: first-secret\r\nContent-Length: {len(data)}"
    link.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + data)
    return link


def test_a_model_whose_name_is_not_utf8_has_metrics_and_a_card(tmp_path):
    model = headers.model(tmp_path / os.fsdecode(b"caf\xe9.gguf"))
    pool = ("-np", "4", "-c", "4096", "--", "-kvu")
    with serving(model, "--llama-server", standin(tmp_path / "engine"), *FLAGS, *pool) as server:
        assert server.chat().is_success
        families = {
            each.name: each for each in text_string_to_metric_families(server.http.get("/metrics").text)
        }
        assert families["onebit_requests"].samples[0].value == families["onebit_ready"].samples[0].value == 1
        assert len(server.http.get("/onebit/requests").json()["requests"]) == 1
        card = server.http.get("/v1/models").json()["data"][0]
        assert (card["context_length"], card["longest_context"]) == (1024, 4096)
        assert server.model()["longest_context"] == 4096


def test_a_restart_is_on_record_as_time_spent_loading(tiny, tmp_path):
    with serving(tiny, "--llama-server", standin(tmp_path / "engine"), *FLAGS) as server:
        server.http.post("/onebit/restart", json={}).raise_for_status()
        assert server.http.get("/onebit/requests").json()["requests"][-1]["load_seconds"] > 0
