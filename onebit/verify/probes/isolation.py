"""Concurrent requests must not see each other."""

import random

from onebit.server import markers
from onebit.verify.client import concurrently
from onebit.verify.probes.ability import WEAK, Ability, Attempt, ask_marker
from onebit.verify.results import Check, not_applicable
from onebit.verify.target import Target
from onebit.verify.workloads import PromptWriter

_MOST_STREAMS = 32
_HINT = (
    "Use --parallel 1 or another --device. On hrx, qwen.attention must be in GGML_HRX_DISABLE_DISPATCH; "
    "on hip, pass -- --no-kv-unified."
)


def check_isolation(target: Target, ability: Ability, *, cached: bool) -> Check:
    if target.slots == 1:
        return not_applicable("There is one slot.")
    client, streams = ability.client, min(target.slots or 4, _MOST_STREAMS)
    every = markers.new_markers(streams * 3)
    # Cached prompts share their start, as a system prompt does, and come back in another order.
    shared = ""
    if cached:
        shared = PromptWriter(client).fill(random.Random(), target.longest_prompt(32, 96)).strip() + "\n"
    first = every[:streams]
    rounds = [first, first[::-1] if cached else every[streams : 2 * streams]]
    slot_of: dict[str, int] = {}
    if target.client.native and streams > 2:  # Last, with idle slots between them that hold other markers.
        slot_of = dict(zip(every[2 * streams :], markers.slots_with_gaps(streams), strict=False))
        rounds.append(list(slot_of))

    def ask(marker: str) -> Attempt:
        slot = {"id_slot": slot_of[marker]} if marker in slot_of else {}
        return ask_marker(client, marker, markers.recall_prompt(marker, before=shared), cached=cached, **slot)

    attempts = []
    for own in rounds:
        batch = concurrently(ask, own)
        attempts += batch
        if found := markers.leaks(own, [attempt.reply for attempt in batch], every):
            return Check("fail", f"{len(found)} of {len(own)} concurrent answers leaked: {found[0]}.", _HINT)
    if not ability.able:
        return Check("skip", WEAK)

    total, missed = len(attempts), [attempt for attempt in attempts if not attempt.recalled]
    garbled = [attempt for attempt in missed if attempt.garbled]
    only_with_gaps = len(missed) >= max(2, len(slot_of) / 2) and all(
        each.marker in slot_of for each in missed
    )
    if garbled or only_with_gaps or len(missed) * 4 > total:
        alone = [ask_marker(client, attempt.marker, attempt.prompt).recalled for attempt in missed[:4]]
        if all(alone) and (garbled or only_with_gaps or len(missed) >= max(3, total / 2)):
            return Check(
                "fail",
                f"{len(missed)} of {total} concurrent answers lost their marker ({(garbled or missed)[0].quoted}), "
                "and the same prompts get it back when sent alone.",
                _HINT,
            )
        if len(missed) * 2 > total:
            return Check(
                "skip", f"The model repeated only {total - len(missed)} of {total} markers, too few to judge."
            )
    gaps = f", and then in slots {', '.join(map(str, slot_of.values()))}" if slot_of else ""
    detail = f"Sent {streams} at a time{gaps}, {total - len(missed)} of {total} answers held their own marker"
    detail += ", and none another's"
    reused = sum(1 for attempt in attempts if attempt.reply.cached_tokens)
    return Check("pass", f"{detail}; {reused} came from the cache." if cached else f"{detail}.")
