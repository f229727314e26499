"""onebit's settings as Lucebox's flags, each with its reason, and each checked against the binary's usage text."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.builds import store
from onebit.config.devices import device_profile
from onebit.config.layers import ONEBIT, Source, Stack
from onebit.config.listings import listing
from onebit.engines.chat_server.planning import PlanBuilder
from onebit.errors import EngineError, NotNowError, UsageError, did_you_mean
from onebit.models.chosen import choose_models
from onebit.models.facts import ModelFacts
from onebit.plan import gpus
from onebit.plan.environment import applied
from onebit.plan.values import Limits, Plan, Reason

_HELP_SECONDS = 20
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3", "gemma4", "laguna", "deepseek4", "qwen4exp")
_DRAFT_ARCHITECTURES = ("qwen35-dflash-draft", "dflash-draft", "gemma4-dflash-draft")
_DFLASH2_TENSOR = "dflash.selector.hproj.weight"
_MOST_LANES = 64
_USUAL_WIDTH = 8
_DRAFT_WINDOW = 2048
_SAMPLED_DRAFTS = "--spec-draft-sampling"
"""llama-server's flag. Profiles that are meant for both engines use it."""
_OWNED = {
    "--host": "--host, before `--`",
    "--port": "--port, before `--`",
    "--max-ctx": "--ctx-per-slot",
    "--kv-pool-tokens": "--ctx-size",
    "--max-concurrency": "--parallel",
    "--draft": "--draft, before `--`",
    "--model-name": "--alias",
}


@dataclass(frozen=True)
class UsageText:
    flags: frozenset[str]
    variable_prefix: str


def parse_usage(text: str) -> UsageText | None:
    """None if the text is not Lucebox's. The variables were renamed together with the binary."""
    flags = frozenset(_FLAG.findall(text))
    if not re.search(r"Usage: .* <model\.gguf>", text) or not flags >= {"--host", "--port", "--max-ctx"}:
        return None
    return UsageText(flags, "LUCE_" if "LUCE_" in text or "luce_server" in text else "DFLASH_")


@listing
def read_usage(binary: Path, env: Mapping[str, str] | None = None) -> UsageText:
    """The exit status is not looked at: some builds end their usage text with 0, and some with 2."""
    try:
        done = subprocess.run(
            [binary, "--help"], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_HELP_SECONDS
        )
    except subprocess.TimeoutExpired:
        message = f"`{binary} --help` gave no answer in {_HELP_SECONDS} s."
        raise NotNowError(message, "The GPU driver may hang: see `dmesg`.") from None
    text = (done.stdout + done.stderr).decode(errors="replace")
    if usage := parse_usage(text):
        return usage
    last = text.strip().rpartition("\n")[2][:300]
    raise EngineError(
        f"{binary} did not print Lucebox's usage text. Its last line was: {last}",
        "Name luce_server or dflash_server, and check that it runs in your shell.",
    )


class _Flags:
    def __init__(self, engine: str, usage: UsageText | None) -> None:
        self._engine, self._usage = engine, usage
        self.chosen: dict[str, tuple[tuple[str, ...], Reason]] = {}

    def has(self, name: str) -> bool:
        return self._usage is None or name in self._usage.flags

    def set(self, name: str, value: object, source: Source, why: str) -> None:
        """A value of None makes it a switch."""
        if not self.has(name):
            raise EngineError(
                f"Engine {self._engine} lacks {name}, which this setup needs ({source}).",
                "Build a newer Lucebox, or leave out the setting behind that flag.",
            )
        values = () if value is None else (str(value),)
        self.chosen[name] = (values, Reason(name, " ".join(values), source, why))

    def set_if_known(self, name: str, value: object, why: str) -> None:
        """Sets a flag that is optional: a build that lacks it is started without it."""
        if self.has(name):
            self.set(name, value, ONEBIT, why)

    def pass_through(self, name: str, values: tuple[str, ...], source: Source) -> None:
        if name in _OWNED:
            message = f"{name} in {source} cannot be passed to the engine: onebit owns it."
            raise UsageError(message, f"Use {_OWNED[name]}.")
        if self._usage and not self.has(name):
            raise UsageError(
                f"Engine {self._engine} has no flag {name[:60]}, which {source} gives.",
                f"{did_you_mean(name, self._usage.flags)}Its --help lists what it has.",
            )
        self.chosen[name] = (values, Reason(name, " ".join(values), source, "Passed through to the engine."))


