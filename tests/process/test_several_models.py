"""Several models behind one port, on the stand-in engine: swaps, names, and the commands that load them."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from tests.support import headers, machines
from tests.support.cli import onebit, onebit_json
from tests.support.planning import call, refusal, value, write_profile
from tests.support.serving import serving, until
from tests.support.standin import behave, journal
from tests.support.three_profiles import BOTH, add, states, three_profiles

ROOM_FOR_ONE = ("--memory-budget", "1.5G")


@pytest.fixture
def fake(tmp_path, home):
    return three_profiles(tmp_path, home)


def test_a_running_answer_ends_and_the_other_model_is_not_starved(fake):
    with serving(*BOTH, *ROOM_FOR_ONE) as server, ThreadPoolExecutor() as pool:
        with server.stream("do:wait", model="a") as first:
            other = pool.submit(server.chat, "other", model="b")
            until(lambda: states(server)["a"] == "draining")
            more = [pool.submit(server.chat, "more", model="a", max_tokens=1) for _ in range(3)]
            until(lambda: server.model("a")["queued"] == 3)
            behave(fake, go_on=True)
            assert b"[DONE]" in first.read()
        assert [each.result().json()["model"] for each in (other, *more)] == ["b", "a", "a", "a"]
    assert [each["text"] for each in journal(fake, "request")] == ["do:wait", "other", "more", "more", "more"]
    assert [each["env"]["WHICH"] for each in journal(fake, "start")] == ["a", "b", "a"]


def test_cold_requests_never_exceed_the_budget(fake):
    behave(fake, exit_seconds=2)
    names = ["a", "b"] * 10
    with serving(*BOTH, *ROOM_FOR_ONE) as server, ThreadPoolExecutor(20) as pool:
        assert [
            each.json()["model"] for each in pool.map(lambda name: server.chat(model=name), names)
        ] == names
    starts, exits = journal(fake, "start"), journal(fake, "exit")
    assert len(starts) == len(exits) >= 2
    assert all(start["time"] > exit["time"] for start, exit in zip(starts[1:], exits, strict=False))


def test_polls_neither_hold_nor_wake_an_idle_model(fake, home):
    behave(fake, gap=0.2)
    with serving("--profile", "a", "--idle-unload", "2", ticks=True) as server:

        def poll():
            assert [server.http.get(path).status_code for path in ("/metrics", "/v1/models")] == [200, 200]
            server.http.get("/health")
            return states(server) == {"a": "unloaded"}

        with server.stream(max_tokens=15) as response:
            assert b"[DONE]" in response.read()
        until(poll)
        assert journal(fake, "exit")[-1]["time"] - journal(fake, "request")[-1]["time"] > 15 * 0.2 + 2
        started = len(journal(fake, "start"))
        server.wait_ticks(2)
        assert poll()
        assert (server.http.get("/health").status_code, len(journal(fake, "start"))) == (200, started)
        assert server.chat(model="anything").status_code == 200


def test_names_in_body_url_and_log(fake, home, tmp_path):
    name = "org/Model-GGUF:UD-Q4_K_XL"
    headers.model(tmp_path / "hf/hub/models--org--Model-GGUF/snapshots/1/Model-UD-Q4_K_XL.gguf", gib=1)
    for odd in ("x,y", os.fsdecode(b"caf\xe9")):
        headers.model(home / "models" / f"{odd}.gguf", gib=1)
    write_profile(home, "broken", "model: /nowhere.gguf")
    with serving("--all", *ROOM_FOR_ONE) as server:
        listed = [each["id"] for each in server.http.get("/v1/models").json()["data"]]
        assert listed == ["a", "b", "c", "caf\\xe9", name, "x_y", "x,y"]
        assert server.http.get(f"/v1/models/{name}").json()["meta"]["n_ctx"] == 1024
        assert not journal(fake, "start")
        for asked, answering in (("x,y", "x_y"), ("caf\\xe9", "caf\\xe9"), (name, name)):
            assert server.chat(model=asked).json()["model"] == answering
        assert server.http.get("/metrics").status_code == 200
        assert server.http.get("/slots", params={"model": name}).status_code == 200
        unknown = server.chat(model="gpt-9")
        assert (unknown.status_code, name in unknown.text, states(server)[name]) == (404, True, "ready")
        assert f"[{name}] ready" in onebit("logs").stdout
        assert "broken is left out" in server.output()
        onebit("config", "set", "fallback_model", "b")
        onebit("reload")
        assert server.chat(model="gpt-9").json()["model"] == "b"


def test_keep_loaded_preload_and_the_controls(fake, home):
    add(home, "a", "keep_loaded: yes\nidle_unload: 0.1")
    add(home, "b", "preload: on")
    with serving("--all", "--memory-budget", "2.5G") as server:
        assert states(server) == {"a": "ready", "b": "ready", "c": "unloaded"}
        assert onebit("load", "C").stdout == "Loaded c. Unloaded b.\n"
        assert states(server) == {"a": "ready", "b": "unloaded", "c": "ready"}
        before = server.model("a")["engine_pid"]
        add(home, "c", "threads: 2")
        assert onebit_json("reload")["restarted"] == ["c"]
        assert (server.model("a")["engine_pid"], value(journal(fake, "start")[-1], "-t")) == (before, "2")
        server.instance.post("/onebit/restart", {"model": "a"})
        assert server.model("a")["engine_pid"] != before
        assert "Did you mean c?" in refusal(2, "a", "cc", command="unload")
        assert "Name one of a, b, c" in refusal(2, command="load")
        assert call("unload", "C:latest") == (0, {"loaded": [], "unloaded": ["c"]})
        assert call("unload", "--all") == (0, {"loaded": [], "unloaded": ["a"]})
        assert set(states(server).values()) == {"unloaded"}


def test_a_model_that_fails_to_load_harms_no_other_and_can_be_tried_again(fake, home):
    add(home, "b", "args: --bad")
    behave(fake, dies_with="error: invalid argument: --bad", dies_if="--bad")
    with serving(*BOTH) as server:
        assert server.chat(model="a").status_code == 200
        failed = server.chat(model="b")
        assert (failed.status_code, "invalid argument" in failed.text, states(server)["b"]) == (
            503,
            True,
            "failed",
        )
        assert server.http.get("/health").status_code == 200
        behave(fake)
        assert server.chat(model="b").status_code == 200


def test_a_pause_ends_with_the_process_that_asked_for_it(fake):
    with serving("--profile", "a") as server:
        sleeper = os.posix_spawnp("sleep", ["sleep", "600"], os.environ)
        server.instance.post("/onebit/pause", {"pid": sleeper})
        assert (states(server), server.chat().status_code) == ({"a": "unloaded"}, 503)
        os.kill(sleeper, signal.SIGKILL)
        os.waitpid(sleeper, 0)
        until(lambda: states(server) == {"a": "ready"})


def test_an_idle_model_leaves_when_other_programs_hold_the_memory(fake, sysroot):
    machines.no_gpu(sysroot)
    with serving(*BOTH) as server, ThreadPoolExecutor() as pool:
        server.chat(model="a")
        machines.set_memory(sysroot, 32, available=0.5)
        waiting = pool.submit(server.chat, model="b")
        until(lambda: states(server)["a"] == "unloaded")
        machines.set_memory(sysroot, 32)
        assert waiting.result().status_code == 200


def test_an_idle_websocket_does_not_hold_up_a_swap(fake):
    async def swap(server):
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{server.url}/v1/realtime?model=a"),
        ):
            return await asyncio.to_thread(server.chat, model="b")

    with serving(*BOTH, *ROOM_FOR_ONE, "--drain-timeout", "0.5") as server:
        assert asyncio.run(swap(server)).status_code == 200


def test_vectors_are_never_given_under_another_models_name(fake, home):
    def embed(server, name, path="/v1/embeddings"):
        return server.http.post(path, json={"input": "Hi"} | ({"model": name} if name else {}))

    add(home, "a", "embedding: true")
    with serving("--profile", "a") as server:
        for path in ("/v1/embeddings", "/embedding", "/api/embed"):
            refused = embed(server, "text-embedding-3-small", path)
            assert refused.status_code == 404 and "--alias" in refused.text
        assert [embed(server, name).status_code for name in ("A", "a:latest", None)] == [200] * 3
    for fallback in "ab":
        with serving(*BOTH, "--fallback-model", fallback) as server:
            assert embed(server, "text-embedding-3-small").status_code == 404
            assert server.chat(model="other").status_code == 200


@pytest.mark.parametrize("disposition", ['name="model"', "name=model", 'NAME="model"; x=y'])
def test_a_form_names_its_model_however_the_field_is_written(fake, disposition):
    decoy = 'Content-Disposition: form-data; name="file"; filename="model"\r\n\r\nname="model"\r\n\r\na'
    field = f"content-disposition: form-data; {disposition}\r\nContent-Type: text/plain\r\n\r\nb"
    body = f"--x y\r\n{decoy}\r\n--x y\r\n{field}\r\n--x y--\r\n"
    with serving(*BOTH) as server:
        form = {"Content-Type": 'multipart/form-data; boundary="x y"'}
        assert server.http.post("/onebit/load", content=body, headers=form).status_code == 200
        assert states(server) == {"a": "unloaded", "b": "ready"}


def test_a_model_that_could_never_load_is_said_by_reload_and_by_service_install(tmp_path, home):
    three_profiles(tmp_path, home)
    add(home, "a", "memory_budget: 2G")
    with serving(*BOTH) as server:
        add(home, "a", "keep_loaded: on")
        assert "never lets a leave" in onebit("reload", code=3).stderr
        assert server.chat(model="b").status_code == 200
    assert "never lets a leave" in onebit("service", "install", "a", "b", code=3).stderr
    with serving("--all") as server:
        assert "Not served: b: " in onebit("reload").stderr
