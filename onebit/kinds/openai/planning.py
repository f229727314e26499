"""The plan of a server that onebit knows only by its command line."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from onebit.config.layers import Stack
from onebit.config.schema import Settings
from onebit.config.secrets import hide_secrets
from onebit.engines import store
from onebit.errors import UsageError
from onebit.kinds.address import LOOPBACK
from onebit.kinds.chat_server.planning import Sketch
from onebit.kinds.openai import command
from onebit.models import library, ollama
from onebit.models.facts import ModelFacts, read_model
from onebit.plan.values import Notice, Plan, Reason


@dataclass(frozen=True)
class CommandPlan(Plan):
    model_field: str = ""
    """What the server knows the model as."""
    port_words: tuple[int, ...] = ()
    """Which words of `argv` have a {port} that is still to be filled in."""


def _find_model(settings: Settings, typed: str) -> tuple[str, ModelFacts]:
    """What is not a GGUF file here is the server's own to find: a folder, a repository or a name."""
    try:
        name, path = library.locate(typed, settings.model_dirs)
    except UsageError:
        kept = ollama.named(typed)  # Ollama can load models of its own that llama-server cannot.
        if kept:
            return kept.name, read_model(kept.path)
        if typed.lower().endswith(".gguf"):
            raise
        return typed, ModelFacts((Path(typed),), {}, ())
    if path.suffix.lower() == ".gguf" or ollama.with_blob(path):
        return name, read_model(path)
    return path.name, ModelFacts((path,), {}, ())


def _mode(settings: Settings, model: ModelFacts) -> str:
    if settings.reranking or settings.embedding:
        return "reranking" if settings.reranking else "embedding"
    model.check_servable()
    return model.role


def plan_command(stack: Stack, strict: bool) -> Plan:
    settings = stack.settings
    record = store.get_engine(str(settings.engine))
    typed = settings.model or settings.default_model
    if not typed:
        raise UsageError(f"Engine {record.name} needs a model.", "Name a file, or what the server calls it.")
    name, model = _find_model(settings, typed)
    sketch = Sketch(stack, record, model)
    sketch.check_binary(strict)
    sketch.check_settings(understood=("embedding", "reranking"))
    device = "hip" if settings.device == "auto" else settings.device
    if device != "cpu" and not sketch.choose_gpu(device) and settings.device == "auto":
        device = "cpu"
    limits, memory = sketch.size(settings.parallel or 1, "f16")

    words = [*record.command, *(word for _, args in sketch.passed_through() for word in args)]
    used = command.placeholders_in(words)
    public_name = next(iter(settings.alias), name)
    given_as = str(model.path) if model.tensors and "model" in used else typed
    values = {
        "model": (given_as, sketch.source("model", "default_model"), "The model."),
        "name": (public_name, sketch.source("alias"), "The model's public name, which requests carry."),
        "host": (LOOPBACK, "onebit", "Only this machine can reach the server; onebit checks the keys."),
        "port": ("{port}", "onebit", "A free port, picked at each start."),
        "slots": (limits.slots, sketch.source("parallel"), "onebit lets this many requests through at once."),
        "ctx": (
            limits.ctx_per_slot,
            sketch.source("ctx_per_slot", "ctx_size"),
            "The context of one request.",
        ),
    }
    sketch.reasons += [
        Reason(f"{{{key}}}", str(each[0]), *each[1:]) for key, each in values.items() if key in used
    ]
    sketch.reasons += [
        Reason("arguments", shlex.join(hide_secrets(args)), source, "Added to the command as they are.")
        for source, args in sketch.passed_through()
    ]
    fillings = {key: each[0] for key, each in values.items()}
    assignments, template = command.split_assignments(words)
    with_port = [each for each in assignments if "{port}" in each]
    for variable, _, value in (each.partition("=") for each in assignments if each not in with_port):
        sketch.set_variable(
            variable, command.fill(value, fillings), f"engine {record.name}", "From its command."
        )
    template = ["/usr/bin/env", *with_port, *template] if with_port else template
    sketch.notices += _cautions(sketch, used, limits.ctx_per_slot)
    return CommandPlan(
        **sketch.plan_fields(name),
        argv=tuple(command.fill(word, fillings) for word in template),
        device=device,
        mode=_mode(settings, model),
        limits=limits,
        memory=memory,
        model_field=public_name if "name" in used else given_as,
        port_words=tuple(at for at, word in enumerate(template) if "{port}" in word),
    )


def _cautions(sketch: Sketch, used: set[str], context: int) -> list[Notice]:
    notices = []
    if not sketch.model.tensors and sketch.settings.memory_size is None:
        message = (
            "The model is not a GGUF file here, so onebit does not know its memory and counts it as nothing."
        )
        notices.append(
            Notice("memory-unknown", message, "State it with --memory-size, so that models can swap.")
        )
    if "ctx" not in used and sketch.source("ctx_per_slot", "ctx_size") == "onebit":
        message = f"The command has no {{ctx}}, so the context of {context} that clients are told is a guess."
        notices.append(Notice("context-unknown", message, "State the server's own with --ctx-per-slot."))
    return notices