def _grouped(words: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return [(name, tuple(values)) for name, *values in groups]


def _check_files(builder: PlanBuilder, lanes: int) -> None:
    model, draft, spec = builder.model, builder.draft, builder.settings.spec
    model.check_servable()
    for file in (model, draft):
        if file and file.path.suffix != ".gguf":
            message = f"Lucebox would read {file.path} as safetensors, since its name does not end in .gguf."
            raise UsageError(message, "Make a link to it whose name does, and give that.")
    if model.architecture not in _ARCHITECTURES:
        message = f"Lucebox is not known to load the architecture {model.architecture}."
        builder.warn("unknown-architecture", message, f"It loads {', '.join(_ARCHITECTURES)}.")
    if lanes > _MOST_LANES:
        raise UsageError(f"Lucebox has at most {_MOST_LANES} lanes.", "Lower --parallel.")
    if spec not in ("auto", "none", "dflash", "dflash2"):
        raise UsageError(f"Lucebox cannot speculate by {spec}.", "Give a DFlash draft, and leave out --spec.")
    if draft:
        _check_draft(model, draft, spec, lanes)
    elif spec.startswith("dflash"):
        raise UsageError(f"Speculation by {spec} needs a draft.", "Give --draft FILE.")


def _check_draft(model: ModelFacts, draft: ModelFacts, spec: str, lanes: int) -> None:
    if draft.architecture not in _DRAFT_ARCHITECTURES:
        raise UsageError(
            f"Lucebox cannot load {draft.path.name} as a draft: its architecture is {draft.architecture}.",
            f"Drafts made for llama.cpp differ. Use one of Lucebox's: {', '.join(_DRAFT_ARCHITECTURES)}.",
        )
    if (lanes > 1 or spec == "dflash2") and not draft.has_tensor(_DFLASH2_TENSOR):
        raise UsageError(
            f"{draft.path.name} is not a DFlash2 draft, which several lanes and --spec dflash2 need.",
            "Use a DFlash2 draft, or --parallel 1 --spec dflash.",
        )
    if lanes > 1 and model.architecture != "qwen35":
        raise UsageError(
            f"Lucebox speculates in several lanes only on dense qwen35, and this model is {model.architecture}.",
            "Use --parallel 1, or --spec none.",
        )


def _choose_device(builder: PlanBuilder, flags: _Flags) -> None:
    settings = builder.settings
    if settings.device not in ("auto", "hip"):
        raise UsageError(f"Lucebox cannot run on {settings.device}.", "Give --device hip.")
    found = builder.choose_gpu("hip")
    if not builder.gpu:
        builder.warn("device-missing", "This machine shows no GPU for hip.", "See `onebit doctor`.")
    else:
        gpus.check_access(device_profile("hip"), builder.machine, builder.gpu.gpu)
        if len(found) > 1 and (settings.gpu or "HIP_VISIBLE_DEVICES" not in os.environ):
            number = builder.gpu.id.removeprefix(device_profile("hip").prefix)
            why = f"Shows the engine only {builder.gpu.description}, counting GPUs in PCI order."
            builder.env.set("HIP_VISIBLE_DEVICES", number, builder.source("gpu"), why)
    flags.set_if_known("--target-device", "hip:0", "The model runs on the chosen GPU.")
    if builder.draft:
        flags.set_if_known("--draft-device", "hip:0", "So does the draft.")


def _add_sizes(builder: PlanBuilder, flags: _Flags, limits: Limits, kv_type: str) -> None:
    context_source = builder.source("ctx_per_slot", "ctx_size")
    flags.set("--max-ctx", limits.ctx_per_slot, context_source, "The context of each lane.")
    if limits.slots > 1:
        flags.set(
            "--max-concurrency", limits.slots, builder.source("parallel"), "Lanes: requests served at once."
        )
        flags.set(
            "--kv-pool-tokens", limits.ctx_size, context_source, "Lanes times context, so it cannot run dry."
        )
    for name in ("--cache-type-k", "--cache-type-v"):
        flags.set(name, kv_type, builder.source("cache_type"), "Stated, since Lucebox would take q4_0.")
    flags.set_if_known(
        "--default-max-tokens", limits.ctx_per_slot, "It caps every answer, so it is the whole context."
    )


def _add_draft(builder: PlanBuilder, flags: _Flags, draft: ModelFacts) -> None:
    flags.set("--draft", draft.path, builder.source("draft"), "The draft.")
    if drafted := builder.settings.draft_max:
        why = f"One step verifies {drafted} drafted tokens and the one before them."
        flags.set("--draft-block-size", drafted + 1, builder.source("draft_max"), why)
    if draft.has_tensor(_DFLASH2_TENSOR):
        flags.set_if_known(
            "--draft-swa", _DRAFT_WINDOW, "The draft attends to a window, so its cost does not grow."
        )


def _add_passed(builder: PlanBuilder, flags: _Flags, variable_prefix: str) -> None:
    for source, words in builder.passed_through():
        for name, values in _grouped(words):
            if name != _SAMPLED_DRAFTS:
                flags.pass_through(name, values, source)
            elif builder.draft:
                why = "Whether sampled lanes speculate too. A build without it ignores it, as `onebit bench` shows."
                on = values == ("probabilistic",)
                builder.env.set(f"{variable_prefix}SAMPLED_VERIFY", "1" if on else "0", source, why)


def plan_lucebox(stack: Stack, strict: bool) -> Plan:
    settings = stack.settings
    record = store.get_engine(str(settings.engine))
    chosen = choose_models(replace(settings, mmproj="none"))
    builder = PlanBuilder(stack, record, chosen.model, chosen.draft)
    builder.check_settings(understood=("draft", "spec", "draft_max", "cache_type"))
    env = applied({name: value for layer in stack.layers for name, value in layer.env.items()}, os.environ)
    usage = read_usage(record.binary, env) if builder.check_binary(strict) else None
    lanes, kv_type = settings.parallel or 1, settings.cache_type or "q8_0"
    _check_files(builder, lanes)

    flags = _Flags(record.name, usage)
    flags.set_if_known(
        "--model-name", next(iter(settings.alias), chosen.name), "The name in the engine's answers."
    )
    flags.set_if_known("--no-cors", None, "Keeps web pages from reading the engine's own port.")
    _choose_device(builder, flags)
    rollback_steps = (settings.draft_max or _USUAL_WIDTH - 1) if chosen.draft else 0
    limits, memory = builder.size(lanes, kv_type, rollback_steps)
    _add_sizes(builder, flags, limits, kv_type)
    speculation = None
    if chosen.draft:
        _add_draft(builder, flags, chosen.draft)
        speculation = "draft-dflash2" if chosen.draft.has_tensor(_DFLASH2_TENSOR) else "draft-dflash"
    _add_passed(builder, flags, usage.variable_prefix if usage else "LUCE_")
    builder.reasons.append(Reason("MODEL", str(chosen.model.path), builder.source("model"), "The model."))
    builder.reasons += [reason for _, reason in flags.chosen.values()]
    words = [word for name, (values, _) in flags.chosen.items() for word in (name, *values)]
    return Plan(
        **builder.plan_fields(chosen.name),
        argv=(str(record.binary), str(chosen.model.path), *words),
        device="hip",
        mode="chat",
        limits=limits,
        memory=memory,
        speculation=speculation,
    )
