"""Reading a shell script's text: its simple commands, and the words that they expand to. Nothing is run."""

import os
import re
from collections.abc import Iterator, Mapping

from onebit.config.secrets import names_a_key
from onebit.errors import UsageError
from onebit.manage.importers.entries import LONGEST_COMMAND

Variables = Mapping[str, list[str]]
"""Each holds its elements. A plain variable has one."""

_SUBSTITUTION = r"""\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`"""
_EXPANSION = rf"""{_SUBSTITUTION}|\$\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}}|\$(?:\w+|[@*#?!$])"""
_QUOTED = rf'''"(?:\\.|{_EXPANSION}|[^"\\])*+"'''
_PIECE = re.compile(rf"""'[^']*+'|{_QUOTED}|\\.|{_EXPANSION}|[^\s'"\\$`;&|()<>]++|\$(?![({{])""", re.DOTALL)
_IN_QUOTES = re.compile(rf"""\\[\\"$`\n]|{_EXPANSION}""", re.DOTALL)
_TOKEN = re.compile(
    r"(?P<blank>(?:[^\S\n]|\\[^\S\n]*+\n)++|#[^\n]*+)"
    r"""|(?P<heredoc><<-?\s*+['"\\]?(?P<end>\w+)['"]?)"""
    r"|(?P<redirect>\d*[<>]{1,3}&?|&>>?)"
    r"|(?P<operator>;;|&&|\|\||[\n;&|()])"
    rf"|(?P<word>(?:(?!\\[^\S\n]*+\n)(?:{_PIECE.pattern}))++)",
    re.DOTALL,
)
_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(\[[@*]\])?(?::?([-=+?])(.*))?\}|\$(\w+|[@*])", re.DOTALL)
_OWN_FOLDER = re.compile(r"dirname.*(\$\{?0|BASH_SOURCE)", re.DOTALL)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.ASCII | re.DOTALL)


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    """Gives words, as they are typed, and operators. Redirections and here-documents are left out."""
    at, ends, is_target = 0, list[str](), False
    while at < len(text):
        token = _TOKEN.match(text, at)
        if not token:
            line = text.count("\n", 0, at) + 1
            raise UsageError(
                f"Line {line} of the script has a quote or bracket that is not closed.", "Close it."
            )
        at, kind = token.end(), str(token.lastgroup)
        if kind == "heredoc":
            ends.append(token["end"])
        elif kind in ("word", "operator") and not (is_target and kind == "word"):
            yield kind, token[0]
        if kind != "blank":
            is_target = kind == "redirect"
        while ends and token[0] == "\n":
            last = re.compile(rf"^\t*{ends.pop(0)}$", re.MULTILINE).search(text, at)
            at = last.end() if last else len(text)


def commands(text: str) -> Iterator[tuple[list[str], str]]:
    """Gives the words of each command and the operator that ends it. An array is `NAME=`, `(` and its elements."""
    words: list[str] = []
    in_array = False
    for kind, token in _tokens(text):
        if kind == "word":
            words.append(token)
        elif in_array and token != ")":
            continue
        elif token == "(" and words and words[-1].endswith("=") and ASSIGNMENT.fullmatch(words[-1]):
            words.append(token)
            in_array = True
        else:
            yield words, ";" if in_array else token
            words, in_array = [], False
    yield words, "\n"


class Expander:
    """What cannot be known without running something becomes `${NAME}`, and so does a secret."""

    def __init__(self, variables: Variables, script_folder: str) -> None:
        self._variables, self._script_folder = variables, script_folder

    def _elements(self, expansion: str) -> list[str]:
        if expansion.startswith(("$(", "`")):
            if _OWN_FOLDER.search(expansion[:300]):
                return [self._script_folder + ("/.." * expansion.count("/.."))]
            named = re.match(r"\W*(?:which|command -v) ([\w.-]+)", expansion)
            return [named[1] if named else "${...}"]
        parameter = _PARAMETER.fullmatch(expansion)
        if not parameter:
            return ["${...}"]
        name, every, operator, other = parameter[1] or parameter[5], parameter[2], parameter[3], parameter[4]
        held = None if names_a_key(name) else self._variables.get(name)
        if name in "@*":
            return []
        if operator == "+":
            return self.words(other) if held and any(held) else []
        if operator in ("-", "=") and not (held and any(held)) and not names_a_key(name):
            return [self.text(other)]
        return [f"${{{name}}}"] if held is None else held if every else held[:1]

    def _in_quotes(self, text: str) -> list[str]:
        if re.fullmatch(r"\$\{\w+\[@\]\}|\$\{?@\}?", text):
            return self._elements(text)
        size = 0

        def replaced(found: re.Match[str]) -> str:
            nonlocal size
            value = found[0][1:].strip("\n") if found[0][0] == "\\" else " ".join(self._elements(found[0]))
            _check_size(size := size + len(value))
            return value

        return [_IN_QUOTES.sub(replaced, text)]

    def words(self, typed: str, split: bool = True) -> list[str]:
        words: list[str | None] = [None]
        size = 0
        for piece in re.findall(rf"{_PIECE.pattern}|.", typed, re.DOTALL):
            if piece[0] == '"':
                parts: list[str | None] = [*self._in_quotes(piece[1:-1])]
            elif piece[0] in "$`" and len(piece) > 1:
                value = " ".join(self._elements(piece))
                parts = (
                    [each or None for each in re.split(r"\s+(?![^${}]{0,30}\})", value)] if split else [value]
                )
            else:
                parts = [piece[1:-1] if piece[0] == "'" else piece.removeprefix("\\")]
            _check_size(size := size + sum(len(each or "") + 1 for each in parts))
            if parts and parts[0] is not None:
                words[-1] = (words[-1] or "") + parts[0]
            words += parts[1:]
        found = [each for each in words if each is not None]
        return [os.path.expanduser(found[0]), *found[1:]] if typed.startswith("~/") else found

    def text(self, typed: str) -> str:
        return " ".join(self.words(typed, split=False))


def _check_size(size: int) -> None:
    if size > LONGEST_COMMAND:
        raise UsageError(
            f"A value in the script grows past the limit of {LONGEST_COMMAND >> 10} KiB.", "Shorten it."
        )
