"""Layers of settings, and their merging. Every merged value knows which layer gave it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

from onebit.config import types, yamlfile
from onebit.config.files import PRIVATE, check_format
from onebit.config.schema import EITHER_OR, OPTIONS, Settings, option_name
from onebit.config.secrets import secrets_in
from onebit.errors import UsageError, did_you_mean

_SYNONYMS = {
    "np": "parallel",
    "slots": "parallel",
    "c": "ctx_size",
    "context": "ctx_size",
    "ngl": "gpu_layers",
}
_ALTERNATIVES = dict(EITHER_OR) | {second: first for first, second in EITHER_OR}


class Origin(Enum):
    DEFAULT = "default"
    ONEBIT = "onebit"
    """The planner's own choice."""
    DEVICE_PROFILE = "device profile"
    RULE = "rule"
    CONFIG = "config.yaml"
    PROFILE = "profile"
    COMMAND_LINE = "command line"
    DERIVED = ""
    """Worked out on the user's behalf, as by `tune` or from the library. It counts as given."""


@dataclass(frozen=True)
class Source:
    """Where a setting, a flag or a variable came from. As text, it is the label that `onebit plan` shows."""

    origin: Origin
    name: str = ""
    """Which profile or rule, or what it was derived by."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.origin.value, self.name)))


DEFAULT, ONEBIT, COMMAND_LINE = Source(Origin.DEFAULT), Source(Origin.ONEBIT), Source(Origin.COMMAND_LINE)


def derived(by: str) -> Source:
    return Source(Origin.DERIVED, by)


@dataclass(frozen=True)
class Layer:
    source: Source
    values: Mapping[str, Any]
    """Parsed values by setting. None takes back what weaker layers set."""

    @property
    def env(self) -> dict[str, str | None]:
        return {**(self.values.get("env") or {}), **dict.fromkeys(self.values.get("unset_env") or ())}

    @property
    def file_mode(self) -> int:
        return PRIVATE if secrets_in(self.values.get("args") or (), self.env) else 0o644


def displaced_by(key: str, value: Any) -> str | None:
    """The other half of an either-or pair, which giving this value takes back."""
    return None if value is None else _ALTERNATIVES.get(key)


@dataclass(frozen=True)
class Stack:
    """Layers, weakest first, and the name of the profile that they stand for."""

    layers: tuple[Layer, ...]
    profile: str | None = None

    @cached_property
    def given(self) -> dict[str, tuple[Any, Source]]:
        """Value and source by setting. The planner merges `args` and `env` itself, layer by layer."""
        given: dict[str, tuple[Any, Source]] = {}
        for layer in self.layers:
            for key, value in layer.values.items():
                if other := displaced_by(key, value):
                    given.pop(other, None)
                if value is None:
                    given.pop(key, None)
                elif key in ("ignore_rule", "model_dirs") and key in given:
                    given[key] = (tuple(dict.fromkeys(given[key][0] + value)), layer.source)
                else:
                    given[key] = (value, layer.source)
        return given

    @cached_property
    def settings(self) -> Settings:
        return Settings(**{key: value for key, (value, _) in self.given.items()}, given=frozenset(self.given))

    def source(self, key: str, otherwise: Source = DEFAULT) -> Source:
        return self.given[key][1] if key in self.given else otherwise

    def over(self, source: Source, **values: Any) -> "Stack":
        """This stack with one stronger layer, of values that are already parsed."""
        return Stack((*self.layers, Layer(source, values)), self.profile)

    def under(self, layer: Layer) -> "Stack":
        """This stack with one weakest layer, which replaces any from the same source."""
        return Stack((layer, *(each for each in self.layers if each.source != layer.source)), self.profile)


def read_value(key: str, raw: types.Raw, where: str, base: str) -> Any:
    try:
        return OPTIONS[key].type.read(raw, base)
    except ValueError as error:
        # What `env` and `args` hold may be secret.
        can_show = isinstance(raw, str) and key not in ("env", "args")
        shown = f"cannot be {str(raw)[:60]!r}" if can_show else "is not valid"
        raise UsageError(f"{where} {shown}.", f"Give {error}.") from None


def from_command_line(raw: Mapping[str, types.Raw], as_options: bool = True) -> Layer:
    try:
        base = os.getcwd()
    except FileNotFoundError:
        base = "/"
    values = {
        key: read_value(key, each, option_name(key) if as_options else key, base) for key, each in raw.items()
    }
    for pair in EITHER_OR:
        if all(key in values for key in pair):
            first, second = map(option_name, pair)
            raise UsageError(f"{first} and {second} are two ways to say one thing.", "Give one of them.")
    return Layer(COMMAND_LINE, values)


def normal_key(typed: str) -> str:
    return "_".join(typed.lower().replace("-", " ").split())


def known_key(typed: str, where: str = "") -> str:
    key = normal_key(typed)
    if key not in OPTIONS:
        guess = f"Did you mean {_SYNONYMS[key]}? " if key in _SYNONYMS else did_you_mean(key, OPTIONS)
        raise UsageError(
            f"{where}{typed[:60]!r} is not a setting.",
            f"{guess}`onebit config get` lists the settings; llama-server's own flags go under `args`.",
        )
    return key


def _is_negation(key: str) -> bool:
    """`no_self_check: true` says what `--no-self-check` does."""
    return key.startswith("no_") and key[3:] in OPTIONS and OPTIONS[key[3:]].type is types.SWITCH


def from_file(path: Path, source: Source = DEFAULT) -> Layer:
    return from_entries(yamlfile.read_entries(path), path, source)


def from_entries(entries: Iterable[yamlfile.Entry], path: Path, source: Source = DEFAULT) -> Layer:
    """Relative paths start from the file's own folder, so the file means the same from anywhere."""
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    # The format comes first: in a newer file, it is the reason for any unknown key.
    for entry in sorted(entries, key=lambda each: normal_key(each.key) != "format"):
        key, where = normal_key(entry.key), f"{path}, line {entry.line}: "
        if key == "format":
            check_format(entry.value if isinstance(entry.value, str) else "?", path)
            continue
        negated = _is_negation(key)
        key = key[3:] if negated else known_key(entry.key, where)
        other = displaced_by(key, entry.value)
        earlier = other if other and values.get(other) is not None else key
        if earlier in values:
            raise UsageError(
                f"{where}{key} repeats {earlier} of line {lines[earlier]}.", "Keep one of the two."
            )
        value = None if entry.value is None else read_value(key, entry.value, where + key, str(path.parent))
        if negated and value is not None:
            value = not value
        values[key], lines[key] = value, entry.line
    return Layer(source, values)
