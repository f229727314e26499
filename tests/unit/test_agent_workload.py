"""The agents workload: its conversations, and the sums behind "computed over least"."""

import json
import threading
import zlib

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.bench.agents import AgentOptions, AgentRun, AgentWork, choose_shapes, run_agents
from onebit.bench.token_counts import PerfectCache
from onebit.engines.generation import Generation
from onebit.errors import UsageError
from onebit.verify.agent_script import AgentShape
from onebit.verify.client import Client


class WordServer:
    """A token is a word. It remembers its last few prompts, and counts what it could not reuse."""

    def __init__(self, remembers, native=True, says_cached=True):
        self.remembers, self.native, self.says_cached = remembers, native, says_cached
        self.held, self.computed, self.asked, self.own_work = [], 0, [], 0
        self.one_at_a_time = threading.Lock()
        self.client = Client(
            httpx.Client(transport=httpx.MockTransport(self.answer), base_url="http://toy"), native=native
        )

    def render(self, body):
        return "".join(f"<{m['role']}> {m['content']} <end> " for m in body["messages"]) + "<assistant>"

    def answer(self, request):
        path, body = request.url.path, json.loads(request.content or "{}")
        if path == "/v1/chat/completions":
            with self.one_at_a_time:
                return self.chat(body)
        if not self.native:
            return httpx.Response(404)
        if path == "/metrics":
            return httpx.Response(200, text=f'llamacpp:prompt_tokens_total{{model="a"}} {self.computed}\n')
        if path == "/apply-template":
            return httpx.Response(200, json={"prompt": self.render(body)})
        return httpx.Response(200, json={"tokens": [zlib.crc32(w.encode()) for w in body["content"].split()]})

    def chat(self, body):
        prompt, answer = self.render(body).split(), ["so"] * body["max_tokens"]
        cached = max((shared(prompt[:-1], each) for each in self.held[-self.remembers :]), default=0)
        self.held.append(prompt + answer[:-1])
        self.asked.append(body["messages"])
        self.computed += len(prompt) - cached + self.own_work
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(answer)}
        if self.says_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        choice = {"message": {"content": " ".join(answer)}, "finish_reason": "length"}
        whole = json.dumps({"choices": [choice], "usage": usage})
        return httpx.Response(200, text=f"data: {whole}\n\n" if body.get("stream") else whole)


def shared(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@pytest.mark.parametrize("shape", [AgentShape(unit=20), AgentShape(unit=20, turns=3).among_helpers(2)])
def test_a_server_that_forgets_nothing_computes_exactly_the_least(shape):
    run = run_agents(WordServer(remembers=1000).client, shape)
    assert (run.ratio, run.counted_by) == (1, "engine")


def test_a_server_that_keeps_one_prompt_computes_three_times_the_least():
    run = run_agents(WordServer(remembers=1).client, AgentShape(unit=100))
    assert run.least == pytest.approx((12 + 4 * 8) * 100, rel=0.05)
    assert run.ratio == pytest.approx(3, abs=0.1)


def test_what_the_server_computes_on_its_own_counts_too():
    server = WordServer(remembers=1000)
    server.own_work = 7
    run = run_agents(server.client, AgentShape(agents=2, unit=20, order="at-once"))
    assert run.computed - sum(reply.prompt_tokens - reply.cached_tokens for reply in run.replies) == 7 * 10


def test_conversations_go_on_at_another_server_and_their_past_counts_as_known():
    first, second = WordServer(remembers=1000), WordServer(remembers=1000)
    work = AgentWork(first.client, AgentShape(agents=2, unit=50), seed=1)
    before, after = work.run(first.client, turns=4), work.run(second.client)
    assert (len(before.replies), len(after.replies)) == (8, 2)
    assert second.asked[0][:-2] == first.asked[-2]
    assert after.least == pytest.approx(2 * 50, rel=0.1)
    assert after.ratio > 10


def test_helpers_and_titles_come_between_an_agents_turns():
    server = WordServer(remembers=1)
    run_agents(server.client, AgentShape(unit=20, turns=2).among_helpers(2))
    for place, order in ((0, [0, 1, 0, 0, 0, 0, 0]), (1, [0, 1, 2, 2, 3, 3, 0])):
        texts = [messages[place]["content"] for messages in server.asked]
        assert [list(dict.fromkeys(texts)).index(text) for text in texts] == order


def test_a_chat_only_server_is_counted_by_its_answers_and_never_flattered():
    run = run_agents(WordServer(remembers=1000, native=False).client, AgentShape(unit=100))
    assert run.counted_by == "answers"
    assert 1 <= run.ratio < 1.01


def test_a_server_that_tells_nothing_of_its_cache_gets_no_ratio():
    run = run_agents(WordServer(1000, native=False, says_cached=False).client, AgentShape(unit=20))
    assert (run.computed, run.ratio) == (None, None)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=12))
def test_the_least_is_each_distinct_prefix_once(prompts):
    cache, known = PerfectCache(), set()
    for prompt in prompts:
        prefixes = {tuple(prompt[: end + 1]) for end in range(len(prompt))}
        assert cache.cost(prompt, []) == max(len(prefixes - known), 1)
        known |= prefixes


def test_the_waits():
    replies = tuple(Generation(started=5, first_token=5 + wait, ended=99) for wait in range(20, 0, -1))
    run = AgentRun(replies, 100, None, None, None)
    assert (run.wait_median, run.wait_p95) == (10.5, 19)


def test_the_unit_shrinks_to_fit_a_slot_unless_it_was_given():
    assert {shape.unit for shape in choose_shapes(AgentOptions(), 8192)} == {200}
    assert all(1900 < shape.context_needed <= 2048 for shape in choose_shapes(AgentOptions(), 2048))
    with pytest.raises(UsageError, match="does not fit a slot of 2048"):
        choose_shapes(AgentOptions(unit=200), 2048)
