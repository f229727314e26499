"""The plan of a server that onebit knows only by its command line."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onebit.builds import store
from onebit.config.layers import ONEBIT, Stack, derived
from onebit.config.schema import Settings
from onebit.config.secrets import hide_secrets
from onebit.engines.chat_server.planning import PlanBuilder
from onebit.engines.running import LOOPBACK
from onebit.errors import UsageError, did_you_mean
from onebit.models import library, ollama
from onebit.models.facts import ModelFacts, read_model
from onebit.plan.purposes import AUDIO_PURPOSES, mode_of
from onebit.plan.values import Plan, Reason

_PLACEHOLDERS = ("model", "host", "port", "ctx", "slots", "name")
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]+)\}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d|/\S*)?|<")
_VARIABLE = re.compile(r"\$(\{?[A-Z][A-Z0-9_]+\b|\()")


def split_assignments(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Parts the leading NAME=VALUE words from the program and its arguments."""
    at = next((at for at, word in enumerate(words) if not _ASSIGNMENT.match(word)), len(words))
    return words[:at], words[at:]


def _placeholders_in(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def _fill(word: str, values: Mapping[str, object]) -> str:
    """Replaces in one pass, so that a value which looks like a placeholder stays as it is."""
    return _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), word)


def _absolute(word: str) -> str:
    """Makes a path mean the same whatever folder onebit is later started in."""
    if word.startswith("~/"):
        return os.path.expanduser(word)
    is_path = word.startswith(("./", "../")) or ("." in word and os.path.isfile(word))
    return os.path.abspath(word) if is_path else word


def parse(line: str) -> tuple[str, ...]:
    """Splits as a shell would. The program becomes an absolute path."""
    try:
        words = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", line))
    except ValueError:
        raise UsageError("--command has a quote that is not closed.", "Close it.") from None
    assignments, argv = split_assignments(words)
    if not argv:
        raise UsageError("--command names no program.", "Give it as in --command 'server --port {port}'.")
    is_shell = os.path.basename(argv[0]) in ("sh", "bash")
    unexpanded = assignments if is_shell else words
    for word in words:
        if _OPERATOR.fullmatch(word) or (word in unexpanded and _VARIABLE.search(word)):
            raise UsageError(
                f"--command holds {word[:60]!r}, and no shell will read it.",
                "Write the value out, use {port} for the port, or put the line in a script.",
            )
    named = _placeholders_in(words)
    if unknown := sorted(named - set(_PLACEHOLDERS)):
        known = ", ".join(f"{{{each}}}" for each in _PLACEHOLDERS)
        raise UsageError(
            f"--command holds {{{unknown[0]}}}, which onebit does not know.",
            f"{did_you_mean(unknown[0].lower(), _PLACEHOLDERS)}There are {known}.",
        )
    if "port" not in named:
        raise UsageError(
            "--command does not say where the server listens.",
            "onebit picks a free port at each start. Pass it on, as in `--host {host} --port {port}`.",
        )
    # A link is kept, since the Python of a virtual environment is one.
    program = shutil.which(os.path.expanduser(argv[0]))
    if not program:
        raise UsageError(f"There is no program {argv[0][:200]!r}.", "Give its whole path.")
    variables = [f"{name}={_absolute(value)}" for name, _, value in (a.partition("=") for a in assignments)]
    return (*variables, os.path.abspath(program), *map(_absolute, argv[1:]))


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


def plan_command(stack: Stack, strict: bool) -> Plan:
    settings = stack.settings
    record = store.get_engine(str(settings.engine))
    typed = settings.model or settings.default_model
    if not typed:
        raise UsageError(f"Engine {record.name} needs a model.", "Name a file, or what the server calls it.")
    name, model = _find_model(settings, typed)
    mode = mode_of(settings, model)
    builder = PlanBuilder(stack, record, model)
    builder.check_binary(strict)
    builder.check_settings(understood=("embedding", "reranking"))
    device = "hip" if settings.device == "auto" else settings.device
    if device != "cpu" and not builder.choose_gpu(device) and settings.device == "auto":
        device = "cpu"
    limits, memory = builder.size(settings.parallel or 1, "f16")

    words = [*record.command, *(word for _, args in builder.passed_through() for word in args)]
    used = _placeholders_in(words)
    public_name = next(iter(settings.alias), name)
    given_as = str(model.path) if model.tensors and "model" in used else typed
    context_source = builder.source("ctx_per_slot", "ctx_size")
    values = {
        "model": (given_as, builder.source("model", "default_model"), "The model."),
        "name": (public_name, builder.source("alias"), "The model's public name, which requests carry."),
        "host": (LOOPBACK, ONEBIT, "Only this machine can reach the server; onebit checks the keys."),
        "port": ("{port}", ONEBIT, "A free port, picked at each start."),
        "slots": (
            limits.slots,
            builder.source("parallel"),
            "onebit lets this many requests through at once.",
        ),
        "ctx": (limits.ctx_per_slot, context_source, "The context of one request."),
    }
    fillings = {key: value for key, (value, _, _) in values.items()}
    for key, (value, source, why) in values.items():
        if key in used:
            builder.reasons.append(Reason(f"{{{key}}}", str(value), source, why))
    for source, args in builder.passed_through():
        shown = shlex.join(hide_secrets(args))
        builder.reasons.append(Reason("arguments", shown, source, "Added to the command as they are."))
    assignments, template = split_assignments(words)
    with_port = [each for each in assignments if "{port}" in each]
    for variable, _, value in (each.partition("=") for each in assignments if each not in with_port):
        builder.env.set(
            variable, _fill(value, fillings), derived(f"engine {record.name}"), "From its command."
        )
    template = ["/usr/bin/env", *with_port, *template] if with_port else template
    _warn_of_guesses(builder, used, None if mode in AUDIO_PURPOSES else limits.ctx_per_slot)
    return CommandPlan(
        **builder.plan_fields(name),
        argv=tuple(_fill(word, fillings) for word in template),
        device=device,
        mode=mode,
        limits=limits,
        memory=memory,
        model_field=public_name if "name" in used else given_as,
        port_words=tuple(at for at, word in enumerate(template) if "{port}" in word),
    )


def _warn_of_guesses(builder: PlanBuilder, used: set[str], context: int | None) -> None:
    if not builder.model.tensors and builder.settings.memory_size is None:
        message = (
            "The model is not a GGUF file here, so onebit does not know its memory and counts it as nothing."
        )
        builder.warn("memory-unknown", message, "State it with --memory-size, so that models can swap.")
    if context and "ctx" not in used and builder.source("ctx_per_slot", "ctx_size") == ONEBIT:
        message = f"The command has no {{ctx}}, so the context of {context} that clients are told is a guess."
        builder.warn("context-unknown", message, "State the server's own with --ctx-per-slot.")
