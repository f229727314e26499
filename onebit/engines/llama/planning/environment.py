"""The variables that onebit sets and unsets for llama-server."""

import os
from collections.abc import Mapping
from pathlib import Path

from onebit.config import secrets
from onebit.config.layers import ONEBIT, Origin, Source, Stack, derived
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flag_table import FlagTable
from onebit.engines.llama.planning.request import variable_as_words
from onebit.host.rocm import LIBHSA_VARIABLE, USUAL_FOLDER
from onebit.plan.environment import EnvironmentChanges
from onebit.plan.values import Notice

# Split on commas only, with nothing trimmed, so every source's entries are merged and tidied.
_MERGED_VARIABLES = ("GGML_HRX_DISABLE_DISPATCH",)


class Environment(EnvironmentChanges):
    def __init__(self, stack: Stack, inherited: Mapping[str, str], engine: FlagTable | None) -> None:
        super().__init__(inherited)
        why = "Stops the engine from burying an abort under gdb's output."
        self.set("GGML_NO_BACKTRACE", "1", ONEBIT, why)
        for name in (secrets.VARIABLE, "LLAMA_API_KEY"):
            if name in inherited:
                self.set(name, None, ONEBIT, "onebit checks keys itself; the engine's socket is private.")
        for name in sorted(name for name in inherited if name.startswith("LLAMA_ARG_")):
            self.set(name, None, ONEBIT, "It would change the engine's settings behind the plan's back.")
        for layer in stack.layers:
            for name, value in layer.env.items():
                self._set_from_layer(name, value, layer.source, engine)
        for name, entry in self.entries.items():
            if name.startswith("LLAMA_ARG_") and entry.source == ONEBIT:
                message = f"The exported {name} is dropped, because it would bypass the plan."
                hint = f"To use it, give --env {name}=VALUE."
                self.notices.append(Notice("dropped-variable", message, hint))

    def _set_from_layer(self, name: str, value: str | None, source: Source, engine: FlagTable | None) -> None:
        if value is None:
            self.set(name, None, source, "Hidden from the engine as asked.")
        elif name in _MERGED_VARIABLES:
            self.merge(name, value, source, "Merged with the inherited value.")
        elif variable_as_words(name, value, engine) is None:
            self.set(name, value, source, "Set as asked.")
        elif name in self.inherited:
            self.set(name, None, source, "Given to the engine as a flag instead.")

    def hide_config_file(self, path: Path) -> None:
        """Does nothing if the settings give XDG_CONFIG_HOME themselves."""
        if "XDG_CONFIG_HOME" in self.entries:
            return
        why = f"Hides {path}, which would change the engine's settings behind the plan's back."
        self.set("XDG_CONFIG_HOME", os.devnull, ONEBIT, why)
        folders = f"{path.parent.parent}:{self.get('XDG_CONFIG_DIRS') or '/etc/xdg'}"
        self.set("XDG_CONFIG_DIRS", folders, ONEBIT, "Lets Vulkan's loader find your drivers all the same.")
        message = f"{path} is hidden from the engine, because it would bypass the plan."
        self.notices.append(
            Notice("engine-config-file", message, "Put its settings under `args` in a profile.")
        )

    def point_to_libhsa(self, found: Path | None) -> None:
        """A value that the user gave or exported wins."""
        why = "HRX needs TheRock's HSA runtime; with the distribution's copy it finds no device."
        if LIBHSA_VARIABLE in self.entries:
            return
        if exported := self.inherited.get(LIBHSA_VARIABLE):
            self.set(LIBHSA_VARIABLE, exported, derived("environment"), why)
        elif found:
            self.set(LIBHSA_VARIABLE, str(found), Source(Origin.DEVICE_PROFILE), why)
        else:
            hint = f"Install TheRock under {USUAL_FOLDER}, or give --env {LIBHSA_VARIABLE}=PATH."
            self.notices.append(Notice("no-libhsa", f"TheRock's libhsa was not found. {why}", hint))


def environment_for(facts: Facts) -> Environment:
    env = Environment(facts.stack, facts.inherited, facts.engine.flag_table)
    env.drop_harmful(facts.rules, facts.stack, facts.gpu.gfx if facts.gpu else None)
    if facts.user_config:
        env.hide_config_file(facts.user_config)
    if facts.device.name == "hrx":
        env.point_to_libhsa(facts.libhsa)
    return env
