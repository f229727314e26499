"""Concurrent requests must not see each other."""

import random

from onebit.server import markers
from onebit.verify.client import at_once
from onebit.verify.probes.ability import WEAK, Ability
from onebit.verify.results import Check, not_applicable
from onebit.verify.target import Target
from onebit.verify.workloads import PromptWriter

_MOST_STREAMS = 32
_HINT = (
    "Use --parallel 1 or another --device. On hrx, qwen.attention must be in GGML_HRX_DISABLE_DISPATCH; "
    "on hip, pass -- --no-kv-unified."
)


def check_isolation(target: Target, ability: Ability, cached: bool) -> Check:
    if target.slots == 1:
        return not_applicable("There is one slot.")
    client, streams = ability.client, min(target.slots or 4, _MOST_STREAMS)
    every = markers.new_markers(streams * 2)
    # Cached prompts share their start, as a system prompt does, and come back in another order.
    shared = PromptWriter(client).fill(random.Random(), target.room(32, 96)).strip() + "\n" if cached else ""
    first = every[:streams]
    rounds = (first, first[::-1] if cached else every[streams:])
    missed, reused, total = [], 0, 0
    for own in rounds:
        prompts = [markers.recall_prompt(marker, before=shared) for marker in own]
        replies = at_once(lambda prompt: markers.ask_marker(client, prompt, cached), prompts)
        if found := markers.leaks(own, replies, every):
            return Check("fail", f"{len(found)} of {streams} concurrent answers leaked: {found[0]}.", _HINT)
        missed += [
            each for each in zip(own, prompts, replies, strict=True) if not markers.holds(each[2], each[0])
        ]
        reused += sum(bool(reply.cached_tokens) for reply in replies)
        total += streams
    if not ability.able:
        return Check("skip", WEAK)

    garbled = [reply for _, _, reply in missed if markers.run_of(reply.text)]
    if garbled or len(missed) * 4 > total:
        retried = missed[:4]
        alone = sum(
            markers.holds(markers.ask_marker(client, prompt), marker) for marker, prompt, _ in retried
        )
        evidence = markers.quoted((garbled or [missed[0][2]])[0].text)
        if alone == len(retried) and (garbled or len(missed) >= max(3, total / 2)):
            return Check(
                "fail",
                f"{len(missed)} of {total} concurrent answers lost their marker ({evidence}), "
                "and the same prompts get it back when sent alone.",
                _HINT,
            )
        if len(missed) * 2 > total:
            return Check(
                "skip", f"The model repeated only {total - len(missed)} of {total} markers, too few to judge."
            )
    detail = f"Sent {streams} at a time, {total - len(missed)} of {total} answers held their own marker"
    detail += ", and none another's"
    return Check("pass", f"{detail}; {reused} came from the cache." if cached else f"{detail}.")
