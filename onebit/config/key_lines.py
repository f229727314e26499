"""Reading a file of API keys as users type it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onebit.config.files import read_text
from onebit.errors import UsageError

_LONGEST_LINE = 4096
_COMMENT = r"(?:[#;]|//(?=\s|$))"
_VARIABLE = r"(?:export\s+)?[A-Z_]*KEY[A-Z0-9_]*"
_LINE = re.compile(
    rf"(?:-\s+)?(?P<admin>(?i:admin):\s+)?(?:(?P<label>[\w.-]{{1,40}}):\s+)?(?:{_VARIABLE} ?=(?!=) ?)?(?:Bearer\s+)?"
    r"""(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<bare>.*?\S))"""
    rf"(?:\s+{_COMMENT}\s*(?P<comment>.*))?"
)
_IN_DOUBT = re.compile(rf"[\s,]|:$|^(?:{_COMMENT}|\[|(?i:admin):|{_VARIABLE}=$|[\W_]+$)")
"""A list, a heading, or what is left of a line whose key has been taken out."""
_WORD = re.compile(r"[^\W\d_]{1,20}")
"""A comment that can be a name. Anything more might be an old key."""


@dataclass(frozen=True, repr=False)
class KeyLine:
    text: str
    where: str
    secret: str
    name: str
    is_admin: bool


def checked_secret(secret: str, where: str) -> str:
    if not (secret and secret.isascii() and secret.isprintable()):
        raise UsageError(
            f"{where}: the key is empty, or holds a character that HTTP cannot carry.",
            "Use printable ASCII only.",
        )
    return secret


def _read_line(line: str, where: str) -> KeyLine:
    found = _LINE.fullmatch(line)
    assert found
    if _IN_DOUBT.search(bare := found["bare"] or ""):
        raise UsageError(
            f"{where}: this does not look like one key.",
            "Put one key on each line, and # before any other words. If it is one key, put it in quotes.",
        )
    secret = checked_secret((bare or found["double"] or found["single"] or "").strip(), where)
    name = found["label"] or (word[0] if (word := _WORD.fullmatch(found["comment"] or "")) else "")
    return KeyLine(line, where, secret, name, bool(found["admin"]))


def read_key_lines(path: Path, problems: list[UsageError]) -> Iterator[KeyLine]:
    """A line that cannot be read is a problem, and no key."""
    lines = [(number, text.strip()) for number, text in enumerate(read_text(path).split("\n"), 1)]
    if not (lines := [(number, text) for number, text in lines if text and not re.match(_COMMENT, text)]):
        raise UsageError(f"{path} holds no key.", "Put one key on each line.")
    for number, text in lines:
        try:
            if len(text) > _LONGEST_LINE:
                raise UsageError(
                    f"{path}, line {number} is over {_LONGEST_LINE} characters.", "Is it the right file?"
                )
            yield _read_line(text, f"{path}, line {number}")
        except UsageError as error:
            problems.append(error)
