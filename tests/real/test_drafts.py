"""Every kind of draft that the pinned engine knows, through `onebit serve`, on tiny models with random weights."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import given_costs, tiny_drafts
from tests.support.cli import onebit_json
from tests.support.serving import serving

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "frequency_penalty": 0.4, "presence_penalty": 0.2}
LANES = [("Name a colour.", GREEDY), ("Tell me about ships.", SAMPLED), ("Count to ten, slowly.", GREEDY)]
TOKENS = 96
# With an f16 cache, the size of a batch moves the logits enough to break a near tie now and then.
EXACT = ("--cache-type", "f32", "--flash-attn", "off", "--threads", 1, "--device", "cpu", "--no-self-check")
THREE_SLOTS = ("--parallel", 3, "--ctx-per-slot", 1024)


def run_lanes(server):
    def lane(text, sampling):
        response = server.chat(text, max_tokens=TOKENS, seed=1, **sampling)
        assert response.status_code == 200, response.text
        return response.json()

    with ThreadPoolExecutor(len(LANES)) as pool:
        return list(pool.map(lambda each: lane(*each), LANES))


def greedy_texts(answers):
    return [each["choices"][0]["message"]["content"] for each in answers[::2]]


def drafted(answers, key="draft_n"):
    return [each["timings"].get(key, 0) for each in answers]


@pytest.fixture(scope="module")
def _undrafted():
    return {}


@pytest.fixture
def speculate(engine, _undrafted):
    """Runs the lanes, twice if asked, and demands the greedy output that the target gives with no draft."""

    def speculate(shape, *options, rounds=1, rests=False):
        target = (tiny_drafts.target(shape), "--llama-server", engine, *EXACT)
        if shape not in _undrafted:
            with serving(*target, *THREE_SLOTS, "--spec", "none") as server:
                _undrafted[shape] = run_lanes(server)
            assert not any(drafted(_undrafted[shape]))
            assert len(set(greedy_texts(_undrafted[shape]))) == 2
        with serving(*target, *options, *(() if rests else ("--", "--no-spec-adaptive"))) as server:
            answers = [run_lanes(server) for _ in range(rounds)]
        for each in answers:
            assert greedy_texts(each) == greedy_texts(_undrafted[shape])
            assert [answer["usage"]["completion_tokens"] for answer in each] == [TOKENS] * 3
        return answers

    return speculate


PAIRS = [
    ("plain", "draft"),
    ("hybrid", "mtp"),
    ("gemma4", "gemma4-assistant"),
    ("plain", "eagle"),
    ("plain", "dflash"),
    ("hybrid", "dspark"),
    ("hybrid", "lilicorr"),
]


@pytest.mark.parametrize(
    ("shape", "kind", "more"),
    [
        *((*pair, ()) for pair in (*PAIRS, ("hybrid", "eagle"), ("hybrid", "dflash2"))),
        ("plain", "eagle", ("--cache-ram", "1G", "--park-ram", 0)),
    ],
)
def test_conversations_that_take_turns_on_a_slot_go_on_from_their_real_answers(engine, shape, kind, more):
    """Tokens are sent back, and not text, so that each prompt goes on from the very end of what was parked."""
    setup = (tiny_drafts.target(shape), "--draft", tiny_drafts.draft(kind), "--llama-server", engine, *EXACT)
    prompts = [random.Random(seed).choices(range(300, 3000), k=900) for seed in (1, 2)]
    with serving(*setup, "--parallel", 1, "-c", 2048, *more, command=given_costs.COMMAND) as server:
        for turn in range(3):
            for prompt in prompts:
                body = {"prompt": prompt, "n_predict": 1 + turn * 7, "return_tokens": True, "temperature": 0}
                answer = server.http.post("/completion", json=body)
                assert answer.status_code == 200, answer.text
                assert (answer.json()["timings"]["cache_n"] > 800) == bool(turn and not more)
                prompt += [*answer.json()["tokens"], *range(300, 340)]
        assert not server.model()["restarts"]


@pytest.mark.parametrize(("shape", "kind"), PAIRS)
def test_a_draft_drafts_in_three_lanes_and_leaves_greedy_output_unchanged(speculate, shape, kind):
    (answers,) = speculate(shape, *THREE_SLOTS, "--draft", tiny_drafts.draft(kind))
    assert all(drafted(answers))


@pytest.mark.parametrize(("shape", "kind"), PAIRS)
def test_a_draft_that_has_rested_drafts_again_and_leaves_greedy_output_unchanged(speculate, shape, kind):
    first, *later = speculate(shape, *THREE_SLOTS, "--draft", tiny_drafts.draft(kind), rounds=3, rests=True)
    assert any(drafted(first)) and any(any(drafted(answers)) for answers in later)


def test_the_shipped_dflash2_profile_drafts_in_three_lanes_of_a_hybrid(speculate):
    (answers,) = speculate(
        "hybrid", "--profile", "dflash2-concurrent", "--draft", tiny_drafts.draft("dflash2")
    )
    assert all(drafted(answers))


def test_ngram_mod_alone_recalls_an_earlier_answer(speculate):
    _, again = speculate("hybrid", *THREE_SLOTS, "--spec", "ngram-mod", "--draft-max", 8, rounds=2)
    assert all(drafted(again, "draft_n_accepted")[::2])


@pytest.mark.parametrize("own_head", [False, True])
def test_ngram_mod_runs_beside_a_draft(speculate, own_head):
    """The first time only the draft can guess, and badly. The second time the n-grams know the answer."""
    if own_head:
        first, again = speculate("hybrid-mtp", *THREE_SLOTS, "--spec", "mtp,ngram-mod", rounds=2)
    else:
        beside = ("--spec", "ngram-mod", "--draft", tiny_drafts.draft("dflash"))
        first, again = speculate("hybrid", *THREE_SLOTS, *beside, rounds=2)
    assert all(drafted(first))
    assert max(drafted(first, "draft_n_accepted")) < 24 < min(drafted(again, "draft_n_accepted")[::2])


def test_bench_runs_the_dflash2_profile_against_the_same_engine_without_its_draft(engine):
    pair = (tiny_drafts.target("hybrid"), "--draft", tiny_drafts.draft("dflash2"))
    rows = ("--concurrency", 3, "--lanes", "mixed", "--prompts", "cold", "--depth", 128, "--repeats", 1)
    given = (*pair, "--profile", "dflash2-concurrent", "--llama-server", engine, *EXACT, *rows)
    (lane,) = onebit_json("bench", *given, "--tokens", 32)["lanes"]
    with_draft, control = (each["samples"][0]["requests"] for each in (lane, lane["control"]))
    assert [each["completion_tokens"] for each in with_draft + control] == [32] * 6
    assert lane["acceptance"] is not None and lane["control"]["acceptance"] is None
