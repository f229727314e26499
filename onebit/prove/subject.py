"""The server that verify, bench, tune and qualify work on: one that they start, or one at a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from onebit.checks.client import connect
from onebit.checks.target import Target, discover
from onebit.config import keys
from onebit.config.layers import Layer, Stack
from onebit.config.schema import option_name
from onebit.errors import UsageError
from onebit.plan.values import Plan
from onebit.planning.request import lift
from onebit.prove.trial import Trial, trial

_FACTS_OF_A_SERVER = ("model", "parallel", "ctx_per_slot", "ubatch_size", "device")


@contextmanager
def started(stack: Stack) -> Iterator[tuple[Trial, Target]]:
    """Serves a setup without the self-check: speed does not need it, and verify must see a leak for itself."""
    with trial(stack.over("the check", self_check=False)) as running, connect(running.url) as http:
        yield running, discover(http)


def with_sizes_fixed(stack: Stack, plan: Plan) -> Stack:
    """Gives the stack with its automatic choices fixed, so that a variant differs only in what is varied."""
    device = {"device": plan.device} if lift(stack).settings.device == "auto" else {}
    return stack.over("the first plan", parallel=plan.limits.slots, ctx_size=plan.limits.ctx_size, **device)


def without_draft(stack: Stack, plan: Plan) -> Stack:
    """Gives the same setup, engine and sizes, with no speculation."""

    def cleaned(layer: Layer) -> Layer:
        """Takes out the flags for synthetic acceptance, which the engine refuses without a draft."""
        words = tuple(layer.values.get("args") or ())
        synthetic = [word.replace("_", "-").startswith("--spec-synth-") for word in words]
        values = {at + 1 for at, word in enumerate(words) if synthetic[at] and "=" not in word}
        kept = tuple(word for at, word in enumerate(words) if not synthetic[at] and at not in values)
        return Layer(layer.source, {**layer.values, "args": kept}) if words else layer

    plain = replace(stack, layers=tuple(map(cleaned, stack.layers)))
    same = {"engine": plan.engine.name} if plan.engine.name else {"llama_server": str(plan.engine.path)}
    return with_sizes_fixed(plain, plan).over("the control", spec="none", **same)


def need_chat(mode: str, command: str) -> None:
    if mode != "chat":
        raise UsageError(
            f"`onebit {command}` measures text generation, and this model is for {mode}.",
            "`onebit verify` can check it.",
        )


@contextmanager
def at_url(url: str, key_file: str | None, typed: Layer, profiles: tuple[str, ...]) -> Iterator[Target]:
    """Reaches a running server. Of the model options it takes only those that state a fact about that server."""
    extra = ["--profile"] if profiles else []
    for key in typed.values:
        if key not in _FACTS_OF_A_SERVER:
            extra.append("An argument after --" if key == "args" else option_name(key))
    if extra:
        raise UsageError(
            f"{extra[0]} cannot change a server that is already running.",
            "Leave out --url to start that setup. With --url, MODEL picks a model, and --parallel, "
            "--ctx-per-slot, --ubatch-size and --device say what the server does not.",
        )
    told = typed.values
    with connect(url, next(reversed(keys.load(key_file)), None)) as http:
        found = discover(http, told.get("model"))
        yield replace(
            found,
            slots=told.get("parallel", found.slots),
            ctx_per_slot=told.get("ctx_per_slot", found.ctx_per_slot),
            ubatch=told.get("ubatch_size", found.ubatch),
            device=found.device if told.get("device", "auto") == "auto" else told["device"],
        )
