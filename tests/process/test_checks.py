"""Each check catches its fault, and calls nothing else a fault."""

import random
import threading
from dataclasses import replace

import httpx
import pytest

from onebit.server import markers
from onebit.verify import suite, workloads
from onebit.verify.client import Client, ServerError, concurrently, connect
from onebit.verify.probes import conversations, draft, isolation
from onebit.verify.target import discover
from tests.support import faulty

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture(autouse=True)
def _concurrent_requests_overlap(monkeypatch):
    """Some faults show only while two requests are at work. So they are answered in pairs, or all three."""
    sending, answer = threading.Event(), faulty.Toy.answer
    barriers = []

    def announced(work, items):
        barriers[:] = [threading.Barrier(3 if len(items) == 3 else 2, timeout=60) for _ in range(2)]
        sending.set()
        try:
            return concurrently(work, items)
        finally:
            sending.clear()

    def in_pairs(toy, *request):
        if not (sending.is_set() and toy.faults & {"leak", "cached-leak", "crowd-garbage"}):
            return answer(toy, *request)
        both_arrived, both_answered = barriers
        both_arrived.wait()
        text = answer(toy, *request)
        both_answered.wait()
        return text

    monkeypatch.setattr(faulty.Toy, "answer", in_pairs)
    for probe in (isolation, conversations):
        monkeypatch.setattr(probe, "concurrently", announced)


def run(toy, only=None, **known):
    with connect(toy.url) as http:
        target = replace(discover(http), **known)
        return {check.name: check for check in suite.run(suite.probes(target, lambda: None), print, only)}


def test_a_sound_server_passes():
    with faulty.running("draft") as toy:
        found = run(toy, device="cpu")
    assert {name for name, check in found.items() if check.result != "pass"} == {"gpu-offload", "gpu-scaling"}
    assert int(found["recall"].detail.split()[-2]) > 4096


@pytest.mark.parametrize(
    ("fault", "name", "result", "evidence"),
    [
        ("nan", "output", "fail", "NaN"),
        ("one-character", "output", "fail", "GGGGGGGG"),
        ("leak", "isolation", "fail", "is another prompt's"),
        ("cached-leak", "isolation", "pass", "11 of 11"),
        ("gap-leak", "isolation", "fail", "1 of 3 concurrent answers leaked"),
        ("gap-garbage", "isolation", "fail", "when sent alone"),
        ("cached-leak", "isolation-cached", "fail", "is another prompt's"),
        ("crowd-garbage", "isolation", "fail", "when sent alone"),
        ("stale-cache", "cache-answers", "fail", "is another prompt's"),
        ("rotten-cache", "cache-answers", "fail", "lost a marker"),
        ("wrong-restore", "conversations", "fail", "In turn 2, 6 of 6 conversations leaked"),
        ("rotten-restore", "conversations", "fail", "without the cache they do"),
        ("drops-late-system", "instructions", "fail", "never sees a system message after the first turn."),
        ("raises-on-late-system", "instructions", "fail", "answered 500"),
        ("refuses-late-system", "instructions", "pass", "must be at the beginning"),
        ("no-cache", "cache-reuse", "fail", "processed again"),
        ("greedy-cache", "cache-reuse", "fail", "cannot have seen"),
        ("forgetful-cache", "cache-reuse", "warn", "forgotten"),
        ("long-run", "recall", "fail", "////////"),
        ("long-garbage", "recall", "fail", "at the very end"),
        ("ubatch", "recall", "fail", "stops at the micro-batch"),
        ("trim", "recall", "fail", "the server read 2048"),
        ("short-memory", "recall", "skip", "too weak"),
        ("tool-text", "tool-calls", "fail", "came as text"),
        ("tool-json", "tool-calls", "fail", "malformed"),
        ("tool-unforced", "tool-calls", "warn", "only when one is required"),
        ("tool-shy", "tool-calls", "skip", "no tool call"),
        ("draft-deep", "draft-acceptance", "fail", "0.75, 0.75 at about 200 tokens; 0.00, 0.00"),
        ("draft-never", "draft-acceptance", "fail", "never accepted"),
        ("error", "output", "fail", "ErrorDeviceLost"),
    ],
)
def test_a_fault_is_caught(fault, name, result, evidence):
    with faulty.running(fault) as toy:
        check = run(toy, [name])[name]
    assert (check.result, evidence in check.detail) == (result, True), check.detail
    assert check.hint or result != "fail"


@pytest.mark.parametrize("model", ["weak", "random-weights"])
def test_a_model_without_ability_neither_passes_nor_fails_on_its_answers(model):
    with faulty.running(model, "draft-never") as toy:
        found = run(toy, device="cpu")
    assert {name: check.result for name, check in found.items() if check.result != "skip"} == {
        "cache-reuse": "pass",
        "instructions": "pass",
    }


