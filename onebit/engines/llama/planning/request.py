"""What the user asked for, as flags: settings, pass-through arguments and LLAMA_ARG_* given with --env."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onebit.config import values
from onebit.config.devices import device_profile
from onebit.config.layers import Layer, Stack, read_value
from onebit.config.schema import DEVICES, OPTIONS
from onebit.engines.llama.planning.flag_table import BUILT_IN, FlagTable
from onebit.engines.llama.planning.flags import Flag, Flags, flag, parse
from onebit.engines.llama.planning.settings_table import LIFTED_FLAGS, PLAIN_FLAGS, flags_decided_by
from onebit.engines.llama.planning.spelling import as_load_mode
from onebit.errors import UsageError

_PULL = "Fetch models with `onebit pull`, and give them as MODEL or --draft."
_KEYS = "Use onebit's --api-key-file or ONEBIT_API_KEY."
_OWNED = {
    "--host": "Give --host to onebit, before `--`.",
    "--port": "Give --port to onebit, before `--`.",
    "--api-prefix": "Put a reverse proxy in front of onebit for a prefix.",
    "--slots": "onebit's watchdog reads /slots, so leave it on.",
    **dict.fromkeys(("--api-key", "--api-key-file"), _KEYS),
    **dict.fromkeys(("--ssl-key-file", "--ssl-cert-file"), "Put a reverse proxy in front of onebit for TLS."),
    **dict.fromkeys(("-hf", "-hft", "-hfd", "-mu", "-dr"), _PULL),
    **dict.fromkeys(("--models-dir", "--models-preset"), "Serve several models with --profile or --all."),
    **dict.fromkeys(
        ("--help", "--version", "--list-devices"), "Run the binary in `onebit engine path` itself."
    ),
}


def variable_as_words(name: str, value: str, engine: FlagTable | None) -> list[str] | None:
    """The arguments that a LLAMA_ARG_* variable stands for; None for any other variable."""
    for variable, on in ((name, True), (name.replace("LLAMA_ARG_NO_", "LLAMA_ARG_"), False)):
        if spec := BUILT_IN.for_variable(variable) or (engine and engine.for_variable(variable)):
            if spec.arity:
                return [spec.names[0], value]
            return list((spec.names if on and not values.is_off(value) else spec.negatives)[:1])
    return None


def _passed(layer: Layer, engine: FlagTable | None) -> list[Flag]:
    """Variables come first, since a flag beats its variable."""
    if layer.env.get("LLAMA_API_KEY"):
        raise UsageError(f"LLAMA_API_KEY in {layer.source} would lock onebit out of its own engine.", _KEYS)
    words: list[str] = []
    for name, value in layer.env.items():
        if value is not None:
            words += variable_as_words(name, value, engine) or ()
    flags = parse([*words, *(layer.values.get("args") or ())], layer.source, engine)
    for each in flags:
        if each.key in _OWNED and (each.key, each.on) != ("--slots", True):
            message = f"{each.spelling} in {layer.source} cannot be passed to the engine: onebit owns it."
            raise UsageError(message, _OWNED[each.key])
    return as_load_mode(flags)


def _device_of(ids: str) -> str | None:
    """HRX is tried first, so that its rules hold whenever one of the devices is its own."""
    names = ids.lower().split(",")
    return next(
        (d for d in DEVICES if any(n.startswith(device_profile(d).prefix.lower()) for n in names)), None
    )


def lift(stack: Stack) -> Stack:
    """Make settings of the passed-through flags that onebit itself acts on."""

    def lifted(layer: Layer) -> Iterator[tuple[str, Any]]:
        for each in Flags(_passed(layer, None)):
            if (each.key, each.value) == ("--sleep-idle-seconds", "-1"):
                yield "idle_unload", 0.0
            elif key := LIFTED_FLAGS.get(each.key):
                yield key, read_value(key, each.value, each.spelling, os.curdir) if each.values else True
            elif (each.key, each.on) == ("--mmproj-auto", False):
                yield "mmproj", "none"
            elif each.key == "--device" and (device := _device_of(each.value)):
                yield "device", device

    layers = (Layer(each.source, {**each.values, **dict(lifted(each))}) for each in stack.layers)
    return replace(stack, layers=tuple(layers))


def requested_flags(stack: Stack, engine: FlagTable | None) -> Flags:
    """Within a layer, `args` beat settings."""
    flags = Flags()
    for layer in stack.layers:
        for key, value in layer.values.items():
            for name in flags_decided_by(key):
                is_plain = PLAIN_FLAGS.get(name) == key
                if is_plain and value is not None:
                    flags.set(flag(name, value, layer.source, OPTIONS[key].help))
                elif is_plain or value is not None:
                    flags.remove(name)
        for each in _passed(layer, engine):
            flags.set(each)
    for key in LIFTED_FLAGS:
        flags.remove(key)
    return flags
