"""No prompt is computed twice: token counts on the real engine, which do not depend on the clock."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from onebit.bench.agents import AgentWork
from onebit.verify.agent_script import AgentShape
from onebit.verify.target import discover
from tests.support import given_costs, tiny_models
from tests.support import serving as support
from tests.support.cli import onebit
from tests.support.serving import remove_at_once, until

serving = partial(support.serving, command=given_costs.COMMAND)
UNIT = 60
WORDS = "the of and in is that for with on as are this from have not will all can more one".split()


def options(engine, shape="plain", *more, slots=4):
    quiet = ("--device", "cpu", "--threads", "1", "--no-self-check")
    return (tiny_models.model(shape), "--llama-server", engine, *quiet, "-np", slots, "-c", 8192, *more)


def work_for(server, **shape):
    return AgentWork(discover(server.http).client, AgentShape(unit=UNIT, **shape), seed=1)


def waste(server, work, turns=None):
    """Tokens computed, onebit's own requests included, over the least possible."""
    run = work.run(discover(server.http).client, turns)
    assert run.counted_by == "engine"
    return run.ratio


def text(seed, words=300):
    return f"{seed}: " + " ".join(random.Random(seed).choices(WORDS, k=words))


def last_record(server):
    return [each for each in server.http.get("/onebit/requests").json()["requests"] if each["cache"]][-1]


def cache(server):
    return server.model()["cache"]


class Talk:
    """One conversation, on any of the three APIs."""

    def __init__(self, name, api="chat", system="the shared rules"):
        self.name, self.api, self.system, self.turns = name, api, text(system, 400), []

    def body(self):
        if self.api == "messages":
            return "/v1/messages", {"system": self.system, "messages": self.turns, "max_tokens": 4}
        if self.api == "responses":
            items = [turn | {"type": "message"} for turn in self.turns]
            return "/v1/responses", {"instructions": self.system, "input": items, "max_output_tokens": 4}
        messages = [{"role": "system", "content": self.system}, *self.turns]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 4}

    def ask(self, server, **more):
        path, body = self.body()
        answer = server.http.post(path, json=body | {"temperature": 0} | more)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def say(self, server, words=200, **more):
        """Takes a turn, and gives its record."""
        if self.turns:
            self.turns.append({"role": "assistant", "content": "Done."})
        self.turns.append({"role": "user", "content": text(f"{self.name}{len(self.turns)}", words)})
        self.answer = self.ask(server, **more)
        return last_record(server)


@pytest.mark.parametrize("shape", ["plain", "hybrid", "sliding-window"])
def test_agents_compute_little_more_than_the_least(engine, shape):
    with serving(*options(engine, shape)) as server:
        assert waste(server, work_for(server, turns=3)) <= 1.1
        assert waste(server, work_for(server, turns=3, order="at-once")) <= 1.1
        assert waste(server, work_for(server, turns=3, order="at-once", agents=8)) <= 1.15
        assert waste(server, work_for(server, turns=3, agents=1, helpers=4, titles=True)) <= 1.15


@pytest.mark.parametrize(
    ("slots", "more"), [(1, ()), (4, ("-c", "3072", "--", "-kvu"))], ids=["one slot", "a pool for two"]
)
def test_agents_that_cannot_all_stay_are_parked(engine, slots, more):
    with serving(*options(engine, "plain", *more, slots=slots)) as server:
        assert waste(server, work_for(server, turns=3)) <= 1.15
        assert waste(server, work_for(server, turns=3, order="at-once")) <= 1.15
        assert {each["place"] for each in cache(server)["parked"]} == {"memory"}


def test_conversations_are_known_on_every_api_and_their_records_say_how(engine, home):
    with serving(*options(engine, "hybrid", slots=2)) as server:
        for api in ("chat", "messages", "responses"):
            first, second, third = (Talk(name, api, system=api) for name in "abc")
            assert first.say(server)["cache"] == "new conversation"
            first.say(server)
            record = second.say(server)
            assert record["cache"] == "new conversation; shared start copied"
            assert record["reused_tokens"] > 400 > record["computed_tokens"]
            assert first.say(server)["cache"] == "continued in its slot"
            third.say(server)
            record = second.say(server)
            assert record["cache"] == "brought back from memory"
            assert record["reused_tokens"] > 600 > 2 * record["computed_tokens"]
        second.turns[1]["content"] = "Something else."
        assert second.say(server)["cache"].startswith("changed at message 2")
        second.system = text("other rules")
        assert second.say(server)["cache"] == "changed in its tools or system prompt"
        assert cache(server)["reused_tokens"] > 5000
    assert not list(home.rglob("*.slot"))


