"""Speculation must be accepted at any depth, and must change nothing but the speed.

It cannot be switched per request, and two copies of a model may not fit. So `gather` collects what the
setup writes with its draft, and the comparisons run later, against a server without one.
"""

import hashlib
import math
import random
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from statistics import fmean, pstdev

from onebit.engines.generation import Generation, Prompt, common_prefix_length
from onebit.verify.client import Client, ServerError, concurrently
from onebit.verify.probes.ability import Ability
from onebit.verify.probes.recall import DEEP
from onebit.verify.results import Check, not_applicable
from onebit.verify.target import Target
from onebit.verify.workloads import PromptWriter

NO_DRAFT = "There is no draft."
_NEAR_TIE = 0.5
"""The gap in log probability within which other batch sizes may pick another token."""
SAMPLES = 64
_SAMPLED_TOKENS = 10
_GREEDY_TOKENS = 48
_SHALLOW = 200
_SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 1.0}
ALPHA = 0.001
_SHUFFLES = 3999
_ENOUGH_EXCEEDING = 40
_COMMONEST = 8
_CHANGES_OUTPUT = "Speculation changes what the model says. Use --spec none, or another engine."
_Tokens = Sequence[Hashable]


@dataclass(frozen=True)
class Evidence:
    greedy: tuple[tuple[Prompt, Generation], ...]
    sampling_prompt: Prompt
    sampled: tuple[Generation, ...]


def _acceptance_rates(replies: list[Generation]) -> list[float]:
    return [reply.acceptance for reply in replies if reply.acceptance is not None]


def _spare_tokens(client: Client) -> int:
    """What a prompt must leave free in its slot: the answer, and on the chat route the template."""
    return _GREEDY_TOKENS + (16 if client.native else 80)


def _edit_twice(client: Client, tokens: int) -> list[Generation]:
    """Copying code is easy for every kind of draft. The two requests share all but their last part."""
    writer, rng = PromptWriter(client), random.Random()
    start = writer.fill(rng, tokens - _SHALLOW)
    tasks = [writer.prompt("change-constant", rng, min(tokens, _SHALLOW)) for _ in range(2)]
    return [
        client.ask(
            Prompt(f"{start}\n{task.body}", task.cue, task.question), _GREEDY_TOKENS, cache_prompt=True
        )
        for task in tasks
    ]


def check_acceptance(target: Target, ability: Ability) -> Check:
    if target.speculation == "none":
        return not_applicable(NO_DRAFT)
    spare = _spare_tokens(ability.client)
    near, far = (
        target.longest_prompt(size, spare, ability.client) for size in (_SHALLOW, int(DEEP * 1.03) + 32)
    )
    replies = _edit_twice(ability.client, near)
    shallow = _acceptance_rates(replies)
    if not shallow:
        why = "Nothing was drafted." if target.speculation else "The server reports no speculation."
        return Check("skip", why, applies=bool(target.speculation))
    try:
        deep = _acceptance_rates(_edit_twice(ability.client, far)) if far >= 2 * near else None
    except ServerError as error:
        if not error.refused or target.ctx_per_slot:
            raise
        deep = None
    shown = "Accepted per request: " + "; ".join(
        f"{', '.join(f'{rate:.2f}' for rate in rates) or 'nothing drafted'} at about {size} tokens"
        for rates, size in ((shallow, near), (deep, far))
        if rates is not None
    )
    collapsed = deep is not None and fmean(shallow) >= 0.2 and max(deep, default=0) < 0.1 * fmean(shallow)
    never = max(shallow + (deep or [])) < 0.02
    if (collapsed or never) and not ability.able:
        return Check("skip", f"{shown}. The model is too weak for that to mean anything.")
    if collapsed or never:
        # An n-gram draft depends on the model copying its prompt, which it need not do.
        only_ngrams = all(each.startswith("ngram") for each in (target.speculation or "").split(","))
        certain = not only_ngrams and (never or bool(deep))
        return Check(
            "fail" if certain else "warn",
            f"{shown}. The draft {'is never accepted' if never else 'stops being accepted at depth'}.",
            "It only costs time there. Use --spec none, a lower --draft-max, a newer engine, "
            "or a draft that was made for this model.",
        )
    limit = "" if deep is not None and far > DEEP else " The context allows no prompt longer than 4k."
    return Check("pass", f"{shown}.{limit}")


