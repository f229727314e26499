"""A GPU must do the work, and more slots must not make it slower."""

import random
import re
from statistics import median

from onebit.verify.results import Check, not_applicable
from onebit.verify.target import Target
from onebit.verify.timing import Lane, Meter

_FAILS_UNDER = 0.7
_WARNS_UNDER = 1.0
_ON_CPU = "The model runs on the CPU."
_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
_SPLITS = re.compile(r"(?:graph splits|nodes = [\d /]+, splits) = (\d+)(?:(?: / | \(with bs=\d+\), )(\d+))?")
_MISPLACED = re.compile(r"is assigned to device \S+ but (?:the )?(.+?) (?:tensor )?is assigned to device CPU")
_HRX_PLACEMENT = re.compile(r"placement: (\d+) nodes, (\d+) off HRX( \(.*?\))?")
_NODES_MEANT_FOR_THE_CPU = 3
"""Such as the lookup in a table of embeddings, and one node of an MTP head."""


def judge_scaling(together: float, alone: float, slots: int) -> Check:
    ratio = together / alone
    detail = f"{slots} streams make {together:.0f} tok/s in all, and one makes {alone:.0f}: {ratio:.2f}x."
    if ratio < _FAILS_UNDER:
        return Check(
            "fail",
            detail,
            "Some operation falls to the CPU when slots are batched. Try the other KV layout "
            "(-- -kvu, or -- --no-kv-unified), another --device, or --parallel 1.",
        )
    if ratio < _WARNS_UNDER:
        return Check(
            "warn", detail, "More slots cut waiting here, but add no speed. `onebit tune` may find some."
        )
    return Check("pass", detail)


def check_scaling(target: Target) -> Check:
    if target.device == "cpu":
        return not_applicable(_ON_CPU)
    if target.slots == 1:
        return not_applicable("There is one slot.")
    if target.device is None or target.slots is None:
        return Check(
            "skip",
            "The server does not say whether it has a GPU, or how many slots.",
            "Give --device and --parallel.",
        )
    # Short prompts, so that generating is what is timed.
    lanes = [
        Lane(concurrency=streams, depth=32, tokens=target.longest_prompt(64, 64))
        for streams in (1, target.slots)
    ]
    meter = Meter(target.client, random.randrange(2**31))
    meter.warm_up(lanes)
    alone, together = [], []
    for repeat in range(5):
        alone.append(meter.batch(lanes[0], repeat).aggregate)
        together.append(meter.batch(lanes[1], repeat).aggregate)
        check = judge_scaling(median(together), median(alone), target.slots)
        if repeat > 0 and check.result == "pass":
            break
    return check


def check_offload(target: Target, log: str | None) -> Check:
    if target.device == "cpu":
        return not_applicable(_ON_CPU)
    if log is None:
        return Check("skip", "Only the engine's log tells where layers run, and --url cannot read it.")
    # The engine may load a model several times to size it. The last load of each model counts.
    parts = _OFFLOADED.split(log)
    loads = {int(parts[at + 1]): (int(parts[at]), parts[at + 2]) for at in range(1, len(parts), 3)}
    graphs = _HRX_PLACEMENT.findall(log)
    if not (loads or graphs):
        return Check("skip", "This engine's log does not say where layers run.")
    facts, faults = [], []
    for total, (placed, text) in loads.items():
        counts = [int(count) for count in (_SPLITS.findall(text) or [()])[-1] if count]
        facts.append(
            f"{placed} of {total} layers are on the GPU"
            + (f", in {max(counts)} graph splits" if counts else "")
        )
        if placed < total:
            faults.append(f"{total - placed} layers run on the CPU.")
        # A graph that stays on the GPU has two splits; an operation that falls back adds two for each layer.
        elif counts and max(counts) > max(8, total // 4):
            faults.append("That many splits mean that an operation in most layers runs on the CPU.")
        faults += [f"{name} has no GPU kernel here." for name in dict.fromkeys(_MISPLACED.findall(text))]
    if graphs:
        nodes, off, operations = max(graphs, key=lambda each: int(each[1]))
        facts.append(f"at most {off} of a graph's {nodes} nodes are off HRX{operations if int(off) else ''}")
        if int(off) > _NODES_MEANT_FOR_THE_CPU:
            faults.append("Those nodes run on the CPU.")
    detail = " ".join(["; ".join(facts) + ".", *faults])
    if not faults:
        return Check("pass", detail)
    return Check(
        "warn",
        detail,
        "Unless that is meant, try --gpu-layers all, --cache-type f16 or the other KV layout. "
        "--env GGML_SCHED_DEBUG=2 with -- -lv 5 logs where each operation runs.",
    )
