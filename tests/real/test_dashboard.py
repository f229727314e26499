"""The dashboard in a real Chromium, on a real server and engine."""

import os
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from playwright.sync_api import expect

from onebit.config import keys
from tests.support import given_costs, tiny_models
from tests.support.cli import onebit
from tests.support.dashboard import say
from tests.support.serving import serving, until


def test_a_real_server_with_a_key(page, engine, model):
    args = (model, "--llama-server", engine, "--device", "cpu", "--threads", "1", "-c", "512")
    with serving(*args, "--", "--temp", "0", "-n", "10", env={"ONEBIT_API_KEY": "secret"}) as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_text("does not accept that key")).to_be_visible()
        page.keyboard.type("secret\n")
        state = page.locator("article .pill")
        expect(state).to_have_text("ready")
        assert page.url == f"{server.url}/onebit/"

        reply = say(page, "What is the capital of France?")
        expect(reply).to_contain_text("The capital of France is Paris.")
        expect(reply).to_contain_text("tok/s")
        expect(page.locator(".chart path.line")).to_have_count(2)
        expect(page.locator("#memory")).to_contain_text("for models")
        expect(page.locator("#log-lines")).not_to_be_empty()
        expect(reply.locator(".author")).to_have_text(server.model()["name"])
        expect(page.locator(".requests tbody tr").first).to_contain_text("127.0.0.1, key owner")
        page.locator("summary").click()
        expect(page.locator(".reasons")).to_contain_text("--jinja")

        too_long = "word " * 600
        expect(say(page, too_long)).to_contain_text(
            "no longer fits the model's context. Clear starts a new one."
        )
        expect(page.locator("#prompt")).to_have_value(too_long.strip())
        page.get_by_label("Filter the log").fill("400 FAILED")
        expect(page.locator("#log-lines")).to_contain_text("400 failed, POST /v1/chat/completions")

        page.reload()
        page.locator("[data-action=unload]").click()
        expect(state).to_have_text("unloaded")
        assert server.status()["models"][0]["engine_pid"] is None
        page.locator("[data-action=load]").click()
        expect(state).to_have_text("ready")
        before = server.status()["models"][0]["engine_pid"]
        with page.expect_response("**/restart", timeout=90_000) as restart:
            page.locator("[data-action=restart]").click()
        assert restart.value.ok
        expect(page.locator("[data-action=restart]")).to_be_enabled()
        assert server.status()["models"][0]["engine_pid"] not in (None, before)

        page.get_by_role("button", name="Forget key").click()
        expect(page.locator("#board")).to_be_hidden()


def test_an_ordinary_key_gets_the_chat_and_its_own_requests_and_usage(page, engine, model):
    secrets = {name: keys.add(name, name == "root", ()) for name in ("ann", "root")}
    args = (model, "--llama-server", engine, "--device", "cpu", "--threads", "1", "-c", "512")
    with serving(*args, "--", "--temp", "0", "-n", "10") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill(secrets["root"])
        page.keyboard.press("Enter")
        expect(say(page, "Say hello.")).to_contain_text("tok/s")
        expect(page.locator("#usage")).to_contain_text("root")
        page.get_by_role("button", name="Forget key").click()
        page.get_by_label("API key").fill(secrets["ann"])
        page.keyboard.press("Enter")
        expect(say(page, "What is the capital of France?")).to_contain_text("Paris")
        expect(page.locator("#usage tbody tr")).to_contain_text(["ann"])
        expect(page.locator(".requests tbody tr")).to_contain_text(["key ann"])
        expect(page.locator("#log")).to_be_hidden()
        assert not [
            word for word in ("root", "Say hello", "--jinja") if word in page.locator("main").text_content()
        ]


@pytest.fixture
def server(engine):
    args = (tiny_models.model("plain"), "--llama-server", engine, "--device", "cpu", "--threads", "1")
    more = ("-np", "1", "-c", "4096", "--no-self-check", "--env", "HF_TOKEN=private")
    with serving(*args, *more, command=given_costs.COMMAND) as server:
        yield server


def test_a_conversation_is_found_in_its_slot_and_a_frozen_engine_is_not_green(page, server):
    messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    assert server.chat(messages=messages).status_code == 200
    first = server.model()["cache"]["slots"][0]["conversation"]
    page.goto(f"{server.url}/onebit/")
    slot, rows = page.locator(".slot").first, page.locator(".requests tbody tr")
    expect(slot).to_contain_text(f"Slot 0{first}")
    expect(slot).to_contain_text("3 messages")
    expect(rows.locator(".place")).to_have_text([f"slot 0{first}"])
    expect(page.locator("#log-lines")).to_contain_text(f"slot 0, conversation {first}")
    assert f"slot 0, conversation {first}" in onebit("requests").stdout

    os.kill(pid := server.model()["engine_pid"], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            answer = pool.submit(server.chat, "Another matter")
            until(lambda: server.model()["busy"])
            (running,) = server.http.get("/onebit/requests").json()["running"]
            assert running["conversation"] not in (None, first)
            expect(page.locator(".slot.working code")).to_have_text(running["conversation"])
            expect(rows.first.locator(".place")).to_have_text(f"slot 0{running['conversation']}")
            expect(page.locator("#health")).to_have_text("engine stalled")
            expect(page.locator("article .pill")).to_have_text("stalled")
            assert "has stood still for" in server.model()["detail"]
        finally:
            os.kill(pid, signal.SIGCONT)
    assert answer.result().status_code == 200
    expect(page.locator("#health")).to_have_text("serving")
    assert server.model()["engine_pid"] == pid
    page.get_by_label("Filter the requests").fill(first)
    expect(rows).to_have_count(1)


def test_the_figures_and_the_command_are_the_real_ones(page, server):
    system = {"role": "system", "content": "Be brief, and be kind. " * 100}
    assert server.chat(messages=[system, {"role": "user", "content": "Hello"}]).status_code == 200
    (record,), model = server.http.get("/onebit/requests").json()["requests"], server.model()
    (point,) = model["recent"]
    assert model["cache"]["parked"][0]["shared_start"], "onebit computed the system prompt ahead"
    assert point["ttft_seconds"] == pytest.approx(
        record["total_seconds"] - record["decode_seconds"], abs=1e-3
    )
    assert point["cached_tokens"] == record["reused_tokens"] < 10

    page.goto(f"{server.url}/onebit/")
    page.locator("summary").click()
    words, argv = (
        shlex.split(page.locator(".command").inner_text()),
        psutil.Process(model["engine_pid"]).cmdline(),
    )
    assert words[-len(argv) :] == argv and "HF_TOKEN=***" in words
    expect(page.locator("#log-lines")).to_contain_text(shlex.join(argv))
    page.locator("[data-action=unload]").click()
    expect(page.locator("details")).to_contain_text("onebit adds the engine's address")
