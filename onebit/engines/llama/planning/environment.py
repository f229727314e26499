"""The engine's environment: what onebit sets and unsets on top of what it inherited."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from onebit.config import secrets
from onebit.config.devices import Rule
from onebit.config.layers import ONEBIT, Origin, Source, Stack, derived
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.request import variable_as_words
from onebit.engines.llama.planning.vocabulary import Vocabulary
from onebit.host.rocm import LIBHSA_VARIABLE, USUAL_FOLDER, can_run, overridden_gfx
from onebit.plan.values import Notice, Reason

# Split on commas only, with nothing trimmed, so every source's entries are merged and tidied.
_LISTS = ("GGML_HRX_DISABLE_DISPATCH",)


def harmful_exports(
    rules: Iterable[Rule], stack: Stack, inherited: Mapping[str, str], gfx: str | None
) -> Iterator[tuple[Reason, Notice]]:
    """The exported variables that must not reach the engine. What the settings give or hide is left to them."""
    override = overridden_gfx(inherited)
    is_unfit = bool(override and gfx and not can_run(gfx, override))
    for rule in rules:
        name, _, harmful = (rule.drop_exported or "").partition("=")
        is_set = name in inherited and harmful in ("", inherited[name].strip())
        is_asked_for = rule.id in stack.settings.ignore_rule or any(name in each.env for each in stack.layers)
        if is_set and not is_asked_for and rule.when.unfit_gfx_override in (None, is_unfit):
            message, hint = (
                f"The exported {name} is dropped. {rule.why}",
                f"To use it, give --env {name}=VALUE.",
            )
            yield Reason(name, None, Source(Origin.RULE, rule.id), rule.why), Notice(rule.id, message, hint)


class Environment:
    def __init__(self, stack: Stack, inherited: Mapping[str, str], engine: Vocabulary | None) -> None:
        self.inherited = inherited
        self.entries: dict[str, Reason] = {}
        self.notices: list[Notice] = []
        self.set(
            "GGML_NO_BACKTRACE", "1", ONEBIT, "Stops the engine from burying an abort under gdb's output."
        )
        for name in (secrets.VARIABLE, "LLAMA_API_KEY"):
            if name in inherited:
                self.set(name, None, ONEBIT, "onebit checks keys itself; the engine's socket is private.")
        for name in sorted(name for name in inherited if name.startswith("LLAMA_ARG_")):
            self.set(name, None, ONEBIT, "It would change the engine's settings behind the plan's back.")
        for layer in stack.layers:
            for name, value in layer.env.items():
                self._given(name, value, layer.source, engine)
        for name, entry in self.entries.items():
            if name.startswith("LLAMA_ARG_") and entry.source == ONEBIT:
                message = f"The exported {name} is dropped, because it would bypass the plan."
                self.notices.append(
                    Notice("dropped-variable", message, f"To use it, give --env {name}=VALUE.")
                )

    def _given(self, name: str, value: str | None, source: Source, engine: Vocabulary | None) -> None:
        if value is None:
            self.set(name, None, source, "Hidden from the engine as asked.")
        elif name in _LISTS:
            self.merge(name, value, source, "Merged with the inherited value.")
        elif variable_as_words(name, value, engine) is None:
            self.set(name, value, source, "Set as asked.")
        elif name in self.inherited:
            self.set(name, None, source, "Given to the engine as a flag instead.")

    def get(self, name: str) -> str | None:
        return self.entries[name].value if name in self.entries else self.inherited.get(name)

    def set(self, name: str, value: str | None, source: Source, why: str) -> None:
        self.entries[name] = Reason(name, value, source, why)

    def merge(self, name: str, items: str, source: Source, why: str) -> None:
        merged = (item.strip() for item in f"{self.get(name) or ''},{items}".split(","))
        self.set(name, ",".join(dict.fromkeys(filter(None, merged))), source, why)

    def drop_harmful(self, rules: Iterable[Rule], stack: Stack, gfx: str | None) -> None:
        for reason, notice in harmful_exports(rules, stack, self.inherited, gfx):
            self.entries[reason.target] = reason
            self.notices.append(notice)

    def hide_config_file(self, path: Path) -> None:
        """A folder that the settings give wins."""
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

    @property
    def changes(self) -> dict[str, str | None]:
        return {name: entry.value for name, entry in self.entries.items()}


def environment_for(facts: Facts) -> Environment:
    env = Environment(facts.stack, facts.inherited, facts.engine.vocabulary)
    env.drop_harmful(facts.rules, facts.stack, facts.gpu.gfx if facts.gpu else None)
    if facts.user_config:
        env.hide_config_file(facts.user_config)
    if facts.device.name == "hrx":
        env.point_to_libhsa(facts.libhsa)
    return env
