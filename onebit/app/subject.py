"""The server that verify, bench, tune and qualify work on: one that they start, or one at a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from onebit.app.trial import Trial, trial
from onebit.checks.client import connect
from onebit.checks.target import Target, discover
from onebit.config import keys
from onebit.config.layers import Layer, Stack
from onebit.config.schema import option_name
from onebit.errors import UsageError
from onebit.planning.facts import Plan
from onebit.planning.request import lift

_TOLD_OF_A_URL = ("model", "parallel", "ctx_per_slot", "ubatch_size", "device")


@contextmanager
def started(stack: Stack) -> Iterator[tuple[Trial, Target]]:
    """Without the self-check: speed does not need it, and verify must get to see a leak for itself."""
    with trial(stack.over("the check", self_check=False)) as running, connect(running.url) as http:
        yield running, discover(http)


def held(stack: Stack, plan: Plan) -> Stack:
    """The stack with its automatic choices fixed, so that a variant differs only in what is varied."""
    device = {"device": plan.device} if lift(stack).settings.device == "auto" else {}
    return stack.over("the first plan", parallel=plan.slots, ctx_size=plan.ctx_size, **device)


def without_draft(stack: Stack, plan: Plan) -> Stack:
    """The same binary and sizes. The engine refuses its flags for synthetic acceptance without a draft."""

    def cleaned(layer: Layer) -> Layer:
        words = tuple(layer.values.get("args") or ())
        synthetic = [word.replace("_", "-").startswith("--spec-synth-") for word in words]
        values = {at + 1 for at, word in enumerate(words) if synthetic[at] and "=" not in word}
        kept = tuple(word for at, word in enumerate(words) if not synthetic[at] and at not in values)
        return Layer(layer.source, {**layer.values, "args": kept}) if words else layer

    plain = replace(stack, layers=tuple(map(cleaned, stack.layers)))
    return held(plain, plan).over("the control", spec="none", llama_server=str(plan.facts.engine.path))


def need_chat(mode: str, command: str) -> None:
    if mode != "chat":
        raise UsageError(
            f"`onebit {command}` measures text generation, and this model is for {mode}.",
            "`onebit verify` can check it.",
        )


@contextmanager
def at_url(url: str, key_file: str | None, typed: Layer, profiles: tuple[str, ...]) -> Iterator[Target]:
    """Of the model options, only those that state a fact which a server may not tell."""
    extra = ["--profile"] * bool(profiles) + [
        "An argument after --" if key == "args" else option_name(key)
        for key in typed.values
        if key not in _TOLD_OF_A_URL
    ]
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
