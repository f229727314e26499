"""What tune may change, and a setup as the profile that it would be saved as."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from onebit.config import profiles
from onebit.config.layers import Layer, Stack
from onebit.config.schema import DEVICES, EITHER_OR, OPTIONS
from onebit.engines import store
from onebit.errors import UsageError
from onebit.planning.facts import Plan
from onebit.planning.request import lift
from onebit.planning.vocabulary import BUILT_IN, normal_name

Change = dict[str, Any]
_FLAG_OF = {
    "parallel": "-np",
    "ctx_per_slot": "-c",
    "flash_attn": "-fa",
    "batch_size": "-b",
    "ubatch_size": "-ub",
    "threads": "-t",
    "spec": "--spec-type",
    "draft_max": "--spec-draft-n-max",
}


def _without(args: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Arguments less some flags in any spelling, and their values."""
    unwanted, kept, skip = [BUILT_IN.find(name) for name in names], [], False
    for word in args:
        name, equals, _ = word.partition("=")
        spec = BUILT_IN.find(normal_name(name)) if word.startswith("-") else None
        if spec and spec in unwanted:
            skip = bool(spec.arity and not equals)
        elif skip and not spec:
            skip = False
        else:
            skip = False
            kept.append(word)
    return tuple(kept)


def merged(values: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """One layer that means what the change would over the values. In a layer, `args` beat settings."""
    result = dict(values)
    for key, value in change.items():
        for pair in EITHER_OR:
            if key in pair:
                result.pop(pair[1 - pair.index(key)], None)
        if key == "env" and value:
            value = {**(result.get(key) or {}), **value}
        elif key in ("ignore_rule", "unset_env") and value:
            value = tuple(dict.fromkeys((result.get(key) or ()) + value))
        result[key] = value
    replaced = [_FLAG_OF[key] for key in change if key in _FLAG_OF]
    added = tuple(change.get("args") or ())
    if any(word in ("-kvu", "--no-kv-unified") for word in added):
        replaced.append("-kvu")
    result["args"] = _without(values.get("args") or (), replaced) + added
    return {key: value for key, value in result.items() if key != "args" or value}


@dataclass(frozen=True)
class Setup:
    """What is measured is exactly what would be saved: the layers beneath, and the new profile's values."""

    beneath: tuple[Layer, ...]
    values: Mapping[str, Any]
    changes: Mapping[str, Any]

    @property
    def stack(self) -> Stack:
        return Stack((*self.beneath, Layer("tune", self.values)))

    def changed(self, change: Change) -> "Setup":
        return replace(self, values=merged(self.values, change), changes=merged(self.changes, change))


def starting_point(profile: str | None, typed: Layer, name: str | None) -> Setup:
    """The new profile extends the one given; when it replaces that one, it takes over its values."""
    layers, values = profiles.stack(profile).layers, dict[str, Any]()
    if profile:
        base, target = profiles.find(profile), profiles.own().get(name or "")
        if target and base.resolve() == target.resolve():
            layers, values = layers[:-1], dict(layers[-1].values)
        elif target and any(layer.source == f"profile {name}" for layer in layers[:-1]):
            raise UsageError(
                f"{profile} extends {name}, so its tuning cannot replace that.", "Save it under another name."
            )
        else:
            values = {"extends": (base.stem if profiles.available().get(base.stem) == base else str(base),)}
    return Setup(layers, merged(values, typed.values), {})


def described(change: Mapping[str, Any]) -> str:
    """As options."""
    words = [f"--{key.replace('_', '-')} {value}" for key, value in change.items() if key != "args"]
    return " ".join([*words, *(["--", *change["args"]] if change.get("args") else [])])


def to_save(setup: Setup, plan: Plan) -> dict[str, Any]:
    """With the model by its path and the device fixed, so that it means the same later and from anywhere."""
    values = {
        key: value
        for key, value in setup.values.items()
        if OPTIONS[key].scope != "server" or value is not None
    }
    values["model"] = str(Path(plan.facts.model.path).absolute())
    if plan.facts.draft and "draft" in values:
        values["draft"] = str(Path(plan.facts.draft.path).absolute())
    if lift(setup.stack).settings.device == "auto":
        values["device"] = plan.device
    return values


@dataclass(frozen=True)
class Situation:
    start: Plan
    best: Plan
    concurrency: int
    able: bool
    """Whether the model writes sense. Random weights loop, and any draft then looks like a gain."""


def _flag(plan: Plan, name: str) -> str | None:
    spec = BUILT_IN.find(name)
    places = [
        at for at, word in enumerate(plan.argv[:-1]) if word.startswith("-") and BUILT_IN.find(word) == spec
    ]
    return plan.argv[places[-1] + 1] if places else None


def _slots(now: Situation) -> Iterator[Change]:
    """For one client the slots stay: empty ones cost little, and fewer would serve fewer."""
    if now.concurrency > 1:
        # One slot wins only where batching is broken, and that shows at a few streams already.
        counts = (now.concurrency, -(-now.concurrency // 2), *([1] if now.concurrency <= 4 else []))
        yield from ({"parallel": count} for count in dict.fromkeys(counts) if count != now.best.slots)


def _speculation(now: Situation) -> Iterator[Change]:
    if now.best.speculation:
        yield {"spec": "none"}
    if not now.able:
        return
    if now.best.speculation != "ngram-simple":
        yield {"spec": "ngram"}
    width = _flag(now.best, "--spec-draft-n-max")
    if width and "draft-" in (now.best.speculation or ""):
        yield from ({"draft_max": each} for each in (int(width) // 2, int(width) * 2) if each)


def _other_devices(now: Situation) -> list[str]:
    settings = now.start.facts.stack.settings
    if settings.device != "auto":
        return []
    named = settings.engine or settings.llama_server
    record = store.engine_with_binary(Path(now.start.facts.engine.path)) if named else None
    built = record.devices if record else () if named else tuple(store.current_names())
    return [each for each in DEVICES if each in built and each != now.best.device]


def _gpus(now: Situation) -> Iterator[Change]:
    yield from ({"device": each} for each in _other_devices(now) if each != "cpu")


def _cpu(now: Situation) -> Iterator[Change]:
    if "cpu" in _other_devices(now):
        yield {"device": "cpu"}


def _kv(now: Situation) -> Iterator[Change]:
    if now.best.slots > 1:
        yield {"args": ("--no-kv-unified" if now.best.kv_unified else "-kvu",)}


def _flash_attention(now: Situation) -> Iterator[Change]:
    current = _flag(now.best, "-fa")
    yield from ({"flash_attn": each} for each in ("off", "on") if each != current)


def _batch(now: Situation) -> Iterator[Change]:
    size = now.best.ubatch_size
    for each in (size * 2, size * 4, size // 2):
        if 32 <= each <= now.best.ctx_size:
            yield {"ubatch_size": each} | ({"batch_size": each} if each > now.best.batch_size else {})
    if now.concurrency > 1 and now.best.batch_size > size:
        yield {"batch_size": size}


def _threads(now: Situation) -> Iterator[Change]:
    logical = len(psutil.Process().cpu_affinity() or [0])
    physical = min(psutil.cpu_count(logical=False) or logical, logical)
    current = int(_flag(now.best, "-t") or physical)
    choices = (physical, physical // 2, logical) if now.best.device == "cpu" else (physical // 2,)
    yield from ({"threads": count} for count in dict.fromkeys(choices) if count not in (0, current))


STEPS: tuple[tuple[str, Callable[[Situation], Iterator[Change]]], ...] = (
    ("slots", _slots),
    ("speculation", _speculation),
    ("device", _gpus),
    ("kv", _kv),
    ("flash-attn", _flash_attention),
    ("batch", _batch),
    ("device", _cpu),
    ("threads", _threads),
)
"""Likeliest gains first, since the budget may end the search. The CPU seldom beats a GPU, and is slow to try."""
KNOBS = tuple(dict(STEPS))