def _tosses(rng: random.Random) -> Prompt:
    """A fixed phrase for an n-gram draft to latch on to, then free choices that any draft often misses."""
    phrase = "When the coins were thrown up in the air once again, they came down showing"
    lines = [f"{phrase}: {' '.join(rng.choices('HT', k=10))}\n" for _ in range(5)]
    return Prompt("".join(lines), phrase, "Invent ten more throws. Answer with H and T alone.")


def _sample(target: Target, prompt: Prompt) -> tuple[Generation, ...]:
    """Every request has a seed of its own, so the samples are independent."""
    seeds = random.Random().sample(range(2**31), SAMPLES)
    streams = min(target.slots or 1, 8)

    def draw(share: list[int]) -> list[Generation]:
        options = {**_SAMPLING, "cache_prompt": True}
        if target.client.native:
            options |= {"min_p": 0.0, "return_tokens": True}
        return [target.client.ask(prompt, _SAMPLED_TOKENS, seed=seed, **options) for seed in share]

    return tuple(
        reply for part in concurrently(draw, [seeds[at::streams] for at in range(streams)]) for reply in part
    )


def gather(target: Target) -> Evidence:
    client, rng = target.client, random.Random()
    size = target.longest_prompt(_SHALLOW, _spare_tokens(client))
    prompts = [
        PromptWriter(client).prompt(kind, rng, tokens)
        for kind, tokens in (("essay", 48), ("change-constant", size))
    ]
    options = {"return_tokens": True} if client.native else {}
    greedy = tuple((prompt, client.ask(prompt, _GREEDY_TOKENS, **options)) for prompt in prompts)
    tosses = _tosses(rng)
    return Evidence(greedy, tosses, _sample(target, tosses))


def _digest(answers: Sequence[object]) -> str:
    return hashlib.sha256(repr(answers).encode()).hexdigest()[:12]


def _gap(client: Client, context: tuple[int, ...], token: int) -> float | None:
    """Gives a lower bound on how far a token is below the model's best, in log probability."""
    top = client.ask(context, 1, n_probs=20, cache_prompt=True).top_logprobs
    known = {each: logprob for each, logprob in top if logprob is not None}
    return max(known.values()) - known.get(token, min(known.values())) if known else None


def _compare_texts(evidence: Evidence, control: Client) -> Check:
    """The chat route gives no probabilities, so equal texts pass and different ones prove nothing."""
    if not any(reply.acceptance for _, reply in evidence.greedy):
        return Check("skip", "The server reports no accepted draft for the greedy prompts.")
    drafted = [reply.text for _, reply in evidence.greedy]
    plain = [control.ask(prompt, _GREEDY_TOKENS).text for prompt, _ in evidence.greedy]
    if drafted == plain:
        return Check("pass", f"Greedy output has the hash {_digest(drafted)} with and without the draft.")
    return Check(
        "skip",
        f"Greedy output has the hash {_digest(drafted)} with the draft and {_digest(plain)} without. "
        "This engine gives no probabilities, so a near-tie cannot be told from a fault.",
    )


def check_greedy(evidence: Evidence, control: Target) -> Check:
    if not control.repeatable:
        return Check("skip", "On this engine identical requests may differ, so hashes prove nothing.")
    if not control.client.native:
        return _compare_texts(evidence, control.client)
    if not any(reply.drafted and reply.tokens for _, reply in evidence.greedy):
        return Check("skip", "Nothing was drafted for the greedy prompts.")
    client, plain, ties = control.client, [], 0
    for task, reply in evidence.greedy:
        prompt, done = tuple(client.tokenize(task.body + task.cue)), 0
        # After a near-tie the control goes on from the draft's choice, so every token is compared.
        while done < len(reply.tokens):
            rest = reply.tokens[done:]
            own = client.ask(
                prompt + reply.tokens[:done], len(rest), return_tokens=True, cache_prompt=done > 0
            ).tokens
            if not done:
                plain.append(own)
            if own == rest:
                break
            done += common_prefix_length(own, rest)
            gap = _gap(client, prompt + reply.tokens[:done], reply.tokens[done]) if own else None
            if gap is None:
                return Check(
                    "skip", f"The outputs part at token {done + 1}, where the engine gives no probabilities."
                )
            if gap > _NEAR_TIE:
                return Check(
                    "fail",
                    f"With the draft, token {done + 1} of a greedy answer is one that the model alone ranks "
                    f"{gap:.1f} or more below its best in log probability. That is no near-tie.",
                    _CHANGES_OUTPUT,
                )
            ties, done = ties + 1, done + 1
    drafted = _digest([reply.tokens for _, reply in evidence.greedy if reply.tokens])
    if not ties:
        return Check("pass", f"Greedy output has the hash {drafted} with and without the draft.")
    return Check(
        "pass",
        f"Hashes {drafted} with the draft and {_digest(plain)} without differ only by {ties} near-tie(s).",
    )


