"""What tune may change, and a setup as the profile that it would be saved as."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from onebit.builds import store
from onebit.config import profiles
from onebit.config.layers import Layer, Origin, Source, Stack, derived
from onebit.config.schema import DEVICES, EITHER_OR, OPTIONS
from onebit.engines.llama.planning.flags import flags_of, parse, without
from onebit.engines.llama.planning.request import lift
from onebit.engines.llama.planning.settings_table import flags_decided_by
from onebit.errors import UsageError
from onebit.plan.values import Plan

Change = dict[str, Any]


def merged(values: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """Applies a change to a layer's values. `args` would beat a changed setting, so its flags are taken out."""
    result = dict(values)
    for key, value in change.items():
        for one, other in EITHER_OR:
            if key in (one, other):
                result.pop(other if key == one else one, None)
        if key == "env" and value:
            value = {**(result.get(key) or {}), **value}
        elif key in ("ignore_rule", "unset_env") and value:
            value = tuple(dict.fromkeys((result.get(key) or ()) + value))
        result[key] = value
    added = tuple(change.get("args") or ())
    replaced = [flag for key in change for flag in flags_decided_by(key)]
    replaced += [each.key for each in parse(added, derived("tune"), None)]
    result["args"] = without(values.get("args") or (), replaced) + added
    return {key: value for key, value in result.items() if key != "args" or value}


@dataclass(frozen=True)
class Variant:
    """What is measured is exactly what would be saved: the layers beneath, and the new profile's values."""

    beneath: tuple[Layer, ...]
    values: Mapping[str, Any]
    changes: Mapping[str, Any]

    @property
    def stack(self) -> Stack:
        return Stack((*self.beneath, Layer(derived("tune"), self.values)))

    def changed(self, change: Change) -> "Variant":
        return replace(self, values=merged(self.values, change), changes=merged(self.changes, change))


def starting_point(profile: str | None, typed: Layer, name: str | None) -> Variant:
    """The new profile extends the one given; when it replaces that one, it takes over its values."""
    layers, values = profiles.stack(profile).layers, dict[str, Any]()
    if profile:
        base, target = profiles.find(profile), profiles.own().get(name or "")
        if target and base.resolve() == target.resolve():
            layers, values = layers[:-1], dict(layers[-1].values)
        elif target and any(layer.source == Source(Origin.PROFILE, name or "") for layer in layers[:-1]):
            raise UsageError(
                f"{profile} extends {name}, so its tuning cannot replace that.", "Save it under another name."
            )
        else:
            values = {"extends": (base.stem if profiles.available().get(base.stem) == base else str(base),)}
    return Variant(layers, merged(values, typed.values), {})


def described(change: Mapping[str, Any]) -> str:
    """Writes a change as command-line options."""
    words = [f"--{key.replace('_', '-')} {value}" for key, value in change.items() if key != "args"]
    return " ".join([*words, *(["--", *change["args"]] if change.get("args") else [])])


def to_save(setup: Variant, plan: Plan) -> dict[str, Any]:
    """Gives the profile's values. The model's path and the device are fixed, so that it keeps its meaning."""
    values = {
        key: value
        for key, value in setup.values.items()
        if OPTIONS[key].scope != "server" or value is not None
    }
    values["model"] = str(Path(plan.model.path).absolute())
    if plan.draft and "draft" in values:
        values["draft"] = str(Path(plan.draft.path).absolute())
    if lift(setup.stack).settings.device == "auto":
        values["device"] = plan.device
    return values


@dataclass(frozen=True)
class SearchState:
    start: Plan
    best: Plan
    concurrency: int
    able: bool
    """Whether the model writes sense. Random weights loop, and any draft then looks like a gain."""

    def flag(self, key: str) -> str | None:
        """Gives the value of a llama-server flag in the leader's command. Other programs' commands have none."""
        try:
            return flags_of(self.best.argv).text(key)
        except UsageError:
            return None


def _slots(state: SearchState) -> Iterator[Change]:
    """For one client the slots stay: empty ones cost little, and fewer would serve fewer."""
    if state.concurrency > 1:
        # One slot wins only where batching is broken, and that shows at a few streams already.
        counts = [state.concurrency, math.ceil(state.concurrency / 2)]
        if state.concurrency <= 4:
            counts.append(1)
        yield from (
            {"parallel": count} for count in dict.fromkeys(counts) if count != state.best.limits.slots
        )


def _speculation(state: SearchState) -> Iterator[Change]:
    if state.best.speculation:
        yield {"spec": "none"}
    if not state.able:
        return
    own_head = state.best.model.can_draft_for_itself and state.best.draft is None
    if own_head:
        yield {"spec": "mtp"}
    yield {"spec": "ngram"}
    yield {"spec": "ngram-mod"}  # It runs beside the draft file, if there is one.
    if state.best.draft:
        yield {"spec": "ngram-mod", "draft": "none"}
    if own_head:
        yield {"spec": "mtp,ngram-mod"}


