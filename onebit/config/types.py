"""The kinds of value that a setting can have: how each is read, and how JSON Schema describes it."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from onebit.config import values

_DRAFT_KINDS = ("auto", "draft", "mtp", "dflash", "dflash2", "dspark", "lilicorr", "eagle")
NGRAM_KINDS = ("ngram", "ngram-mod")
Raw = str | list[Any] | dict[str, Any]
"""What YAML or the command line gives: text, or lists and maps of text."""


@dataclass(frozen=True)
class ValueType:
    metavar: str
    read: Callable[[Raw, str], Any]
    """Takes the raw value and the folder that relative paths start from. Raises ValueError."""
    schema: Mapping[str, Any]
    repeats: bool = False
    choices: tuple[str, ...] = ()


_TEXT = {"type": "string"}
_NUMBER = {"type": ["number", "string"]}
_SCALAR = {"type": ["string", "number", "boolean"]}


def _text(raw: object) -> str:
    if not isinstance(raw, str):
        raise ValueError("a single value; put it in quotes if it holds brackets or a colon")
    if "\0" in raw:
        raise ValueError("text without a NUL character")
    return raw


def scalar(metavar: str, parse: Callable[[str], Any], schema: Mapping[str, Any] = _NUMBER) -> ValueType:
    return ValueType(metavar, lambda raw, _: parse(_text(raw)), schema)


def count(least: int = 1, most: int = 2**31 - 1) -> ValueType:
    return scalar("N", lambda text: values.count(text, least, most))


def choice(*words: str, **synonyms: str) -> ValueType:
    def read(raw: Raw, _: str) -> str:
        word = _text(raw).strip().lower()
        word = synonyms.get(word, word)
        if word not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return word

    # An editor's YAML 1.1 parser reads `off` as false.
    truths = [True, False] if "on" in words else []
    return ValueType("|".join(words), read, {"enum": [*words, *synonyms, *truths]}, choices=words)


def several(item: ValueType, commas: bool = True) -> ValueType:
    def read(raw: Raw, base: str) -> tuple[Any, ...]:
        if isinstance(raw, dict):
            raise ValueError("a value or a list")
        texts = [_text(each) for each in (raw if isinstance(raw, list) else [raw])]
        parts = [part.strip() for text in texts for part in (text.split(",") if commas else [text])]
        return tuple(dict.fromkeys(item.read(part, base) for part in parts if part))

    schema = {"anyOf": [item.schema, {"type": "array", "items": item.schema}]}
    return ValueType(item.metavar, read, schema, repeats=True)


def word(metavar: str) -> ValueType:
    def parse(text: str) -> str:
        if not text.strip() or not text.strip().isprintable():
            raise ValueError("a name on one line")
        return text.strip()

    return scalar(metavar, parse, _SCALAR)


def words(metavar: str) -> ValueType:
    """One text with commas, which a file may also give as a list."""
    listed = several(word(metavar))

    def read(raw: Raw, base: str) -> str:
        return str(word(metavar).read(",".join(listed.read(raw, base)), base))

    return ValueType(metavar, read, listed.schema)


def _model(raw: Raw, base: str) -> str:
    """A path where the text plainly is one; else a name, for the library to look up."""
    text = _text(raw)
    path = values.path(text, base)
    plain_path = text.startswith(("/", "~", "./", "../"))
    return path if plain_path or os.path.isfile(path) or os.path.islink(path) else text.strip()


def _model_or_none(raw: Raw, base: str) -> str:
    return "none" if values.is_off(_text(raw)) else _model(raw, base)


def _program(raw: Raw, base: str) -> str:
    text = _text(raw)
    path = values.path(text, base)
    if "/" not in text and not os.path.exists(path):
        return os.path.abspath(shutil.which(text) or path)
    return path


def _split(line: str) -> list[str]:
    lexer = shlex.shlex(line.replace("\\\n", " "), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "\xa0"
    return list(lexer)


def _args(raw: Raw, _: str) -> tuple[str, ...]:
    if isinstance(raw, dict):
        raise ValueError("a list, or one shell-style string")
    try:
        words = raw if isinstance(raw, list) else _split(raw)
    except ValueError:
        raise ValueError("a shell-style string in which every quote is closed") from None
    return tuple(os.path.expanduser(w) if _text(w).startswith("~/") else w for w in words)


def variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII):
        raise ValueError("variable names made of letters, digits and underscores")
    return text


def _env(raw: Raw, _: str) -> dict[str, str | None]:
    if isinstance(raw, dict):
        return {variable_name(name): None if value is None else _text(value) for name, value in raw.items()}
    pairs = [_text(each).partition("=") for each in (raw if isinstance(raw, list) else [raw])]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("NAME=VALUE")
    return {variable_name(name): value for name, _, value in pairs}


def _layers(text: str) -> str:
    spelled = text.strip().lower()
    if spelled in ("all", "-1"):
        return "all"
    return spelled if spelled == "auto" else str(values.count(text, 0, 9999))


def _positive_seconds(text: str) -> float:
    if not (seconds := values.seconds(text)):
        raise ValueError("a time above zero, such as 30, 90s or 5m")
    return seconds


_ONE_SPEC = choice(
    "auto", "none", *NGRAM_KINDS, *_DRAFT_KINDS[1:], off="none", eagle3="eagle", **{"ngram-simple": "ngram"}
)


def _read_spec(raw: Raw, base: str) -> str:
    """Gives one word, or `DRAFT,NGRAM`."""
    words = several(_ONE_SPEC).read(raw, base)
    if len(words) == 1:
        return str(words[0])
    for pair in product(_DRAFT_KINDS, NGRAM_KINDS):
        if set(pair) == set(words):
            return ",".join(pair)
    raise ValueError("one kind, or a kind of draft and a kind of n-gram, such as mtp,ngram-mod")


def ignores_draft(spec: str) -> bool:
    """Whether a draft file is left unused. `ngram-mod` runs beside one, and `ngram` in its place."""
    return spec in ("none", "ngram")


SWITCH = scalar("", values.truth, {"type": ["boolean", "string"]})
TEXT = scalar("TEXT", str.strip, _SCALAR)
SECONDS = scalar("SECONDS", values.seconds, _SCALAR)
POSITIVE_SECONDS = scalar("SECONDS", _positive_seconds)
MEMORY = scalar("SIZE", values.mebibytes, _SCALAR)
CACHE_RAM = scalar("SIZE", lambda text: -1 if text.strip() == "-1" else values.mebibytes(text), _SCALAR)
LAYERS = scalar("N|all|auto", _layers)
PATH = ValueType("PATH", lambda raw, base: values.path(_text(raw), base), _TEXT)
PROGRAM = ValueType("PATH", _program, _TEXT)
MODEL = ValueType("MODEL", _model, _TEXT)
MODEL_OR_NONE = ValueType("FILE|none", _model_or_none, _SCALAR)
ARGS = ValueType("ARGS", _args, {"anyOf": [_TEXT, {"type": "array", "items": _SCALAR}]})
ENV = ValueType(
    "NAME=VALUE",
    _env,
    {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean", "null"]}},
    repeats=True,
)
SPEC = ValueType(
    _ONE_SPEC.metavar,
    _read_spec,
    {
        "anyOf": [
            _ONE_SPEC.schema,
            {"type": "string", "pattern": ","},
            {"type": "array", "items": _ONE_SPEC.schema},
        ]
    },
    choices=_ONE_SPEC.choices,
)
