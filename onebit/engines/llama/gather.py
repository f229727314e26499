"""Gathering the facts that the pure planner needs, and resolving `--device auto`."""

import configparser
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from onebit.builds.store import current_engine
from onebit.config import folders
from onebit.config.devices import device_profile
from onebit.config.files import read_text
from onebit.config.layers import Stack, derived
from onebit.engines.llama.devices import NotBuiltError, find_devices
from onebit.engines.llama.planning.apply_rules import RuleRefusalError
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import flags_of
from onebit.engines.llama.planning.planner import plan
from onebit.engines.llama.planning.request import lift, requested_flags
from onebit.errors import EngineError, NotNowError, OnebitError, UsageError
from onebit.host.machine import Machine, read_machine, sysroot
from onebit.models import library, shortlist
from onebit.models.chosen import Chooser, Chosen, choose_models
from onebit.models.facts import ModelFacts
from onebit.models.gguf import TEMPLATE_KEYS, read_header
from onebit.models.modelfile import SAMPLING_OPTIONS, Modelfile
from onebit.plan.values import Notice, Plan

_CONFIG_FILE = "llama.cpp/config.ini"
_LONGEST_TEMPLATE = 1 << 20
_AUTO_ORDER = ("vulkan", "hip")
_FLAG_OF_OPTION = {
    "temperature": "--temp",
    "num_predict": "-n",
    "num_keep": "--keep",
    "seed": "-s",
    "typical_p": "--typical",
    "mirostat_tau": "--mirostat-ent",
    "mirostat_eta": "--mirostat-lr",
}
T = TypeVar("T")


def plan_model(stack: Stack, strict: bool = True, choose: Chooser = choose_models) -> Plan:
    """Strict is for a start. Otherwise a missing engine, GPU or worker is a warning.

    It plans from the headers that `choose` gives, whose files need not be on this machine.
    """
    stack, machine = lift(stack), read_machine()
    chosen = choose(stack.settings)
    listed = shortlist.of_file(chosen.model.path)
    stack = stack.under(listed.layer) if listed else stack
    settings = stack.settings
    model = _with_extra_shards(chosen.model, stack)
    cautions = [Notice(*each) for each in chosen.cautions]

    def on(device: str, why: str, strictly: bool, *notices: Notice) -> Plan:
        profile = device_profile(device)
        found = find_devices(stack, profile, machine, strictly)
        facts = Facts(
            name=chosen.name,
            stack=stack,
            device=profile,
            device_why=why,
            engine=found.engine,
            machine=machine,
            model=model,
            accelerators=(*found.workers, *found.local.gpus),
            may_choose_gpus=found.local.may_choose,
            other_gpus=found.local.others,
            draft=chosen.draft,
            projector=chosen.projector,
            inherited=dict(os.environ),
            libhsa=found.libhsa,
            user_config=user_config(found.env),
            system_config=system_config(),
            kept_cache_dir=folders.cache_dir() / "slots" if settings.keep_cache else None,
            notices=(*cautions, *notices, *found.notices),
            gathered_at=time.monotonic(),
        )
        return plan(facts)

    made = first_that_works(stack, machine, strict, on)
    made = replace(made, chat_template=_template_source(made))
    if listed:
        typed = settings.model or settings.default_model or ""
        short_names = library.short_names(listed, model.path, typed, settings.model_dirs)
        made = replace(made, file_names=(*made.file_names, *short_names))
    return _with_modelfile(made, chosen.modelfile) if chosen.modelfile else made


def _template_source(made: Plan) -> str:
    flags = flags_of(made.argv)
    if file := flags.text("--chat-template-file"):
        with suppress(OSError), Path(file).open(errors="replace") as opened:
            return opened.read(_LONGEST_TEMPLATE)
    return flags.text("--chat-template") or "".join(
        str(made.model.metadata.get(key, "")) for key in TEMPLATE_KEYS
    )


def _with_modelfile(made: Plan, modelfile: Modelfile) -> Plan:
    """Its parameters go into requests, where they would win over a flag. So those that have one are left out."""
    flags, given = flags_of(made.argv), modelfile.options
    flag_of = {key: _FLAG_OF_OPTION.get(key, "--" + key.replace("_", "-")) for key in SAMPLING_OPTIONS}
    options = {key: value for key, value in given.items() if key in flag_of and not flags.get(flag_of[key])}
    warnings = made.warnings
    if for_loading := ", ".join(key for key in given if key not in flag_of):
        message = f"The Modelfile's {for_loading} is for loading, and does not apply."
        warnings += (Notice("ollama-modelfile", message, "Use onebit's options, such as --ctx-per-slot."),)
    return replace(made, modelfile=replace(modelfile, options=options), warnings=warnings)


def plan_from_headers(
    stack: Stack, name: str, model: ModelFacts, projector: ModelFacts | None = None
) -> Plan:
    """How llama-server would run a model whose files need not be here. Raises `RefusedError` for a misfit."""
    return plan_model(stack, strict=False, choose=lambda _: Chosen(name, model, projector=projector))