@pytest.mark.parametrize(
    ("faults", "failed"),
    [
        (["draft"], set()),
        (["strict"], set()),
        (["leak", "draft-deep"], {"isolation", "isolation-cached", "conversations", "draft-acceptance"}),
    ],
)
def test_a_server_with_only_the_chat_route(faults, failed):
    with faulty.running(*faults, chat_only=True) as toy:
        found = run(toy)
    assert {name for name, check in found.items() if check.result == "fail"} == failed
    assert (found["recall"].result, found["cache-reuse"].result) == ("pass", "skip")
    assert int(found["recall"].detail.split()[-2]) > 4096


@pytest.mark.parametrize("context", [128, 256, 512, 1024])
def test_every_probe_fits_a_small_slot(context):
    with faulty.running("draft", context=context) as toy:
        found = run(toy, device="vulkan", slots=1)
        sizes = [
            len(toy.tokenize(toy.render(body))) + (body.get("n_predict") or body["max_tokens"])
            for body in toy.requests
        ]
    assert max(sizes) <= context
    assert not [check for check in found.values() if check.result in ("fail", "warn")]
    assert found["recall"].result == ("pass" if context > 512 else "skip")


@pytest.mark.parametrize(("faults", "result"), [([], "pass"), (["mixed-vectors"], "fail"), (["nan"], "fail")])
def test_embeddings(faults, result):
    with faulty.running(*faults) as toy:
        assert run(toy, mode="embedding")["embedding"].result == result


@pytest.mark.parametrize("task", [task for tasks in workloads.TASKS.values() for task in tasks])
@pytest.mark.parametrize("tokens", [128, 1000, 20000])
def test_prompts_have_their_size_and_do_not_loop(task, tokens):
    with faulty.running() as toy, connect(toy.url) as http:
        prompt = workloads.PromptWriter(Client(http)).prompt(task, random.Random(1), tokens)
    assert tokens * 0.95 - 40 <= len(toy.tokenize(prompt.body + prompt.cue)) <= tokens + 8
    assert not workloads.loops(prompt.body[:600])
    assert workloads.loops(prompt.body[:100] * 4)


def test_a_stream_that_breaks_off_is_an_error():
    with (
        faulty.running("cut") as toy,
        connect(toy.url) as http,
        pytest.raises(ServerError, match="before the answer"),
    ):
        Client(http).stream(markers.recall_prompt("ABCD123"), 8)


def client_that_gets(status, body):
    transport = httpx.MockTransport(lambda _: httpx.Response(status, content=body))
    return Client(httpx.Client(transport=transport, base_url="http://toy"))


def test_events_are_read_with_any_line_end_and_without_the_last_empty_line():
    client = client_that_gets(200, b': ping\r\n\r\ndata: {"n": 1}\r\n\r\ndata: [DONE]\n\ndata:{"n": 2}\n')
    assert list(client.events("/completion", {})) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("body", "said"), [(b'{"error": {"message": "No\\nway"}}', "No way"), (b"<" * 500, "<" * 120)]
)
def test_an_error_is_quoted_briefly_and_on_one_line(body, said):
    with pytest.raises(ServerError) as caught:
        client_that_gets(502, body).get("/props")
    assert caught.value.message == f"/props answered 502: {said}"


def test_a_stream_that_trickles_meets_its_deadline():
    with (
        faulty.running(step=0.05) as toy,
        connect(toy.url) as http,
        pytest.raises(ServerError, match=r"in 1 s"),
    ):
        Client(http, timeout=1).stream(workloads.Prompt("a"), 500)


def test_only_the_fields_that_a_server_refuses_are_left_out():
    with faulty.running("strict", chat_only=True) as toy, connect(toy.url) as http:
        discover(http).client.stream(workloads.Prompt("a"), 4, top_k=40, seed=3)
    assert {"seed", "presence_penalty"} <= toy.requests[-1].keys()


@pytest.mark.parametrize(("control", "greedy", "sampled"), [([], "pass", "pass"), (["loop"], "skip", "fail")])
def test_a_draft_is_compared_with_its_control_over_the_chat_route(control, greedy, sampled):
    with faulty.running("draft", chat_only=True) as toy, connect(toy.url) as http:
        evidence = draft.gather(discover(http))
    with faulty.running(*control, chat_only=True) as toy, connect(toy.url) as http:
        plain = discover(http)
        assert draft.check_greedy(evidence, plain).result == greedy
        assert draft.check_distribution(evidence, plain).result == sampled
