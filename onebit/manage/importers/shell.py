"""What bash would launch for a straight-line script. Nothing is run, and what is not certain is refused."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from onebit.config.secrets import names_a_key
from onebit.manage.importers.entries import ASSIGNMENT, ImportEntry, UnreadableError

_NAME = r"[A-Za-z_]\w*+"
_DIRNAME = r'\$\(dirname (?:\$0|"\$0"|"\$\{BASH_SOURCE\[0\]\}")\)'
_DEFAULT = rf"""(?:[^'"\\$`{{}}()~\n]|\${_NAME}|\$\{{{_NAME}\}})*+"""
_EXPANSION = (
    rf"\$(?:{_NAME}|[1-9@!])|\$\{{(?:{_NAME}|[1-9])(?:\[@\]|:[-+]{_DEFAULT})?\}}"
    rf'|{_DIRNAME}|\$\(cd "{_DIRNAME}" && pwd\)'
)
# A line may go on only beside a blank, where that cannot join two halves of a name.
_DOUBLE_QUOTED = rf'"(?:\\[^\n]|(?<=\s)\\\n|\\\n(?=\s)|{_EXPANSION}|[^"\\$`])*+"'
_PIECE = rf"""'[^']*+'|{_DOUBLE_QUOTED}|\\[^\n]|{_EXPANSION}|~|[^ \t\n'"\\$`;&|()<>~]++"""
_TOKEN = re.compile(
    r"(?P<blank>(?:\\\n)*+[ \t](?:[ \t]|\\\n)*+|\\\n(?=\n|\Z)|#[^\n]*+)"
    rf"|(?P<redirect>\d*+>&\d(?=[\s;&|])|(?:\d*+>>?|&>>?|\d*+<)[ \t]*+(?!#)(?:{_PIECE})++(?![<>]))"
    r"|(?P<operator>&&|\|\| *(?:true|exit(?: \d+)?) *[;\n]|[\n;]|&(?!>)|\|(?![|&]))"
    rf"|(?P<word>{_NAME}\+?=\(|\)(?=[\s;])|(?:{_PIECE})++)",
    re.ASCII,
)
_PARAMETER = re.compile(r"\$\{?(\w+)(?:(?::([-+])(.*))?\})?", re.ASCII)
_BASHS_OWN = re.compile(
    r"_|IFS|CDPATH|(OLD)?PWD|BASH\w*|SHELL\w*|SHLVL|POSIXLY_CORRECT|(E?U|PP)ID|GROUPS|S?RANDOM|SECONDS|EPOCH\w+"
    r"|LINENO|HOSTNAME|(HOST|MACH|OS)TYPE|OPT(IND|ERR)|HISTCMD|DIRSTACK|FUNCNAME|PIPESTATUS|PS\d|TERM"
)
_NOTHING = re.compile(r"(?:\s|\\\n|#.*)*+")
_SAFE_OPTIONS = re.compile(r"set( -[eux]+| -[eux]*o (pipefail|errexit|nounset))+")
_WITHOUT_EFFECT = ("echo", "mkdir", "sleep", "pkill", "killall", "tee", "wait", "disown")
_CONTROL_FLOW = ("if", "case", "for", "while", "until", "[", "[[", "test", "read", "source", ".", "eval")
_INHERITED = ("HOME", "USER", "PATH", "LD_LIBRARY_PATH")
_MOST_TEXT = 1 << 20


def _not_followed(text: str) -> UnreadableError:
    """What comes after `=` or `:` is not shown, since it may be a key."""
    return UnreadableError(f"onebit does not follow `{re.split('[=:]', text.strip())[0][:40]}` there")


class _Shell:
    """The variables and the folder of a script, up to its launch."""

    def __init__(self, entry: ImportEntry, script: Path | None) -> None:
        self._entry, self._script = entry, script
        self._inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._variables = self._inherited | entry.env
        self._exported = set(self._variables)
        self._arrays: dict[str, list[str]] = {}
        self._size = 0

    def _counted(self, text: str) -> str:
        self._size += len(text) + 1
        if self._size > _MOST_TEXT:
            raise UnreadableError(f"its values grow past the limit of {_MOST_TEXT >> 20} MiB")
        return text

    def _value(self, typed: str) -> str:
        if typed.startswith("$(") and self._script:
            return str(self._script.parent)
        if (
            not (found := _PARAMETER.fullmatch(typed))
            or _BASHS_OWN.fullmatch(found[1])
            or found[1] in self._arrays
        ):
            raise _not_followed(typed)
        name, operator, default = found.groups()
        if names_a_key(name) and operator != "+":
            return f"${{{name}}}"
        if name not in self._variables and name not in _INHERITED:
            if not operator:
                raise UnreadableError(f"the value of ${name[:60]} is not known")
            self._entry.note(f"${name}", "Taken to be empty, as when the script is given nothing.")
        value = self._counted(self._variables.get(name, ""))
        return self._in_quotes(default) if operator == ("+" if value else "-") else value

    def _in_quotes(self, text: str) -> str:
        def replaced(found: re.Match[str]) -> str:
            return self._value(found[0]) if found[0][0] == "$" else found[0][1].strip("\n")

        return re.sub(rf'\\[\\"$`\n]|{_EXPANSION}', replaced, text, flags=re.ASCII)

    def _expand(self, typed: str, split: bool = True) -> list[str]:
        """Without `split` it is an assignment's value, in which blanks and patterns mean nothing."""
        words: list[list[str]] = [[]]
        for found in re.finditer(_PIECE, typed, re.ASCII):
            piece = found[0]
            if piece == "~":
                if found.start() or typed[1:2] not in ("", "/"):
                    raise _not_followed("~")
                words[-1].append(self._value("$HOME"))
            elif piece[0] == '"':
                words[-1].append(self._in_quotes(piece[1:-1]))
            elif piece[0] in "'\\":
                words[-1].append(piece[1:-1] if piece[0] == "'" else piece[1])
            else:
                text = self._value(piece) if piece[0] == "$" else piece
                # `export` expands braces, though a plain assignment does not.
                if pattern := (piece[0] != "$" and re.search("{", text)) or (
                    split and re.search("[*?[]", text)
                ):
                    raise UnreadableError(f"onebit does not follow `{pattern[0]}` outside quotes")
                first, *others = re.split("[ \t\n]+", text) if split else [text]
                words[-1] += [first] if first else []
                words += [[each] if each else [] for each in others]
        return ["".join(pieces) for pieces in words if pieces]

    def _words(self, typed: list[str]) -> Iterator[str]:
        for word in typed:
            if word in ("$@", '"$@"'):
                self._entry.note("$@", "Taken to be empty, as when the script is given nothing.")
            elif (array := re.fullmatch(r'"\$\{(\w+)\[@\]\}"', word)) and array[1] in self._arrays:
                yield from map(self._counted, self._arrays[array[1]])
            else:
                yield from self._expand(word)

    def _assigned(self, typed: str) -> dict[str, str]:
        """Reads NAME=VALUE or NAME+=VALUE."""
        found = ASSIGNMENT.fullmatch(typed)
        if not found or _BASHS_OWN.fullmatch(found[1]) or found[1] in self._arrays:
            raise _not_followed(typed)
        before = self._counted(self._variables.get(found[1], "")) if found[2] else ""
        return {found[1]: before + "".join(self._expand(found[3], split=False))}

    def changes_state(self, words: list[str]) -> bool:
        """Carries out an assignment, `export`, `cd` or `set`. False for any other command."""
        program, *rest = words
        name, entry = program.rstrip("+=("), self._entry
        if program.endswith("=("):
            if rest[-1:] != [")"] or name in self._variables or _BASHS_OWN.fullmatch(name):
                raise _not_followed(name)
            before = map(self._counted, self._arrays.get(name, ()) if "+" in program else ())
            self._arrays[name] = [*before, *self._words(rest[:-1])]
        elif all(map(ASSIGNMENT.fullmatch, words)):
            for word in words:
                self._variables |= self._assigned(word)
        elif program == "export" and not any("+=" in word for word in rest):
            # All are expanded before any is set.
            for assigned in [
                self._assigned(word) for word in rest if not re.fullmatch(_NAME, word, re.ASCII)
            ]:
                self._variables |= assigned
            self._exported.update(word.partition("=")[0] for word in rest)
        elif program == "cd" and len(target := list(self._words(rest))) == 1 and target[0][:1] not in "-":
            folder = os.path.abspath(entry.folder / target[0])
            if not (os.path.isdir(entry.folder / target[0]) and os.path.isdir(folder)):
                raise UnreadableError("`cd` names a folder that is not there")
            entry.folder, entry.folder_is_a_guess = Path(folder), False
        else:
            return bool(_SAFE_OPTIONS.fullmatch(" ".join(words)))
        return True

    def launch(self, words: list[str]) -> list[str]:
        at = next(at for at, word in enumerate(words) if not ASSIGNMENT.fullmatch(word))
        command = list(self._words(words[at:]))
        for assigned in map(self._assigned, words[:at]):
            self._variables |= assigned
            self._exported.update(assigned)
        changed = {
            name: value for name, value in self._variables.items() if self._inherited.get(name) != value
        }
        self._entry.env = {name: value for name, value in changed.items() if name in self._exported}
        return command


def _next_command(text: str, at: int) -> tuple[list[str], str, int]:
    """Gives its words as they are typed, the operator that ends it, and where the next one starts."""
    words, in_array = list[str](), False
    while token := _TOKEN.match(text, at):
        opens, closes = token.lastgroup == "word" and token[0].endswith("=("), token[0] == ")"
        is_syntax = token.lastgroup in ("redirect", "operator") and token[0] != "\n"
        if (opens and words) or (closes and not in_array) or (is_syntax and in_array):
            break
        at, in_array = token.end(), opens or (in_array and not closes)
        if token.lastgroup == "word":
            words.append(token[0])
        elif token.lastgroup == "operator" and not in_array:
            return words, token[0], at
    if words and words[0] in _CONTROL_FLOW:
        raise _not_followed(words[0])
    if text[at : at + 1] in "'\"":
        raise UnreadableError("a quote or bracket is not closed, or holds a `$` that onebit does not follow")
    raise _not_followed(token[0][-1] if token else text[at : at + 2])


def follow(
    text: str, entry: ImportEntry, is_launch: Callable[[list[str]], bool], script: Path | None
) -> None:
    """Sets the entry's command, folder and variables to those of the one launch of a script."""
    shell, command, text, at = _Shell(entry, script), list[str](), f"{text}\n", 0
    try:
        while (start := at) < len(text):
            words, operator, at = _next_command(text, at)
            has_effect = bool(words) and words[0] not in _WITHOUT_EFFECT
            if has_effect and command:
                raise UnreadableError("onebit reads one launch, and more follows it")
            if has_effect and not shell.changes_state(words):
                command = [] if words[0] in _CONTROL_FLOW else shell.launch(words)
                if not command or ASSIGNMENT.match(command[0]) or not is_launch(command):
                    raise _not_followed(words[0])
            # Only a change of state is sure to succeed, and it would be lost in the background or in a pipe.
            is_unsure = not command and (operator in ("&", "|") or (operator == "&&" and not has_effect))
            dangles = operator in ("|", "&&") and _NOTHING.fullmatch(text, at)
            if is_unsure or dangles or (operator != "\n" and not words):
                raise _not_followed(operator)
    except UnreadableError as error:
        line = text.count("\n", 0, start) + 1
        raise UnreadableError(f"line {line}: {error}") from None
    if not command:
        raise UnreadableError("it has no line that starts llama-server")
    entry.command = command
