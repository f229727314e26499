"""YAML as people type it. Every scalar stays text, so `off` and `11.50` mean what was typed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from onebit.config.files import read_text
from onebit.config.values import Quoted
from onebit.errors import UsageError

_MAX_DEPTH = 16
_MAX_MERGED_KEYS = 100_000
_TOO_DEEP = (f"nesting is deeper than the limit of {_MAX_DEPTH}", "Flatten it.")
_BEFORE_VALUE = re.compile(r"^[ \xa0]*(-\xa0+|[\w-]+\xa0*:\xa0*)?", re.MULTILINE)
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_LIKE_A_NUMBER_OR_SWITCH = re.compile(r"[+-]?[\d.]+(e[+-]?\d+)?|true|false|yes|no|on|off", re.IGNORECASE)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes `1e5` and `09` too, which are text to YAML but would be read back as numbers in a preset."""
        style = "'" if _LIKE_A_NUMBER_OR_SWITCH.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Quoted, _Dumper.represent_text)


@dataclass(frozen=True)
class Entry:
    """A key, its value, and the lines that the two take up (from 1, inclusive)."""

    key: str
    value: Any
    line: int
    last_line: int
    column: int = 0
    inner: tuple["Entry", ...] = ()
    """The entries of a value that is a map with a line for each key."""


def read_entries(path: Path) -> list[Entry]:
    return parse(read_text(path), path)


def load(path: Path) -> dict[str, Any]:
    return {entry.key: entry.value for entry in read_entries(path)}


def _with_plain_spaces(text: str) -> str:
    """Text copied from a web page has no-break spaces where YAML needs plain ones."""
    return _BEFORE_VALUE.sub(lambda found: found[0].replace("\xa0", " "), text)


def _tokens(text: str) -> Iterator[Any]:
    return iter(yaml.scan(_with_plain_spaces(text), Loader=_LOADER))


def anchors(text: str) -> set[str]:
    return {token.value for token in _tokens(text) if isinstance(token, yaml.AnchorToken)}


def comments(text: str) -> dict[int, str]:
    """By line number, each comment with the spaces before it. The text must parse."""
    token_ends: dict[int, int] = {}
    for token in _tokens(text):
        token_ends |= dict.fromkeys(range(token.start_mark.line, token.end_mark.line), len(text))
        token_ends[token.end_mark.line] = token.end_mark.column
    rests = {at + 1: line[token_ends.get(at, 0) :] for at, line in enumerate(text.split("\n"))}
    return {line: rest for line, rest in rests.items() if rest.lstrip().startswith("#")}


def parse(text: str, path: Path) -> list[Entry]:
    text = _with_plain_spaces(text)
    try:
        return _Reader(text, path).document()
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        at = min(marks[0] if marks else 0, len(lines) - 1)
        if "nesting" in str(error.problem):
            problem, hint = _TOO_DEEP
        elif "\t" in lines[at]:
            problem, hint = "a tab cannot indent YAML", "Replace the tab with spaces."
        else:
            problem = str(error.problem)
            hint = "Write `key: value`, and quote a value that holds `: `, `#` or a bracket."
        near = lines[at].strip().partition(":")[0][:40]
        raise UsageError(
            f"{path}, line {at + 1}{f' (at {near})' if near else ''}: {problem}.", hint
        ) from None
    except yaml.YAMLError:
        raise UsageError(f"{path} holds a control character.", "Save the file as plain UTF-8 text.") from None


class _Reader:
    """Builds values from parser events, so that limits apply before any work is done."""

    def __init__(self, text: str, path: Path) -> None:
        self._events: Iterator[Any] = iter(yaml.parse(text, Loader=_LOADER))
        self._path = path
        self._anchors: dict[str, Any] = {}
        self._last_line = self._merged_keys = 0
        self._last_mapping: tuple[Entry, ...] = ()

    def _error(self, event: Any, problem: str, hint: str) -> UsageError:
        return UsageError(f"{self._path}, line {event.start_mark.line + 1}: {problem}.", hint)

    def document(self) -> list[Entry]:
        entries: list[Entry] | None = None
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent) or getattr(event, "value", None) == "":
                continue
            if entries is not None:
                raise self._error(event, "a second document starts here", "Remove the `---` above it.")
            if not isinstance(event, yaml.MappingStartEvent):
                raise self._error(event, "expected `key: value` lines", "Put a space after each colon.")
            entries = self._mapping(1)
        return entries or []

    def _mapping(self, depth: int) -> list[Entry]:
        entries: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text", "Put quotes around it.")
            key, (line, column) = event.value, self._start(event)
            if key in entries:
                problem = f"{key} is set again, after line {entries[key].line}"
                raise self._error(event, problem, "Keep one of the two.")
            self._last_line = line
            value = self._value(start := next(self._events), depth)
            if key == "<<" and not event.style:
                for name, each in self._to_merge(event, value):
                    merged.setdefault(name, Entry(name, each, line, self._last_line, column))
            else:
                is_block = isinstance(start, yaml.MappingStartEvent) and not start.flow_style
                inner = self._last_mapping if is_block else ()
                entries[key] = Entry(key, value, line, self._last_line, column, inner)
        self._note_end(event)
        return [*entries.values(), *(each for name, each in merged.items() if name not in entries)]

    def _to_merge(self, event: Any, value: Any) -> Iterator[tuple[str, Any]]:
        for base in value if isinstance(value, list) else [value]:
            if not isinstance(base, dict):
                raise self._error(event, "`<<` takes a map, or a list of maps", "Write it as `<<: *anchor`.")
            self._merged_keys += len(base) + 1
            if self._merged_keys > _MAX_MERGED_KEYS:
                raise self._error(
                    event, f"`<<` merges over the limit of {_MAX_MERGED_KEYS:,} keys", "Merge less."
                )
            yield from base.items()

    def _value(self, event: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise self._error(event, *_TOO_DEEP)
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} names no anchor", "Put quotes around the value.")
            self._note_end(event)
            return self._anchors[event.anchor]
        if isinstance(event, yaml.MappingStartEvent):
            self._last_mapping = tuple(self._mapping(depth + 1))
            value = {entry.key: entry.value for entry in self._last_mapping}
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
            self._note_end(item)
        else:
            plain = None if event.value in _NULLS else event.value
            value = Quoted(event.value) if event.style else plain
            self._note_end(event)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    @staticmethod
    def _start(event: Any) -> tuple[int, int]:
        return event.start_mark.line + 1, event.start_mark.column

    def _note_end(self, event: Any) -> None:
        """Note where the text of a value ends. The end of a block has no text of its own."""
        start, end = event.start_mark, event.end_mark
        if (start.line, start.column) != (end.line, end.column):
            self._last_line = end.line + (1 if end.column else 0)


def dump(values: dict[str, Any]) -> str:
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
    # Unescaped, these three would be read back as line ends.
    return yaml.dump(
        plain,
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=not re.search(r"\\x85|\\u202[89]", repr(plain)),
        width=10**6,
    )
