"""Keys on a running server: what each may ask and see, its limit, its usage and its removal."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat_server import chat_server
from tests.support.cli import onebit, onebit_json
from tests.support.planning import write_profile
from tests.support.serving import chat_body, serving, until
from tests.support.standin import journal
from tests.support.three_profiles import BOTH, add, states, three_profiles

CHAT = "/v1/chat/completions"


@pytest.fixture
def fake(tmp_path, home):
    return three_profiles(tmp_path, home)


def new_key(*args):
    (secret,) = onebit("key", "add", *args).stdout.splitlines()
    return {"X-Api-Key": secret}


def ask(server, key, model="a", text="Hello there", **more):
    return server.http.post(CHAT, json=chat_body(text, model=model, **more), headers=key)


def test_a_key_asks_and_lists_only_its_models_and_cannot_send_one_away(fake, home):
    add(home, "a", "presets: {kids: {force: {temperature: 0}}}\nkeep_loaded: on\nfallback_model: a")
    with serving(*BOTH) as server:
        assert ask(server, {}).status_code == 200
        ann, kid, bob = new_key("ann"), new_key("kid", "--model", "KIDS"), new_key("bob", "-m", "b")
        names = ("a", "kids", "b", "unknown", None)
        assert [[ask(server, key, name).status_code for name in names] for key in ({}, ann, kid, bob)] == [
            [401] * 5, [200] * 5, [403, 200, 403, 404, 400], [403, 403, 200, 200, 200]
        ]  # fmt: skip
        assert journal(fake, "request")[-1]["pid"] == server.model("b")["engine_pid"]
        for key, listed in ((kid, ["kids"]), (bob, ["b"])):
            assert [
                each["id"] for each in server.http.get("/v1/models", headers=key).json()["data"]
            ] == listed
            assert len(server.http.get("/api/tags", headers=key).json()["models"]) == 1
            assert len(server.http.get("/api/ps", headers=key).json()["models"]) == 1
            assert server.http.get("/v1/models/a", headers=key).status_code == 403
            assert server.http.post("/api/show", json={"model": "a"}, headers=key).status_code == 403
        for name in "ab":
            unload = {"model": name, "keep_alive": 0}
            assert server.http.post("/api/generate", json=unload, headers=ann).status_code == 403
            server.http.post("/api/chat", json=unload | {"messages": chat_body()["messages"]}, headers=ann)
        assert ask(server, ann | {"X-Conversation-Id": "anothers"}).status_code == 200
        assert "anothers" not in json.dumps(journal(fake, "request"))
        assert states(server) == {"a": "ready", "b": "ready"}


def test_no_other_name_gets_round_a_keys_preset_or_leads_to_another_profile_of_its_file(fake, home, tmp_path):
    add(home, "a", "presets: {kids: {force: {max_tokens: 2}}}")
    write_profile(home, "private", f"model: {tmp_path / 'b.gguf'}")
    kid, bob = new_key("kid", "--model", "kids"), new_key("bob", "--model", "b")
    with serving(*BOTH, "--profile", "private") as server:
        body = {"name": "kids", "messages": chat_body()["messages"], "stream": False}
        assert server.http.post("/api/chat?model=a", json=body, headers=kid).json()["eval_count"] == 2
        assert [ask(server, bob, name).status_code for name in ("b", "private")] == [200, 403]


def test_a_flood_gets_the_429_alone_and_is_cut_when_its_key_is_removed(fake):
    ann, bob = new_key("ann"), new_key("bob")
    with serving("--profile", "a", "--max-queue", "5") as server:
        flood = []
        for at in range(6):
            flood.append(server.send_raw(chat_body(f"do:wait {at}", stream=True), key=ann["X-Api-Key"]))
            until(lambda at=at: server.model()["queued"] + server.model()["busy"] == at + 1)
        assert ask(server, ann).status_code == 429
        with server.send_raw(chat_body("bob's"), key=bob["X-Api-Key"]) as waiting:
            until(lambda: server.model()["queued"] == 6)
            running = server.http.get("/onebit/requests", headers=bob).json()["running"]
            assert [each["key_name"] for each in running] == ["bob"]
            assert "--yes" in onebit("key", "remove", "ann", code=2).stderr
            onebit("key", "remove", "ann", "--yes")
            assert ask(server, ann).status_code == 401
            assert b" 200 " in waiting.recv(100)
        assert [each["text"] for each in journal(fake, "request")] == ["do:wait 0", "bob's"]
        causes = [each["cause"] for each in onebit_json("requests")["requests"]]
        assert causes.count("Its key was removed.") == 6
        for link in flood:
            link.close()


def test_usage_survives_a_restart_and_each_key_sees_only_its_own(fake):
    ann, bob, root = new_key("ann"), new_key("bob"), new_key("root", "--admin")
    for run in (1, 2):
        with serving(*BOTH) as server:
            for key, model in ((ann, "a"), (ann, "b"), (bob, "a")):
                ask(server, key, model).raise_for_status()
            listed = {each["name"]: each["usage"] for each in onebit_json("key", "list")["keys"]}
            figures = [
                (row["model"], row["requests"], row["prompt_tokens"], row["completion_tokens"])
                for row in listed["ann"]
            ]
            assert (sorted(figures), listed["root"]) == ([(name, run, 2 * run, 8 * run) for name in "ab"], [])
            families = text_string_to_metric_families(server.http.get("/metrics", headers=root).text)
            of_bob = {s.name: s.value for f in families for s in f.samples if s.labels.get("key") == "bob"}
            assert (
                of_bob["onebit_key_requests_total"] == run
                and of_bob["onebit_key_completion_tokens_today"] > 0
            )
            for key, seen in ((bob, {"bob"}), (root, {"ann", "bob"})):
                assert {
                    row["key"] for row in server.http.get("/onebit/usage", headers=key).json()["usage"]
                } == seen
                records = server.http.get("/onebit/requests", headers=key).json()["requests"]
                assert {each["key_name"] for each in records} == seen
            if run == 2:  # Only the stop saves this one.
                ask(server, root)
    assert onebit("key", "list").stdout.splitlines()[-1].split()[:2] == ["root", "admin"]
    assert onebit_json("key", "list")["keys"][-1]["usage"][0]["requests"] == 1
    assert (
        ann["X-Api-Key"] not in server.instance.log.read_text()
        and "with key ann" in server.instance.log.read_text()
    )


def test_another_kind_of_server_gets_a_salt_for_each_key_and_tells_none_of_its_cache(tiny, tmp_path):
    binary = chat_server(tmp_path / "other", cached=2)
    line = f"{binary} --host {{host}} --port {{port}} --model {{model}}"
    onebit("engine", "add", "other", "--kind", "openai", "--command", line)
    ann, bob = new_key("ann"), new_key("bob")
    with serving(tiny, "--engine", "other", env={"ONEBIT_API_KEY": "owners"}) as server:
        answers = [ask(server, key, stream=streams) for key in (ann, bob) for streams in (False, True)]
        assert not [each.text for each in answers if each.is_error or "cache" in each.text]
        assert "cache_n" in ask(server, {"X-Api-Key": "owners"}).text
        salts = [each["body"].get("cache_salt") for each in journal(binary, "request")[-5:]]
        assert (len(set(salts[:4])), salts[4]) == (2, None)