def _features(pooled: Sequence[_Tokens]) -> list[list[float]]:
    """Standardised columns. Each is computed blind to which side a sequence is from."""
    pairs = [list(pairwise(sample)) for sample in pooled]
    # The first token comes from the prompt's batch and is never drafted.
    singles = [list(sample[1:]) for sample in pooled]
    placed = [list(enumerate(sample))[1:] for sample in pooled]
    columns: list[list[float]] = []
    kinds: tuple[Sequence[Sequence[object]], ...] = (singles, pairs, placed)
    for rows in kinds:
        counts = Counter(item for row in rows for item in row)
        columns += [[float(row.count(item)) for row in rows] for item, _ in counts.most_common(_COMMONEST)]
        # Accepting too much of a draft makes text more typical, or less, in every place at once.
        columns.append([sum(math.log(counts[item]) for item in row) for row in rows])
    scales = [(column, fmean(column), pstdev(column)) for column in columns]
    return [[(value - mean) / spread for value in column] for column, mean, spread in scales if spread > 1e-9]


def p_value(first: Sequence[_Tokens], second: Sequence[_Tokens], rng: random.Random) -> float | None:
    """A permutation test of whether two sets of sequences come from one distribution. None if all are alike.

    Whole sequences change sides, so tokens within one may depend on each other in any way. When both sets
    are drawn from the same distribution, the p-value is at most ALPHA in at most that share of runs.
    """
    columns = _features([*first, *second])
    if not columns:
        return None
    everyone = range(len(first) + len(second))

    def distance(side: Sequence[int]) -> float:
        pick = itemgetter(*side)
        return max(abs(math.fsum(pick(column))) for column in columns)

    seen = distance(range(len(first))) - 1e-9
    exceeding = 0
    for done in range(1, _SHUFFLES + 1):
        exceeding += distance(rng.sample(everyone, len(first))) >= seen
        if exceeding == _ENOUGH_EXCEEDING:
            return exceeding / done
    return (exceeding + 1) / (_SHUFFLES + 1)


def _pieces(answer: Generation) -> _Tokens:
    """Gives an answer's tokens, or its words where the server gives no tokens."""
    return answer.tokens or answer.text.split()


def _rejections(answers: Sequence[Generation]) -> tuple[int, str] | None:
    """Counts the rejections, and says so in words. None if nothing was drafted."""
    if drafted := sum(answer.drafted or 0 for answer in answers):
        rejected = drafted - sum(answer.accepted or 0 for answer in answers)
        return rejected, f"{rejected} of {drafted} drafted tokens rejected"
    if rates := [answer.acceptance for answer in answers if answer.acceptance]:
        rejected = sum(rate < 1 for rate in rates)
        return rejected, f"a rejection in {rejected} of them"
    return None


def check_distribution(evidence: Evidence, control: Target) -> Check:
    if (rejections := _rejections(evidence.sampled)) is None:
        return Check("skip", "Nothing was drafted for the sampled prompts.")
    rejected, in_words = rejections
    sides = [
        list(filter(None, map(_pieces, side)))
        for side in (evidence.sampled, _sample(control, evidence.sampling_prompt))
    ]
    enough = min(map(len, sides)) >= SAMPLES // 2
    p = p_value(sides[0], sides[1], random.Random()) if enough else None
    if p is None:
        return Check(
            "skip", "The model's samples are all alike, or unreadable, so there is nothing to compare."
        )
    figures = (
        f"p = {p:.4f} over {len(sides[0])} + {len(sides[1])} samples, with {in_words}; "
        f"false-alarm rate {ALPHA:.1%}"
    )
    if p <= ALPHA:
        return Check("fail", f"Sampled output differs with the draft: {figures}.", _CHANGES_OUTPUT)
    if rejected < SAMPLES // 8:
        return Check("skip", f"Too few tokens were rejected to test what follows a rejection: {figures}.")
    return Check("pass", f"No difference found: {figures}.")