def _with_extra_shards(model: ModelFacts, stack: Stack) -> ModelFacts:
    """--shard, or --ple, names further files of the model, which may lie anywhere."""
    paths = [Path(each) for each in requested_flags(stack, None).text("--shard").split(",") if each]
    if not paths:
        return model
    tensors = {each.name: each for each in model.tensors}
    tensors |= {each.name: each for path in paths for each in read_header(path).tensors}
    return replace(model, tensors=tuple(tensors.values()))


def replan(old: Plan) -> Plan:
    """Asks the same binary for the numbers that the same GPUs have now."""
    stack, passed = old.stack, requested_flags(old.stack, None)
    same = {"device": old.device} if old.settings.device == "auto" else {}
    addresses = [each.gpu and each.gpu.pci for each in old.accelerators if not each.worker]
    if addresses and all(addresses) and not (passed.get("--device") or passed.get("-mg")):
        same["gpu"] = ",".join(map(str, addresses))
    model = {"model": str(old.model.path), "alias": old.aliases, "llama_server": str(old.engine.path)}
    made = plan_model(stack.over(stack.source("model"), **model).over(derived("auto"), **same))
    return replace(made, modelfile=old.modelfile)


def first_that_works(
    stack: Stack, machine: Machine, strict: bool, on: Callable[[str, str, bool, *tuple[Notice, ...]], T]
) -> T:
    """Calls `on(device, why, strict, *notices)` for the device that was asked for, or for each that `auto` tries.

    A model that does not fit the GPU is refused with what would fit; it never moves to the CPU unasked.
    """
    settings = stack.settings
    if settings.device != "auto":
        return on(settings.device, f"The {settings.device} device, as asked.", strict)
    obstacles: dict[str, OnebitError] = {}
    for device in _AUTO_ORDER:
        why = f"{device} is the first of vulkan, hip and cpu that works here. {_passed_over(obstacles)}"
        try:
            return on(device, why.strip(), True)
        except (EngineError, NotNowError, RuleRefusalError) as error:
            obstacles[device] = error
    if isinstance(obstacles["vulkan"], NotBuiltError) and _worth_building(machine, stack):
        return on("vulkan", "This machine has a GPU, and vulkan is the first choice.", strict)
    if settings.gpu:
        raise next((e for e in obstacles.values() if not isinstance(e, NotBuiltError)), obstacles["vulkan"])
    has_no_gpu = not machine.gpus and all(isinstance(error, NotBuiltError) for error in obstacles.values())
    why = "This machine shows no GPU." if has_no_gpu else _passed_over(obstacles)
    notices = []
    if not settings.rpc:
        hint = "See `onebit doctor`; --device cpu silences this."
        notices.append(Notice("cpu-only", f"RUNNING ON THE CPU. {why}", hint))
    late = [error for error in obstacles.values() if isinstance(error, NotNowError)]
    if late and machine.gpus:
        notices.append(Notice("gpu-not-up", late[0].message, late[0].hint))
    return on("cpu", why, strict, *notices)


def device_to_build(stack: Stack) -> str | None:
    """The device whose engine a start would lack, whatever the model."""
    stack, machine = lift(stack), read_machine()
    if stack.settings.engine or stack.settings.llama_server:
        return None
    try:
        first_that_works(
            stack,
            machine,
            True,
            lambda device, *_: find_devices(stack, device_profile(device), machine, True),
        )
    except OnebitError as error:
        return error.device if isinstance(error, NotBuiltError) else None
    return None


def _passed_over(obstacles: dict[str, OnebitError]) -> str:
    return " ".join(f"Not {device}: {error.message}" for device, error in obstacles.items())


def _worth_building(machine: Machine, stack: Stack) -> bool:
    """Whether `auto` means Vulkan although it has no engine: before the first build, or for a snapshot."""
    usable = any(gpu.render_access is not False for gpu in machine.gpus)
    is_snapshot = bool(os.environ.get("ONEBIT_SYSROOT"))
    return usable and (not current_engine("cpu") or is_snapshot or bool(stack.settings.gpu))


def user_config(env: Mapping[str, str]) -> Path | None:
    """The user's own config.ini for llama.cpp, if there is one."""
    path = Path(env.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / _CONFIG_FILE
    return path if os.path.exists(path) else None


def system_config() -> dict[str, Path]:
    """Gives each key that the machine's file sets for every model. Unlike the user's, it cannot be hidden."""
    path = sysroot() / "etc" / _CONFIG_FILE
    if not os.path.exists(path):
        return {}
    parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
    try:
        parser.read_string("\n".join(["[default]", *map(str.strip, read_text(path).split("\n"))]))
    except configparser.Error:
        raise UsageError(f"{path}, which the engine reads, is no INI file.", "Mend or remove it.") from None
    return {key: path for name in ("default", "*") if name in parser for key in parser[name]}
