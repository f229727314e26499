"""llama-swap's `filters` as presets."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from onebit.config.presets import PRESETS, TEMPLATE_ARGUMENTS
from onebit.importers.entries import UNKNOWN, Difference, ImportEntry

_Place = tuple[str, ...]
"""A request field, or one argument of the chat template."""
_Rules = dict[_Place, tuple[str, Any]]
"""For each place, the part of a preset that it goes in, and its value."""
_STRIPPED = ("force", None)


def _places(name: str, value: Any) -> Iterator[tuple[_Place, Any]]:
    """Raises ValueError for what a preset cannot hold. In llama-swap a dot leads into a map."""
    outer, dot, inner = name.partition(".")
    if unknown := UNKNOWN.search(repr(value)):
        raise ValueError(f"a value for {unknown[0][:60]}")
    if dot and (outer != TEMPLATE_ARGUMENTS or "." in inner):
        raise ValueError("the whole field, not a part of it")
    if name == TEMPLATE_ARGUMENTS and value is None:
        raise ValueError("each argument by its name")
    typed = {"force": {outer: {inner: value} if dot else value}}
    for field, read in PRESETS.read({"its": typed}, "")["its"]["force"].items():
        if field == TEMPLATE_ARGUMENTS:
            yield from (((field, argument), each) for argument, each in read.items())
        else:
            yield (field,), read


def _after(before: _Rules, fields: Mapping[str, Any], changes: list[Difference]) -> _Rules:
    """A name that ends in `?` is set only where neither the client nor an earlier filter has set it."""
    rules = dict(before)
    for name, typed in fields.items():
        try:
            for place, value in _places(name.removesuffix("?"), typed):
                if not name.endswith("?") or rules.get(place) == _STRIPPED:
                    rules[place] = ("force", value)
                else:
                    rules.setdefault(place, ("defaults", value))
        except ValueError as error:
            changes.append(Difference(f"filters: {name[:60]}", f"Left out. A preset would need: {error}."))
    return rules


def _preset(rules: _Rules) -> dict[str, Any]:
    preset: dict[str, Any] = {}
    for (*outer, name), (part, value) in rules.items():
        fields = preset.setdefault(part, {})
        (fields.setdefault(outer[0], {}) if outer else fields)[name] = deepcopy(value)
    return preset


def add_presets(
    entry: ImportEntry,
    stripped: list[str],
    for_all: Mapping[str, Any],
    by_name: Mapping[str, Mapping[str, Any]],
) -> None:
    """llama-swap strips fields, then sets those for every name, then those for the name that was asked for."""
    common = _after(_after({}, dict.fromkeys(stripped), entry.changes), for_all, entry.changes)
    own = {name: _after(common, fields, entry.changes) for name, fields in by_name.items()}
    # A preset under the main name would hold for the aliases too, unless each has its own.
    plain_names = entry.names if common or entry.names[0] in own else []
    if rules := dict.fromkeys(plain_names, common) | own:
        entry.settings["presets"] = {name: _preset(each) for name, each in rules.items()}
