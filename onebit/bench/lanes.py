"""Which lanes a benchmark runs, and what is said of their results. A lane is a batch of streams of one kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from onebit.errors import UsageError
from onebit.verify.target import Target
from onebit.verify.timing import CACHE_STATES, SAMPLINGS, Lane, LaneResult

LEAST_DEPTH = 32
SPARE_TOKENS = 16
_DEPTHS = (256, 1024)
_CHAT_TEMPLATE_TOKENS = 64


@dataclass(frozen=True)
class LaneOptions:
    """An empty list leaves the choice to onebit."""

    concurrency: tuple[int, ...] = ()
    depths: tuple[int, ...] = ()
    tokens: int = 128
    repeats: int = 3
    samplings: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()
    workload: str = "prose"


def check_fit(depth: int, tokens: int, ctx_per_slot: int | None, spare: int = SPARE_TOKENS) -> None:
    if ctx_per_slot is not None and depth + tokens + spare > ctx_per_slot:
        raise UsageError(
            f"A prompt of {depth} tokens and an answer of {tokens} do not fit a slot of {ctx_per_slot}.",
            f"Lower --depth or --tokens, or give a slot {depth + tokens + spare} tokens with --ctx-per-slot.",
        )


def choose_lanes(
    options: LaneOptions, slots: int | None, ctx_per_slot: int | None, spare: int = SPARE_TOKENS
) -> list[Lane]:
    room = max(ctx_per_slot - options.tokens - spare, LEAST_DEPTH) if ctx_per_slot else _DEPTHS[-1]
    depths = options.depths or tuple(dict.fromkeys(min(depth, room) for depth in _DEPTHS))
    check_fit(max(depths), options.tokens, ctx_per_slot, spare)
    streams = options.concurrency or tuple(dict.fromkeys((1, slots or 1)))
    caches = options.caches or CACHE_STATES
    lanes = []
    for count, depth, sampling, cache in product(streams, depths, options.samplings or SAMPLINGS, caches):
        # Unless it was asked for, what is not greedy runs only once at each concurrency.
        wanted = options.samplings or sampling == "greedy" or (depth, cache) == (depths[0], caches[0])
        if wanted and (count > 1 or sampling != "mixed"):
            lanes.append(Lane(count, depth, options.tokens, sampling, cache, options.workload))
    if not lanes:
        raise UsageError("A mixed lane needs at least two streams.", "Add --concurrency 3.")
    return lanes


def spare_tokens(target: Target) -> int:
    """The part of a slot that a prompt and its answer must leave free."""
    return SPARE_TOKENS + (0 if target.client.native else _CHAT_TEMPLATE_TOKENS)


def notes_on(target: Target, results: Sequence[LaneResult], control: Sequence[LaneResult]) -> list[str]:
    """Says what a reader must know before trusting the figures."""
    batches = [batch for result in results for batch in result.batches]
    from_cache = [reply for batch in batches if batch.cached for reply in batch.replies]
    idle_lanes = [result.lane.label for result in results if result.drafted is False]
    notes = []
    if not all(result.exact for result in results):
        notes.append("Some answers did not have the length asked for, so lanes are not strictly comparable.")
    if any(r.cached_tokens is not None and r.cached_tokens * 2 < (r.prompt_tokens or 0) for r in from_cache):
        notes.append("Some cached lanes got less than half of a prompt from the cache.")
    if any(result.acceptance and batch.looping for result in results for batch in result.batches):
        notes.append("Some answers repeat themselves, which flatters a draft.")
    if target.slots and any(result.lane.concurrency > target.slots for result in results):
        notes.append("There are more streams than slots, so some wait in a queue.")
    if target.has_draft and idle_lanes:
        where = "any lane" if len(idle_lanes) == len(results) else "; ".join(idle_lanes)
        notes.append(f"Nothing was drafted in {where}.")
    if target.has_draft and not control:
        notes.append("No speed-up is given: the same setup could not be run without its draft.")
    return notes


def compared(result: LaneResult, control: LaneResult | None) -> dict[str, Any]:
    """Where nothing was drafted there is no speed-up, since any difference from the control is noise."""
    lane, plain = result.to_json(), control.to_json() if control else None
    speedup = None
    if plain and result.drafted is not False:
        speedup = lane["aggregate"]["median"] / plain["aggregate"]["median"]
    return lane | {"control": plain, "speedup": speedup}
