"""The prompt cache: A B C C B A, then A with another ending, then A again."""

import random

from onebit.engines.generation import common_prefix_length
from onebit.server import markers
from onebit.verify.probes.ability import WEAK, Ability, Attempt, ask_marker
from onebit.verify.results import Check
from onebit.verify.target import Target
from onebit.verify.workloads import PromptWriter

_ORDER = ("A", "B", "C", "C", "B", "A", "A'", "A")
_SHARED_TOKENS = 96
_HINT = "Cached state is wrong. Try --cache-ram 0, -- --no-cache-prompt or another engine."


def run_cycle(target: Target, ability: Ability) -> list[Attempt]:
    """Gives one attempt for each label of the order."""
    client, rng = ability.client, random.Random()
    size = target.longest_prompt(_SHARED_TOKENS, 64 if client.native else 144, client)
    starts = {
        label: f"{number}.{PromptWriter(client).fill(rng, size)}\n"
        for label, number in zip("ABC", rng.sample(range(10**5, 10**6), 3), strict=True)
    }
    own = dict(zip(("A", "B", "C", "A'"), markers.new_markers(4), strict=True))
    prompts = {label: markers.recall_prompt(marker, before=starts[label[0]]) for label, marker in own.items()}
    return [ask_marker(client, own[label], prompts[label], cached=True) for label in _ORDER]


def check_answers(steps: list[Attempt], ability: Ability) -> Check:
    own = [step.marker for step in steps]
    if found := markers.leaks(own, [step.reply for step in steps], own):
        return Check("fail", f"In the order {' '.join(_ORDER)}, {found[0]}.", _HINT)
    if not ability.able:
        return Check("skip", WEAK)
    missed = [step for step in steps if not step.recalled]
    recalled = {step.marker for step in steps if step.recalled}
    # Only a prompt that the model gets right without the cache says anything about the cache.
    lost = [
        step
        for step in missed
        if step in steps[3:]
        and (step.marker in recalled or ask_marker(ability.client, step.marker, step.prompt).recalled)
    ]
    if lost:
        evidence = f"{_ORDER[steps.index(lost[0])]} got {lost[0].quoted} for {lost[0].marker}"
        # Other batch sizes can flip one near-tie, but not for two prompts, and not into garbage.
        certain = len({step.marker for step in lost}) > 1 or any(step.garbled for step in lost)
        return Check(
            "fail" if certain else "warn",
            f"{len(lost)} of 5 answers from the cache lost a marker that they hold without it: {evidence}.",
            _HINT,
        )
    if len(missed) * 2 >= len(steps):
        return Check(
            "skip", f"The model missed {len(missed)} of {len(steps)} markers, with or without the cache."
        )
    return Check(
        "pass",
        f"{len(steps) - len(missed)} of {len(steps)} answers held their own marker, and none another's.",
    )


def check_reuse(steps: list[Attempt], ability: Ability) -> Check:
    if any(step.reply.cached_tokens is None or not step.reply.prompt_tokens for step in steps):
        return Check("skip", "The server does not say how many tokens came from its cache.")
    cached = [step.reply.cached_tokens or 0 for step in steps]
    sizes = [step.reply.prompt_tokens or 0 for step in steps]
    shown = "cache_n was " + ", ".join(
        f"{label} {count}/{size}" for label, count, size in zip(_ORDER, cached, sizes, strict=True)
    )
    # The most that each step has in common with those before it. A chat template adds a shared start.
    new = [max(size - _SHARED_TOKENS // 2, 16) for size in sizes[:3]]
    fork = sizes[6] - 8
    if ability.client.native:
        fork = common_prefix_length(*(ability.client.tokenize(step.prompt.body) for step in steps[5:7]))
    if any(count > most for count, most in zip(cached, [*new, *sizes[3:6], fork, sizes[7]], strict=True)):
        return Check("fail", f"The server reused tokens that it cannot have seen: {shown}.", _HINT)
    if cached[3] * 2 < sizes[3]:
        return Check(
            "fail" if ability.client.native and not any(cached[3:]) else "warn",
            f"A prompt that was repeated at once was processed again: {shown}.",
            "Every turn of a conversation will pay for all of it. Check that the prompt cache is on, "
            "and that a recurrent model has context checkpoints.",
        )
    if any(cached[at] * 2 < sizes[at] for at in (4, 5)):
        return Check(
            "warn",
            f"Earlier prompts were forgotten: {shown}.",
            "Switching between conversations will be slow. Raise --cache-ram or --parallel.",
        )
    return Check("pass", f"{shown}.")
