"""Changing one key in the text of config.yaml or a profile, so that the other lines and the comments stay."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onebit.config import presets, yamlfile
from onebit.config.layers import displaced_by, from_command_line, from_entries, known_key, normal_key
from onebit.config.schema import OPTIONS
from onebit.errors import UsageError

KeyPath = tuple[str, ...]
"""A setting, and then the keys within its value."""
ABSENT: Any = object()
"""The value of a key that is not there. None is YAML's null, which takes back what a weaker layer set."""

_TYPED = Path("VALUE")
_INLINE_YAML = re.compile(r"\{.*\}|\[([^]]*,.*|[\"[].*|)\]", re.DOTALL)
"""A map or a list, but not `[::1]` or `[INST]`."""


def key_path(typed: str) -> KeyPath:
    """Reads `port`, `env.NAME` or `presets.NAME.defaults.FIELD`."""
    first, dot, rest = typed.partition(".")
    key = known_key(first)
    if not dot:
        return (key,)
    if key not in ("env", "presets"):
        raise UsageError(f"{key} has no keys within it.", f"Give {key} alone, and its whole value.")
    return (key, rest) if key == "env" else (key, *presets.key_path(rest))


def raw_value(keys: KeyPath, words: Sequence[str]) -> Any:
    """What a file would hold for the words of a command line."""
    key = keys[0]
    takes_lists = key in ("args", "presets") or (OPTIONS[key].type.repeats and len(keys) == 1)
    if len(words) > 1:
        if not takes_lists:
            raise UsageError(
                f"{'.'.join(keys)} takes one value.", "Put quotes around a value that holds spaces."
            )
        return list(words)
    if takes_lists and _INLINE_YAML.fullmatch(words[0].strip()):
        return yamlfile.parse(f"{key}: {words[0]}", _TYPED)[0].value
    return None if words[0] == "null" else words[0]


def value_at(tree: Any, keys: KeyPath) -> Any:
    for key in keys:
        tree = tree.get(key, ABSENT) if isinstance(tree, Mapping) else ABSENT
    return tree


def _with_leaf(tree: Any, keys: KeyPath, leaf: Any) -> Any:
    if not keys:
        return leaf
    if leaf is ABSENT and value_at(tree, keys) is ABSENT:
        return tree
    tree = tree if isinstance(tree, dict) else {}
    changed = tree | {keys[0]: _with_leaf(tree.get(keys[0]), keys[1:], leaf)}
    return {key: value for key, value in changed.items() if value is not ABSENT}


def changed_value(old: Any, keys: KeyPath, raw: Any) -> Any:
    """The setting's whole new value, parsed. Relative paths start from the current folder."""
    key = keys[0]
    if len(keys) > 1:
        raw = _with_leaf(yamlfile.parse(yamlfile.dump({key: old}), _TYPED)[0].value, keys[1:], raw)
    if raw is None or raw is ABSENT:
        return raw
    return from_command_line({key: raw}, as_options=False).values[key]


def _replaced(text: str, old: Sequence[yamlfile.Entry], at: int, indent: int, key: str, value: Any) -> str:
    """Writes the key in place of the `old` entries, or after line `at` if there are none."""
    lines, comments = text.removesuffix("\n").split("\n") if text else [], yamlfile.comments(text)
    for entry in reversed(old):
        at = entry.line - 1
        del lines[at : entry.last_line]
    if value is not ABSENT:
        kept = [each for line, each in comments.items() if any(e.line <= line <= e.last_line for e in old)]
        new = yamlfile.dump({key: value}).removesuffix("\n").split("\n")
        new = [new[0] + kept[0]] if len(new) == len(kept) == 1 else [*map(str.lstrip, kept), *new]
        lines[at:at] = [line and " " * indent + line for line in new]
    return "".join(f"{line}\n" for line in lines)


def _edits(text: str, old: Sequence[yamlfile.Entry], keys: KeyPath, value: Any) -> Iterator[str]:
    """Ways to write the value, from the fewest lines to the most. A key that is typed as a synonym needs more."""
    places = [(old, len(text.removesuffix("\n").split("\n")), 0)]
    for key in keys[1:]:
        if not old or not (inner := old[0].inner):
            break
        at, old = old[0].last_line, [entry for entry in inner if entry.key == key]
        places.append((old, at, inner[0].column))
    for depth, place in reversed(list(enumerate(places))):
        yield _replaced(text, *place, keys[depth], value_at(value, keys[1 : depth + 1]))


def with_value(text: str, path: Path, keys: KeyPath, value: Any) -> str:
    """`value` is the setting's whole parsed value, and `keys` say which part of it is new."""
    key, entries = keys[0], yamlfile.parse(text, path)
    same = (key, f"no_{key}", None if value is ABSENT else displaced_by(key, value))
    old = [entry for entry in entries if normal_key(entry.key) in same]
    expected = dict(from_entries([entry for entry in entries if entry not in old], path).values)
    if value is not ABSENT:
        expected[key] = value
    elif not old:
        return text
    for edited in _edits(text, old, keys, value):
        with suppress(UsageError):
            is_right = from_entries(yamlfile.parse(edited, path), path).values == expected
            if is_right and (len(keys) == 1 or yamlfile.anchors(edited) == yamlfile.anchors(text)):
                return edited
    raise UsageError(f"{path} is laid out in a way that onebit cannot edit safely.", "Edit it by hand.")
