"""The one launch of a shell script, or of a systemd unit."""

import re
import shlex
from pathlib import Path

from onebit.errors import UsageError
from onebit.manage.importers import shell
from onebit.manage.importers.commands import starts_a_server
from onebit.manage.importers.entries import USE_PID, Contents, ImportEntry, UnreadableError
from onebit.manage.importers.llama_swap import Macros

_CONTINUED = r"\\\n(?:[ \t]*[#;].*\n)*"
_UNIT_LINE = re.compile(rf"^[ \t]*(\w+)[ \t]*=[-+!]*((?:.*{_CONTINUED})*.*)", re.MULTILINE)
_BEYOND_A_UNITS_TEXT = re.compile(r"^(EnvironmentFile|UnsetEnvironment|Root\w+)")
_UNIT_SYNTAX = re.compile(r"%[^h]|\\[^\\\"']|\$(?!\{\w+\})|^@")


def _follow_unit(text: str, entry: ImportEntry) -> None:
    """Of systemd's specifiers and escapes, it follows %h, ${NAME} and escaped quotes."""
    for found in _UNIT_LINE.finditer(text):
        key, value = found[1], re.sub(_CONTINUED, " ", found[2]).strip()
        matters = key in ("ExecStart", "Environment", "WorkingDirectory")
        lexer = shlex.shlex(value if matters else "", posix=True)
        lexer.whitespace_split, lexer.commenters, lexer.escapedquotes = True, "", "\"'"
        try:
            if odd := (matters and _UNIT_SYNTAX.search(value)) or _BEYOND_A_UNITS_TEXT.match(key):
                raise ValueError(f"onebit does not follow `{odd[0]}`")
            words = [word.replace("%h", str(Path.home())) for word in lexer]
        except ValueError as error:
            line = text.count("\n", 0, found.start()) + 1
            raise UnreadableError(f"line {line}: {error}") from None
        if key == "ExecStart":
            entry.command = words
        elif key == "Environment":
            entry.env = entry.env | dict(word.partition("=")[::2] for word in words) if words else {}
        elif words:
            entry.folder, entry.folder_is_a_guess = Path(entry.locate(" ".join(words))), False
    macros = Macros(entry.env)
    entry.command = list(map(macros.expand, entry.command))


def read(text: str, path: Path) -> Contents:
    entry = ImportEntry([], [], path.parent)
    try:
        if re.match(r"(\s|[#;].*)*+\[(Unit|Service|Install)\]", text):
            if Path(f"{path}.d").exists():
                raise UnreadableError(f"the files in {path.name}.d may change it")
            _follow_unit(text, entry)
        elif text.startswith("#!") and not re.match(r".*\b(ba|da)?sh\b", text):
            raise UnreadableError("line 1: it is not for bash or sh")
        else:
            shell.follow(text, entry, starts_a_server, path)
    except UnreadableError as error:
        raise UsageError(f"{path} cannot be imported exactly: {str(error).rstrip('.')}.", USE_PID) from None
    return Contents("a launch script", [entry], has_the_public_address=True)
