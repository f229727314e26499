"""The gateway's scenarios that need a scripted engine."""

import asyncio
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cli import onebit
from tests.support.serving import chat_body, events, serving, until
from tests.support.standin import behave, journal, standin

CHAT = "/v1/chat/completions"


@pytest.fixture
def fake(tmp_path):
    return standin(tmp_path / "engine")


@pytest.fixture
def options(tiny, fake):
    return (tiny, "--llama-server", fake, "--device", "cpu", "-np", "1", "--no-self-check")


@pytest.mark.parametrize("prompt", ["do:fail-mid", "do:end-early"])
def test_a_stream_that_fails_makes_the_sdk_raise(options, fake, prompt):
    messages = [{"role": "user", "content": prompt}]
    with serving(*options) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        with pytest.raises(openai.APIError):
            list(client.chat.completions.create(model="m", messages=messages, stream=True))
        assert list(
            client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": "Hi"}], stream=True
            )
        )
    assert len(journal(fake, "request")) == 2


def test_keep_alive_frames_through_load_queue_and_prefill(options, fake):
    behave(fake, load=13, prefill=12)
    with serving(*options, wait=False) as server, ThreadPoolExecutor() as pool:

        def fetch(prompt):
            with server.stream(prompt, max_tokens=2) as response:
                return response.status_code, response.read().decode()

        first = pool.submit(fetch, "Hello")
        until(lambda: server.model()["queued"])
        late = pool.submit(fetch, "do:echo-error")
        status, text = first.result()
        assert status == 200
        assert text.startswith(": keep-alive\n\n" * 2)
        assert (len(events(text)), text[-14:]) == (3, "data: [DONE]\n\n")
        assert (late.result()[0], events(late.result()[1])[-1]["error"]["code"]) == (200, 500)
        assert fetch("do:echo-error")[0] == 500


@pytest.mark.parametrize(
    ("stream", "behaviour"), [(True, {"prefill": 600}), (True, {"gap": 0.1}), (False, {"gap": 0.1})]
)
def test_a_hang_up_closes_upstream_and_a_queued_request_is_never_sent(options, fake, stream, behaviour):
    behave(fake, **behaviour, linger=1)
    with serving(*options) as server:
        with server.send_raw(chat_body("first", stream=stream, max_tokens=9999)):
            until(lambda: journal(fake, "request"))
            with server.send_raw(chat_body("queued", stream=stream)):
                until(lambda: server.model()["queued"] == 1)
            until(lambda: server.model()["queued"] == 0)
            behave(fake)
        until(lambda: journal(fake, "hang-up"))
        assert server.chat("next").status_code == 200
    requests = journal(fake, "request")
    assert [each["text"] for each in requests] == ["first", "next"]
    assert requests[1]["time"] > next(
        each["time"] for each in journal(fake, "idle") if each["text"] == "first"
    )


def test_events_pass_at_once_and_unchanged(options, fake):
    behave(fake, gap=0.2)
    with serving(*options) as server, server.stream(max_tokens=9999, unknown_field=1) as response:
        assert response.headers["X-Accel-Buffering"] == "no"
        received = b""
        for chunk in response.iter_raw():
            if (received := received + chunk).count(b"\n\n") >= 2:
                break
        assert received.startswith(
            'data: {"choices": [{"index": 0, "delta": {"content": "🙂", "role": "assistant"}}], "own": 0}\n\n'.encode()
        )
        assert "unknown_field" in journal(fake, "request")[0]["keys"]


