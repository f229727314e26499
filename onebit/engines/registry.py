"""Finding the kind of an engine, and having it make a plan."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib import import_module

from onebit.builds import store
from onebit.config.layers import Stack
from onebit.engines.kind import EngineToAdd, Kind
from onebit.errors import UsageError, did_you_mean
from onebit.plan.values import Plan

_KINDS = {store.LLAMA: "Llama", "lucebox": "Lucebox", "openai": "OpenAIServer"}
"""The class of each, in the `kind` module of the package of that name."""


@cache
def _kind(name: str) -> Kind:
    """Imports a kind only when it is needed, since every plan would wait for all of them."""
    kind: Kind = getattr(import_module(f"onebit.engines.{name}.kind"), _KINDS[name])()
    return kind


def kind_of(plan: Plan) -> Kind:
    return _kind(plan.kind)


def kind_for(stack: Stack) -> Kind:
    """The kind of the engine that these settings choose."""
    name = stack.settings.engine
    kind = store.get_engine(name).kind if name else store.LLAMA
    if kind not in _KINDS:
        raise UsageError(
            f"Engine {name} is of the kind {kind!r}, which this onebit lacks.", "Upgrade onebit."
        )
    return _kind(kind)


def add_engine(kind: str, asked: EngineToAdd) -> store.EngineRecord:
    """Registers a program that was built or installed elsewhere. It stays where it is."""
    name = kind.strip().lower().removesuffix("-server")
    if name not in _KINDS:
        raise UsageError(f"--kind is {kind!r}.", f"{did_you_mean(kind, _KINDS)}Give {', '.join(_KINDS)}.")
    store.check_name_is_free(asked.name, None)
    engine = replace(_kind(name).inspect(asked), created=datetime.now(UTC).isoformat(timespec="seconds"))
    store.save_engine(engine)
    return engine


def make_plan(stack: Stack, strict: bool = True) -> Plan:
    """Strict is for a start. Otherwise a missing engine, GPU or worker is a warning."""
    return kind_for(stack).plan(stack, strict)