@pytest.mark.parametrize("shape", ["plain", "hybrid"])
def test_a_copied_or_parked_slot_answers_as_a_fresh_one_does(engine, shape):
    """These models' answers depend on every token of the prompt, so a stranger's cache would show."""
    with serving(*options(engine, shape, slots=2)) as server, ThreadPoolExecutor(5) as pool:
        talks = [Talk(name) for name in "abcde"]
        for _ in range(2):
            list(pool.map(lambda talk: talk.say(server), talks))
        said = [talk.answer["choices"][0]["message"]["content"] for talk in talks]
        assert all(talk.answer["timings"]["cache_n"] > 600 for talk in talks)
        afresh = [talk.ask(server, cache_prompt=False) for talk in talks]
        assert all(each["timings"]["cache_n"] == 0 for each in afresh)
        assert said == [each["choices"][0]["message"]["content"] for each in afresh]
        assert len(set(said)) >= 3


def test_the_users_flag_and_the_clients_slot_win(engine):
    with serving(*options(engine, "plain", "--cache-ram", "0", slots=2)) as server:
        first, second, third = (Talk(name) for name in "abc")
        assert first.say(server, id_slot=1)["slot"] == 1
        assert "id_task" in server.http.get("/slots").json()[1]
        assert second.say(server)["slot"] == 0
        third.say(server, id_slot=0)
        assert second.say(server)["cache"].startswith("evicted")
        assert cache(server)["parked"] == []
        for path in ("/slots/0?action=save", "/%73lots/+0?action=save"):
            refused = server.http.post(path, json={"filename": "mine"})
            assert refused.status_code == 501 and "--keep-cache" in refused.text


def test_an_engine_that_cannot_be_told_the_slot_still_reuses(old_engine):
    with serving(*options(old_engine, slots=2)) as server:
        talks = [Talk(name, "messages") for name in "abc"]
        for talk in talks:
            talk.say(server)
        records = [talk.say(server) for talk in talks]
        assert all(record["reused_tokens"] > 600 for record in records), records


def test_parked_conversations_outlive_an_engine_that_crashes_or_is_restarted(engine):
    with serving(*options(engine, slots=1)) as server:
        parked, in_slot = Talk("a"), Talk("b")
        parked.say(server)
        in_slot.say(server)
        os.kill(pid := server.model()["engine_pid"], signal.SIGKILL)
        until(lambda: server.model()["engine_pid"] != pid)
        assert in_slot.say(server)["cache"] == "evicted, when the engine stopped; shared start copied"
        assert parked.say(server)["cache"] == "brought back from memory"
        server.http.post("/onebit/restart", json={})
        assert parked.say(server)["cache"] == "brought back from memory"
        server.http.post("/onebit/unload", json={})
        until(lambda: cache(server)["parked"] == [])


def test_parking_goes_on_after_a_logout_and_after_the_next_login(engine):
    session = Path(os.environ["XDG_RUNTIME_DIR"])
    with serving(*options(engine, slots=1)) as server:
        talks = [Talk("a"), Talk("b")]
        for talk in talks:
            talk.say(server)
        remove_at_once(session)
        until(lambda: Path(server.http.get("/onebit/status").json()["models"][0]["engine_socket"]).exists())
        assert [talk.say(server)["cache"] for talk in talks] == ["brought back from memory"] * 2
        session.mkdir()
        assert [talk.say(server)["cache"] for talk in talks] == ["brought back from memory"] * 2


def test_kept_conversations_survive_a_stop_a_reload_and_a_crash(engine, home):
    kept = options(engine, "hybrid", "--keep-cache", slots=2)
    with serving(*kept) as server:
        work = work_for(server)
        waste(server, work, turns=2)
    files = list((home / "cache/slots").iterdir())
    assert all(each.stat().st_mode & 0o77 == 0 for each in (*files, files[0].parent))
    with serving(*kept) as server:
        assert waste(server, work, turns=1) <= 1.15
        onebit("config", "set", "batch_size", "1024")
        assert server.http.post("/onebit/reload", json={}).json()["restarted"]
        assert waste(server, work, turns=1) <= 1.15
        parked = Talk("a")
        for talk in (parked, Talk("b"), Talk("c")):
            talk.say(server, **({} if talk is parked else {"id_slot": last_record(server)["slot"]}))
        server.process.kill()
    with serving(*kept) as server:
        assert parked.say(server)["cache"] == "brought back from disk"
        assert Talk("d").say(server)["cache"] == "new conversation; shared start copied"
    with serving(*kept, "--cache-type", "q8_0") as server:
        assert parked.say(server)["reused_tokens"] == 0