def test_keys_hosts_and_origins(options, fake, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# mine\r\nfile-secret\r\n")
    guards = (
        "--api-key-file",
        tmp_path / "keys",
        "--allow-origin",
        "https://ui.example",
        "--allow-host",
        "box.example",
    )
    with serving(*options, *guards, env={"ONEBIT_API_KEY": "env-secret"}) as server:
        http = server.http
        asked = {"Origin": "https://ui.example", "Access-Control-Request-Headers": "x-api-key"}
        preflight = http.options(CHAT, headers=asked)
        assert (preflight.status_code, preflight.headers["Access-Control-Allow-Origin"]) == (
            204,
            "https://ui.example",
        )
        assert [http.get(path).status_code for path in ("/health", "/v1/health", "/onebit/")] == [200] * 3
        for path in ("/v1/models", "/metrics", "/onebit/status", "/slots"):
            tried = (
                {},
                {"x-api-key": "wrong"},
                {"x-api-key": "file-secret"},
                {"Authorization": "bearer env-secret"},
            )
            ordinary = 200 if path == "/v1/models" else 403
            assert [http.get(path, headers=each).status_code for each in tried] == [401, 401, ordinary, 200]
        assert http.post("/v1/messages", json={}).json()["error"]["type"] == "authentication_error"

        def status(**headers):
            return http.post(
                CHAT, json=chat_body("private words"), headers={"x-api-key": "env-secret", **headers}
            ).status_code

        assert [
            status(Host=each) for each in ("evil.example", "localhost.evil.example", "box.example:1")
        ] == [403, 403, 200]
        assert [status(Origin=each) for each in ("https://evil.example", "null", server.url)] == [
            403,
            403,
            200,
        ]
        assert "ready" in onebit("status").stdout
        written = (
            server.output()
            + server.instance.log.read_text()
            + json.dumps([server.status(), journal(fake, "start")])
        )
    assert "secret" not in written + json.dumps(journal(fake, "request"))
    assert "private words" not in written


def test_an_open_bind_needs_a_key_or_consent(options):
    assert "--allow-unauthenticated" in onebit("serve", *options, "--host", "0.0.0.0", code=2).stderr


def test_loopback_ignores_proxies(options):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(("HTTP_PROXY", "ALL_PROXY", "http_proxy"), url) | {"NO_PROXY": "", "no_proxy": ""}
        with serving(*options, "-np", "2", "--self-check", env=env) as server:
            assert server.chat().status_code == 200
            onebit("status", env=env)
        assert select.select([proxy], [], [], 0)[0] == []


def test_the_queue_is_bounded(options, fake):
    behave(fake, prefill=600)
    with (
        serving(*options, "--max-queue", "1") as server,
        server.send_raw(chat_body()),
        server.send_raw(chat_body()),
    ):
        until(lambda: (server.model()["busy"], server.model()["queued"]) == (1, 1))
        refused = server.chat()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")


def test_the_body_limit_can_be_set(options):
    with serving(*options, "--max-body", "1M") as server:
        assert server.chat("x" * 1_000_000).status_code == 200
        assert server.chat("x" * 1_100_000).status_code == 413
        assert server.http.post(CHAT, content=iter([b" " * 600_000] * 2)).status_code == 413


def test_a_slow_reader_slows_the_engine_and_loses_nothing(options, fake):
    behave(fake, width=25_000)
    with serving(*options) as server, server.stream(max_tokens=1000) as response:
        until(lambda: journal(fake, "blocked"))
        assert [each["text"] for each in journal(fake, "idle")].count("Hello") == 0
        assert sum(chunk.count(b"\n") for chunk in response.iter_raw()) == 2 * 1002


def test_websockets_are_relayed(options):
    async def talk(url):
        protocols = ["openai-insecure-api-key.k"]
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{url}/v1/realtime", protocols=protocols) as link,
        ):
            await link.send_str("é")
            await link.send_bytes(b"\xff")
            return await link.receive_str(timeout=30), await link.receive_bytes(timeout=30)

    with serving(*options, env={"ONEBIT_API_KEY": "k"}) as server:
        assert asyncio.run(talk(server.url)) == ("é", b"\xff")


def test_metrics_and_the_warnings_across_requests(options):
    with serving(*options, "--alias", 'a"b') as server:
        for depth, accepted in [(200, 75)] * 2 + [(5000, 0)] * 4:
            server.chat(
                timings_are={"prompt_n": depth, "cache_n": 0, "draft_n": 100, "draft_n_accepted": accepted}
            )
        assert {each["id"] for each in server.model()["warnings"]} == {
            "acceptance-collapse",
            "no-cache-reuse",
        }
        until(lambda: "falls from 0.75 at 0-1k prompt tokens to 0.00 at 4k-16k" in server.output())
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
        found = {
            (name, *sorted(set(labels) - {'a"b'})): number for (name, *labels), number in samples.items()
        }
        assert found["onebit_requests_total", "ok"] == 6
        assert found[("onebit_engine_planned_host_bytes",)] == server.model()["held"]["planned_host_bytes"]
        assert found["onebit_draft_accepted_tokens_total", "0-1k"] == 150
        assert (found[("onebit_queued_requests",)], found[("llamacpp:n_decode_total",)]) == (0, 1)
        server.chat(timings_are={"prompt_n": 10, "cache_n": 5000})
        assert [each["id"] for each in server.model()["warnings"]] == ["acceptance-collapse"]


def test_the_strongest_output_limit_is_the_one_that_is_reserved(options):
    with serving(*options, "-np", "4", "-c", "1024", "--", "-kvu") as server:
        assert "X-Onebit-Max-Tokens" not in server.chat(max_tokens=5).headers
        assert server.chat("a b", n_predict=-1, max_tokens=5).json()["timings"]["predicted_n"] == 256 - 2