def _draft_width(state: SearchState) -> Iterator[Change]:
    width = state.flag("--spec-draft-n-max") or state.best.settings.draft_max
    with_a_model = state.best.draft or any(
        each.startswith("draft-") for each in (state.best.speculation or "").split(",")
    )
    if state.able and width and with_a_model:
        yield from ({"draft_max": each} for each in (int(width) // 2, int(width) * 2) if each)


def neighbouring_placements(plan: Plan) -> Iterator[Change]:
    """Changes of settings, likeliest gain first. One may not fit, which planning it then shows.

    Each holds the slots and the context as they are, so that only the placement differs.
    """
    same_sizes = {"parallel": plan.limits.slots, "ctx_size": plan.limits.ctx_size}
    for change in (*_experts(plan), *_other_gpus(plan), *_splits(plan)):
        yield same_sizes | change


def _experts(plan: Plan) -> Iterator[Change]:
    """Moves experts from RAM into the GPU memory left spare. Without mmap, the rest are copied to the GPU faster."""
    flags = flags_of(plan.argv)
    in_ram = flags.number("-ncmoe", 0)
    for count in (in_ram - 1, in_ram - 2):
        if count >= 0:
            yield {"args": ("--n-cpu-moe", str(count))}
    if in_ram and not flags.get("--load-mode"):
        yield {"args": ("--load-mode", "none")}


def _other_gpus(plan: Plan) -> Iterator[Change]:
    choices = plan.placement.gpu_choices if plan.placement else ()
    used = [each.address for each in plan.accelerators if not each.worker]
    if len(choices) > len(used):
        yield {"gpu": "all"}
    if len(choices) > 1:
        yield from ({"gpu": each} for each in choices if [each] != used)


def _splits(plan: Plan) -> Iterator[Change]:
    """An eighth of the layers more on the first device or on the last, since one may be the faster."""
    placement = plan.placement
    if not placement or len(placement.split) < 2 or placement.by_engine:
        return
    step = max(placement.layers // 8, 1)
    devices = ",".join(each.id for each in plan.accelerators if not each.worker)
    for moved in (step, -step):
        first, *middle, last = placement.split
        if min(first + moved, last - moved) > 0:
            shares = ",".join(map(str, (first + moved, *middle, last - moved)))
            yield {"args": ("-ts", shares)} | ({"gpu": devices} if devices else {})


def _placement(state: SearchState) -> Iterator[Change]:
    if state.best.placement:
        yield from neighbouring_placements(state.best)


def _other_devices(state: SearchState) -> list[str]:
    settings = state.start.settings
    if settings.device != "auto":
        return []
    built = tuple(store.current_names())
    if settings.engine or settings.llama_server:
        record = store.engine_with_binary(Path(state.start.engine.path))
        built = record.devices if record else ()
    return [each for each in DEVICES if each in built and each != state.best.device]


def _gpus(state: SearchState) -> Iterator[Change]:
    yield from ({"device": each} for each in _other_devices(state) if each != "cpu")


def _cpu(state: SearchState) -> Iterator[Change]:
    if "cpu" in _other_devices(state):
        yield {"device": "cpu"}


def _kv(state: SearchState) -> Iterator[Change]:
    if state.best.limits.slots > 1 and state.flag("-np"):
        yield {"args": ("--no-kv-unified" if state.best.limits.kv_unified else "-kvu",)}


def _flash_attention(state: SearchState) -> Iterator[Change]:
    current = state.flag("-fa")
    yield from ({"flash_attn": each} for each in ("off", "on") if each != current)


def _batch(state: SearchState) -> Iterator[Change]:
    size = state.best.limits.ubatch_size
    for each in (size * 2, size * 4, size // 2):
        if 32 <= each <= state.best.limits.ctx_size:
            larger_batch = {"batch_size": each} if each > state.best.limits.batch_size else {}
            yield {"ubatch_size": each} | larger_batch
    if state.concurrency > 1 and state.best.limits.batch_size > size:
        yield {"batch_size": size}


def _threads(state: SearchState) -> Iterator[Change]:
    logical = len(psutil.Process().cpu_affinity() or [0])
    physical = min(psutil.cpu_count(logical=False) or logical, logical)
    current = int(state.flag("-t") or physical)
    choices = (physical, physical // 2, logical) if state.best.device == "cpu" else (physical // 2,)
    yield from ({"threads": count} for count in dict.fromkeys(choices) if count not in (0, current))


STEPS: tuple[tuple[str, Callable[[SearchState], Iterator[Change]]], ...] = (
    ("slots", _slots),
    ("speculation", _speculation),
    ("speculation", _draft_width),
    ("device", _gpus),
    ("placement", _placement),
    ("kv", _kv),
    ("flash-attn", _flash_attention),
    ("batch", _batch),
    ("device", _cpu),
    ("threads", _threads),
)
"""Likeliest gains first, since the budget may end the search. The CPU seldom beats a GPU, and is slow to try."""
KNOBS = tuple(dict(STEPS))