def test_only_what_fits_the_limit_with_its_checkpoints_is_called_kept(engine, home):
    more = ("--keep-cache", "--keep-cache-limit", "5M")
    with serving(tiny_models.model("hybrid", state=128), *options(engine, "hybrid", *more)[1:]) as server:
        for name in "abcd":
            server.chat(text(name, 900))
    log = server.instance.log.read_text()
    sizes = [each.stat().st_size for each in (home / "cache/slots").glob("*.slot")]
    assert 0 < log.count("] Kept ") == len(sizes) == 4 - log.count("was not kept") < 4
    assert sum(sizes) <= 5 << 20 and "of slot 3 on disk" in log


def answer_of(document):
    return document["choices"][0]["message"]["content"]


@pytest.mark.parametrize("by", ["a program", "the disk"])
@pytest.mark.parametrize("while_serving", [False, True])
def test_a_damaged_kept_file_is_computed_again(engine, home, by, while_serving):
    def damage():
        for path in (home / "cache/slots").glob("*.slot"):
            before = path.stat()
            with path.open("r+b") as file:
                file.seek(before.st_size // 2)
                file.write(b"\xff" * 4096)
            os.utime(path, ns=(0, before.st_mtime_ns + (by == "a program")))

    kept, talk = options(engine, "plain", "--keep-cache", slots=1), Talk("a")
    with serving(*kept) as server:
        talk.say(server)
    if not while_serving:
        damage()
    with serving(*kept) as server:
        if while_serving:
            damage()
        assert talk.say(server)["reused_tokens"] == 0
        assert answer_of(talk.answer) == answer_of(talk.ask(server, cache_prompt=False))
        assert list(server.model()["restarts"]) == ([] if by == "a program" else ["damaged-cache"])


def test_a_kept_cache_is_not_used_past_a_longrope_models_original_context(engine, tmp_path):
    setup, talk = (tiny_models.long_rope(tmp_path, original=2048), *options(engine, slots=1)[1:-2]), Talk("a")
    for context, is_reused in ((2048, False), (2048, True), (4096, False)):
        with serving(*setup, "--keep-cache", "-c", context) as server:
            assert (talk.say(server)["reused_tokens"] > 600) == is_reused
            assert answer_of(talk.answer) == answer_of(talk.ask(server, cache_prompt=False))
            talk.ask(server)


@pytest.fixture(params=["engine", "old_engine"])
def with_adapter(request, tmp_path):
    """One slot, and an adapter that is off until a client gives it a scale."""
    scaled = ("--lora-scaled", f"{tiny_models.adapter(tmp_path)}:0")
    return options(request.getfixturevalue(request.param), "plain", "--", *scaled, slots=1)


SCALED = [{"id": 0, "scale": 4}]


@pytest.mark.parametrize("then", ["hangs up", "stays"])
def test_what_a_requests_own_adapter_computed_is_never_reused_without_it(with_adapter, then):
    talk, other = Talk("a"), Talk("b", system="other rules")
    talk.system = "Too short to be computed apart."
    with serving(*with_adapter) as server:
        talk.say(server, 600, lora=SCALED)
        scaled, (path, body) = answer_of(talk.answer), talk.body()
        if then == "hangs up":
            os.kill(pid := server.model()["engine_pid"], signal.SIGSTOP)
            with server.send_raw(body | {"top_logprobs": 3}, path):  # Invalid without `logprobs`.
                until(lambda: server.model()["busy"])
            until(lambda: "abandoned" in server.http.get("/onebit/requests").text)
            os.kill(pid, signal.SIGCONT)
            other.say(server)
        assert answer_of(talk.ask(server)) == answer_of(talk.ask(server, cache_prompt=False)) != scaled


def test_scales_that_were_refused_change_nothing_and_accepted_ones_outlive_the_engine(with_adapter):
    talk, other = Talk("a"), Talk("b", system="other rules")
    with serving(*with_adapter) as server:
        assert server.http.post("/lora-adapters", json={"id": 0}).status_code == 400
        for each in (talk, other):
            each.say(server)
        assert talk.say(server)["cache"] == "brought back from memory"
        assert server.http.post("/lora-adapters", json=SCALED).status_code == 200
        scaled = answer_of(talk.ask(server))
        assert answer_of(talk.answer) != scaled == answer_of(talk.ask(server, cache_prompt=False))
        for action in ("restart", "unload"):
            server.http.post(f"/onebit/{action}", json={})
            assert answer_of(talk.ask(server)) == scaled
