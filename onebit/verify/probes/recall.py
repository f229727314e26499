"""A prompt that takes several micro-batches must arrive whole."""

import random

from onebit.server import markers
from onebit.verify.client import ServerError
from onebit.verify.probes.ability import WEAK, Ability, Attempt, ask_marker
from onebit.verify.results import Check
from onebit.verify.target import Target
from onebit.verify.workloads import PromptWriter

DEEP = 4096
_USUAL_UBATCH = 512
_FRAME_TOKENS = 32
_HINT = (
    "Long prompts are corrupted. Try --flash-attn off, --cache-type f16, another --ubatch-size or "
    "another --device; on hip, pass -- --no-kv-unified."
)


def _attempt(writer: PromptWriter, tokens: int, *, at_end: bool = False) -> Attempt:
    """The marker comes first, or at the end, where any model can see it."""
    (marker,) = markers.new_markers(1)
    filler = writer.fill(random.Random(), tokens - _FRAME_TOKENS).strip()
    before, after = (f"{filler}\n", "") if at_end else ("", f"\n{filler}")
    return ask_marker(writer.client, marker, markers.recall_prompt(marker, before=before, after=after))


def check_recall(target: Target, ability: Ability) -> Check:
    if not ability.able:
        return Check("skip", WEAK)
    ubatch = target.ubatch_size or _USUAL_UBATCH
    spare = 32 if ability.client.native else 128
    size = target.longest_prompt(int(max(ubatch, DEEP) * 1.03) + 32, spare, ability.client)
    if size < min(ubatch, DEEP) + 32:
        return Check(
            "skip", f"A slot's {target.ctx_per_slot} tokens allow no prompt over the micro-batch ({ubatch})."
        )
    writer = PromptWriter(ability.client)
    try:
        first = _attempt(writer, size)
    except ServerError as error:
        if error.refused and target.ctx_per_slot is None:
            return Check(
                "skip",
                f"The server takes no prompt of {size} tokens: {error.message}",
                "Give its context with --ctx-per-slot.",
            )
        raise
    length = first.reply.prompt_tokens or size
    if first.recalled:
        limits = [name for name, least in (("4k", DEEP), ("the micro-batch", ubatch)) if length <= least]
        short = f" The context allows no prompt longer than {' or '.join(limits)}." if limits else ""
        return Check("pass", f"The marker came back from the start of {length} tokens.{short}")
    if length < size * 0.6:
        return Check(
            "fail",
            f"About {size} tokens were sent, the server read {length}, and the marker was lost.",
            "The server trims long prompts without saying so. Raise its context.",
        )
    return _explain_miss(writer, first, length, ubatch)


def _explain_miss(writer: PromptWriter, first: Attempt, length: int, ubatch: int) -> Check:
    """A weak model forgets by degrees, and never what it has just read. A fault does."""
    got = f"A prompt of {length} tokens got {first.quoted}"
    if first.garbled:
        return Check("fail", f"{got}, while short prompts get sound answers.", _HINT)
    if _attempt(writer, length).recalled:
        return Check("pass", f"The marker came back from the start of {length} tokens, at the second try.")
    if not any(_attempt(writer, length, at_end=True).recalled for _ in range(2)):
        return Check("fail", f"{got}, and the marker is lost even when it stands at the very end.", _HINT)
    if ubatch >= 128 and length > ubatch + 64:
        below, above = int(ubatch * 0.85), min(int(ubatch * 1.05) + 48, length)
        if not any(_attempt(writer, above).recalled for _ in range(4)) and all(
            _attempt(writer, below).recalled for _ in range(4)
        ):
            return Check(
                "fail",
                f"{got}. Recall stops at the micro-batch ({ubatch}): "
                f"4 of 4 at {below} tokens, 0 of 4 at {above}.",
                _HINT,
            )
    return Check(
        "skip",
        f"{got}, but a marker near its end comes back. The model may be too weak for this distance.",
        "If this model should manage it, compare with --device cpu.",
    )
