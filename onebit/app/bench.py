"""Measuring one setup, and with a draft its control."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Any

from onebit import __version__
from onebit.app.prepare import make_plan
from onebit.app.provenance import describe_setup, new_report_folder
from onebit.app.subject import need_chat, started, without_draft
from onebit.checks import page, report
from onebit.checks.contention import Watch, listener
from onebit.checks.measure import CACHE_STATES, SAMPLINGS, Batch, Lane, Meter, lane_json
from onebit.checks.suite import Progress
from onebit.checks.target import Target
from onebit.config.files import FORMAT, write_atomic
from onebit.config.layers import Stack
from onebit.config.values import is_loopback
from onebit.errors import OnebitError, UsageError

LEAST_DEPTH = 32
SPARE_TOKENS = 16
_DEPTHS = (256, 1024)
_CHAT_TEMPLATE_TOKENS = 64
_FILES = {"json": "bench.json", "html": "bench.html", "markdown": "bench.md"}
_NO_CONTROL = "No speed-up is given: the same setup could not be run without its draft."

Results = dict[Lane, list[Batch]]


@dataclass(frozen=True)
class Request:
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
    request: Request, slots: int | None, ctx_per_slot: int | None, spare: int = SPARE_TOKENS
) -> list[Lane]:
    room = max(ctx_per_slot - request.tokens - spare, LEAST_DEPTH) if ctx_per_slot else _DEPTHS[-1]
    depths = request.depths or tuple(dict.fromkeys(min(depth, room) for depth in _DEPTHS))
    check_fit(max(depths), request.tokens, ctx_per_slot, spare)
    streams = request.concurrency or tuple(dict.fromkeys((1, slots or 1)))
    samplings = request.samplings or SAMPLINGS
    lanes = [
        Lane(count, depth, request.tokens, sampling, cache, request.workload)
        for count, depth, sampling, cache in product(
            streams, depths, samplings, request.caches or CACHE_STATES
        )
        # One stream cannot be mixed. Unless asked for, what is not greedy runs once at each concurrency.
        if (count > 1 or sampling != "mixed")
        and (
            request.samplings
            or sampling == "greedy"
            or (depth, cache) == (depths[0], (request.caches or CACHE_STATES)[0])
        )
    ]
    if not lanes:
        raise UsageError("A mixed lane needs at least two streams.", "Add --concurrency 3.")
    return lanes


def _measure(
    target: Target, lanes: Sequence[Lane], repeats: int, seed: int, watch: Watch | None, progress: Progress
) -> Results:
    meter = Meter(target.client, seed)
    progress("Warming up")
    meter.warm_up(lanes)
    results: Results = {}
    for number, lane in enumerate(lanes, 1):
        progress(f"Lane {number} of {len(lanes)}: {lane.label}")
        with (watch or Watch()).over(gpu=target.device != "cpu"):
            results[lane] = [meter.batch(lane, repeat) for repeat in range(repeats)]
    return results


def _notes(target: Target, results: Results, watched: bool) -> list[str]:
    lanes = [
        (lane, batch, reply)
        for lane, batches in results.items()
        for batch in batches
        for reply in batch.replies
    ]
    doubts = {
        "Some answers did not have the length asked for, so lanes are not strictly comparable.": any(
            reply.completion_tokens != lane.tokens for lane, _, reply in lanes
        ),
        "Some cached lanes got less than half of a prompt from the cache.": any(
            batch.cached
            and reply.cached_tokens is not None
            and reply.cached_tokens * 2 < (reply.prompt_tokens or 0)
            for _, batch, reply in lanes
        ),
        "Some answers repeat themselves, which flatters a draft.": any(
            batch.looping and reply.acceptance for _, batch, reply in lanes
        ),
        "There are more streams than slots, so some wait in a queue.": bool(target.slots)
        and any(lane.concurrency > (target.slots or 0) for lane in results),
        "The server is on another machine, whose load cannot be seen.": not watched,
    }
    return [note for note, applies in doubts.items() if applies]


def _record(
    request: Request,
    seed: int,
    target: Target,
    results: Results,
    control: Results,
    watch: Watch | None,
    ours: bool,
) -> dict[str, Any]:
    lanes, drafts = [], target.speculation not in (None, "none")
    for lane, batches in results.items():
        found = lane_json(lane, batches)
        plain = lane_json(lane, control[lane]) if control else None
        speedup = plain and found["aggregate"]["median"] / plain["aggregate"]["median"]
        lanes.append(found | {"control": plain, "speedup": speedup})
    return {
        "format": FORMAT,
        "version": __version__,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "repeats": request.repeats,
        **(watch or Watch()).to_json(),
        "notes": _notes(target, results, watch is not None) + [_NO_CONTROL] * (drafts and not control),
        "setup": describe_setup(target, ours),
        "lanes": lanes,
    }


def bench_running(target: Target, request: Request, progress: Progress) -> dict[str, Any]:
    need_chat(target.mode, "bench")
    spare = SPARE_TOKENS + (0 if target.client.native else _CHAT_TEMPLATE_TOKENS)
    lanes, seed = choose_lanes(request, target.slots, target.ctx_per_slot, spare), random.randrange(2**31)
    address, watch = target.client.http.base_url, None
    if is_loopback(address.host):
        watch = Watch()
        watch.expect(listener(address.port or 80))
    results = _measure(target, lanes, request.repeats, seed, watch, progress)
    return _record(request, seed, target, results, {}, watch, ours=False)


def bench_setup(stack: Stack, request: Request, progress: Progress) -> dict[str, Any]:
    plan = make_plan(stack)
    need_chat(plan.mode, "bench")
    lanes, seed = choose_lanes(request, plan.slots, plan.ctx_per_slot), random.randrange(2**31)
    watch, control = Watch(), {}
    progress(f"Starting {plan.name} on {plan.device}")
    with started(stack) as (_, target):
        results = _measure(target, lanes, request.repeats, seed, watch, progress)
    if plan.speculation:
        progress("Starting it again without the draft, for the same prompts")
        try:
            with started(without_draft(stack, plan)) as (_, plain):
                control = _measure(plain, lanes, request.repeats, seed, watch, progress)
        except OnebitError as error:
            progress(error.message)
    progress("Hashing the engine and the model")
    return _record(request, seed, target, results, control, watch, ours=True)


def prepare_folder(folder: Path) -> None:
    """Before the run, so that nothing that was measured is lost."""
    if taken := next((folder / name for name in _FILES.values() if (folder / name).exists()), None):
        raise UsageError(f"{taken} exists.", "Give --output another folder.")
    probe = folder / ".onebit-write-test"
    try:
        write_atomic(probe, "")
        probe.unlink()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}.", "Give --output another folder."
        ) from None


def save(record: Mapping[str, Any], folder: Path | None) -> dict[str, str]:
    folder = (folder or new_report_folder("bench")).absolute()
    texts = {
        "json": json.dumps(record, indent=2) + "\n",
        "html": page.html(record),
        "markdown": report.markdown(record),
    }
    for kind, text in texts.items():
        write_atomic(folder / _FILES[kind], text.encode(errors="replace"))
    return {kind: str(folder / name) for kind, name in _FILES.items()}
