"""Timing batches of streams on one setup, and with a draft on its control."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from typing import Any

from onebit.bench.record import new_record, watch_for
from onebit.config.layers import Stack
from onebit.engines.registry import make_plan
from onebit.errors import OnebitError, UsageError
from onebit.verify.contention import LoadWatch
from onebit.verify.private_server import need_chat, started, without_draft
from onebit.verify.suite import Progress
from onebit.verify.target import Target
from onebit.verify.timing import CACHE_STATES, SAMPLINGS, Lane, LaneResult, Meter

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
    samplings = options.samplings or SAMPLINGS
    lanes = [
        Lane(count, depth, options.tokens, sampling, cache, options.workload)
        for count, depth, sampling, cache in product(
            streams, depths, samplings, options.caches or CACHE_STATES
        )
        # One stream cannot be mixed. Unless asked for, what is not greedy runs once at each concurrency.
        if (count > 1 or sampling != "mixed")
        and (
            options.samplings
            or sampling == "greedy"
            or (depth, cache) == (depths[0], (options.caches or CACHE_STATES)[0])
        )
    ]
    if not lanes:
        raise UsageError("A mixed lane needs at least two streams.", "Add --concurrency 3.")
    return lanes


def spare_tokens(target: Target) -> int:
    """The part of a slot that a prompt and its answer must leave free."""
    return SPARE_TOKENS + (0 if target.client.native else _CHAT_TEMPLATE_TOKENS)


def _measure(
    target: Target, lanes: Sequence[Lane], repeats: int, seed: int, watch: LoadWatch, progress: Progress
) -> list[LaneResult]:
    meter = Meter(target.client, seed)
    progress("Warming up")
    meter.warm_up(lanes)
    results = []
    for number, lane in enumerate(lanes, 1):
        progress(f"Lane {number} of {len(lanes)}: {lane.label}")
        with watch.over(gpu=target.device != "cpu"):
            batches = tuple(meter.batch(lane, repeat) for repeat in range(repeats))
        results.append(meter.result(lane, batches, has_draft=target.has_draft))
    return results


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


def bench_running(target: Target, options: LaneOptions, progress: Progress) -> dict[str, Any]:
    need_chat(target.mode, "bench")
    lanes = choose_lanes(options, target.slots, target.ctx_per_slot, spare_tokens(target))
    seed, watch = random.randrange(2**31), watch_for(target)
    results = _measure(target, lanes, options.repeats, seed, watch, progress)
    notes = notes_on(target, results, [])
    record = new_record(target, watch, seed=seed, repeats=options.repeats, notes=notes, ours=False)
    return record | {"lanes": [compared(result, None) for result in results]}


def bench_setup(stack: Stack, options: LaneOptions, progress: Progress) -> dict[str, Any]:
    plan = make_plan(stack)
    need_chat(plan.mode, "bench")
    choose_lanes(
        options, plan.limits.slots, plan.limits.ctx_per_slot
    )  # A refusal should not wait for a load.
    seed, watch = random.randrange(2**31), LoadWatch()
    progress(f"Starting {plan.name} on {plan.device}")
    with started(stack) as (_, target):
        lanes = choose_lanes(options, target.slots, target.ctx_per_slot, spare_tokens(target))
        results = _measure(target, lanes, options.repeats, seed, watch, progress)
    control: list[LaneResult] = []
    if plan.speculation:
        progress("Starting it again without the draft, for the same prompts")
        try:
            with started(without_draft(stack, plan)) as (_, plain):
                control = _measure(plain, lanes, options.repeats, seed, watch, progress)
        except OnebitError as error:
            progress(error.message)
    progress("Hashing the engine and the model")
    notes = notes_on(target, results, control)
    record = new_record(target, watch, seed=seed, repeats=options.repeats, notes=notes, ours=True)
    return record | {"lanes": [compared(*pair) for pair in zip_longest(results, control)]}
