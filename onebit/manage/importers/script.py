"""Finding the llama-server lines of a launch script, or of a systemd unit, with the variables that they use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from onebit.errors import UsageError
from onebit.manage.importers import shell
from onebit.manage.importers.commands import shell_line, starts_a_server
from onebit.manage.importers.entries import LONGEST_COMMAND, UNKNOWN, Contents, Difference, ImportEntry

_DECLARES = ("export", "local", "readonly", "declare")
_KEYWORDS = ("then", "do", "{", "!", "time")
_UNIT_LINES = {"ExecStart": "", "Environment": "export ", "EnvironmentFile": ". ", "WorkingDirectory": "cd "}
_VARIABLE = re.compile(r"\$\{?(\w+)")
_QUOTED_NAME = re.compile(r'^"(\w+)=')
"""A unit may quote a whole assignment."""
_LABEL = re.compile(r"\w[\w.:-]*")
_MOST_VARIABLES = 500
_MOST_LISTED_FILES = 10
_DEEPEST = 32
_MOST_WAYS = 100
_MOST_STEPS = 200_000
_TOO_MANY_WAYS = "The script has too many ways through it."
_ONLY_COMMANDS = "Copy its llama-server lines to a file of their own, and import that."


@dataclass
class _State:
    """What is known at one point of one way through the script."""

    folder: Path
    variables: dict[str, list[str]]
    exported: set[str] = field(default_factory=set)
    doubtful: set[str] = field(default_factory=set)
    """Variables that an `if` sets. Which of its branches runs is not known."""
    choices: dict[str, str] = field(default_factory=dict)
    """For each word that a `case` has looked at, the value that it has on this way."""

    def copy(self) -> "_State":
        return replace(
            self, variables=dict(self.variables), exported=set(self.exported), doubtful=set(self.doubtful)
        )


@dataclass
class _Block:
    keyword: str
    before: list[_State]
    subject: str = ""
    """The word that a `case` looks at."""
    branches: list[list[_State]] = field(default_factory=list)
    """How each branch that has been read so far ended."""


class _Reader:
    """Each branch of a `case` is one more way through the script, since such a branch usually picks a model."""

    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        self._path = path
        known = {name: [environment[name]] for name in ("HOME", "USER") if name in environment}
        self._states = [_State(path.parent, known | {"PWD": [str(path.parent)]})]
        self._blocks: list[_Block] = []
        self._patterns: list[str] | None = None
        """Those of the `case` branch that is about to start. None where no branch can start."""
        self._seen: set[str] = set()
        self._unread: dict[str, None] = {}
        """The files that the script has sourced so far."""
        self._steps = 0
        self._surely_runs = True
        """False on the rest of a line after `&&` or `||`."""
        self.contents = Contents("a launch script", has_the_public_address=True)

    def take(self, words: list[str], ended_by: str) -> None:
        while words and words[0] in (*_KEYWORDS, "if", "elif", "else", "fi", "esac"):
            self._keyword(words.pop(0))
        if words and words[0] == "case":
            self._open("case", "".join(words[1:2]).strip('"'))
            self._patterns, words = [], words[3:]
        if self._patterns is not None:
            self._patterns += words
            if ended_by == ")":
                self._start_branch(self._patterns)
            return
        if (
            words
            and words[0] == "exit"
            and self._blocks
            and ended_by in ("\n", ";", ";;")
            and self._surely_runs
        ):
            self._states = []
        for state in self._states if words else ():
            self._count(len(words))
            self._run(state, words)
        self._surely_runs = ended_by not in ("&&", "||") and (self._surely_runs or ended_by == "\n")
        if ended_by == ";;" and self._blocks:
            self._blocks[-1].branches.append(self._states)
            self._states, self._patterns = [], []

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise UsageError(_TOO_MANY_WAYS, _ONLY_COMMANDS)

    def _copies(self, states: list[_State]) -> list[_State]:
        self._count(sum(1 + len(each.variables) // 16 for each in states))
        return [each.copy() for each in states]

    def _open(self, keyword: str, subject: str = "") -> None:
        if len(self._blocks) == _DEEPEST:
            raise UsageError(f"The script nests deeper than the limit of {_DEEPEST}.", "Flatten it.")
        self._blocks.append(_Block(keyword, self._states, subject))
        self._states = self._copies(self._states) if keyword == "if" else []

    def _start_branch(self, patterns: list[str]) -> None:
        """A way that has passed a `case` on the same word follows its choice. Any other takes every named branch."""
        block, self._patterns = self._blocks[-1], None
        self._count(len(block.before) * len(patterns))
        plain = [each.strip("\"'") for each in patterns]
        following = [
            state
            for state in block.before
            if block.subject in state.choices and {"*", state.choices[block.subject]}.intersection(plain)
        ]
        block.before = [state for state in block.before if all(state is not each for each in following)]
        undecided = self._copies([state for state in block.before if block.subject not in state.choices])
        if label := max((each for each in plain if _LABEL.fullmatch(each)), key=len, default=None):
            for state in undecided:
                state.choices = state.choices | {block.subject: label}
        self._states = [*following, *undecided]

    def _keyword(self, word: str) -> None:
        block = self._blocks[-1] if self._blocks else None
        if word == "if":
            self._open(word)
        elif block and block.keyword == "if" and word in ("elif", "else"):
            block.branches.append(self._states)
            self._states = self._copies(block.before)
        elif block and (block.keyword, word) == ("if", "fi"):
            self._states = _after_if(self._blocks.pop(), self._states)
        elif block and (block.keyword, word) == ("case", "esac"):
            self._states, self._patterns = _after_case(self._blocks.pop(), self._states), None

    def _assign(self, state: _State, name: str, adds: bool, elements: list[str], typed: list[str]) -> None:
        state.variables[name] = [*state.variables.get(name, ()), *elements] if adds else elements
        if (
            len(state.variables) > _MOST_VARIABLES
            or sum(len(e) + 1 for e in state.variables[name]) > LONGEST_COMMAND
        ):
            raise UsageError("The script's variables are too many or too long.", _ONLY_COMMANDS)
        self._count(len(state.variables[name]) + sum(map(len, state.variables[name])) // 256)
        if state.doubtful.intersection(_VARIABLE.findall(" ".join(typed))):
            state.doubtful.add(name)
        elif not adds:
            state.doubtful.discard(name)

    def _run(self, state: _State, typed: list[str]) -> None:
        expander = shell.Expander(state.variables, str(self._path.parent))
        declares = typed[0] in _DECLARES
        exports = typed[0] == "export"
        words = (
            [each for each in typed[1:] if not each.startswith("-")]
            if declares and "(" not in typed
            else typed
        )
        if "(" in typed and (array := shell.ASSIGNMENT.fullmatch(typed[(at := typed.index("(")) - 1])):
            elements = [word for each in typed[at + 1 :] for word in expander.words(each)]
            self._assign(state, array[1], bool(array[2]), elements, typed)
        elif declares or all(map(shell.ASSIGNMENT.fullmatch, words)):
            for word in words:
                if found := shell.ASSIGNMENT.fullmatch(_QUOTED_NAME.sub(r'\1="', word)):
                    earlier = state.variables.get(found[1], [""])[:1] if found[2] else []
                    self._assign(
                        state, found[1], False, ["".join([*earlier, expander.text(found[3])])], [word]
                    )
                if exports:
                    state.exported.add(found[1] if found else word)
        elif words[0] == ":":
            for name, default in re.findall(r"\$\{(\w+):?=([^{}]*)\}", " ".join(words)):
                state.variables.setdefault(name, [expander.text(default)])
        else:
            self._command(state, [word for each in words for word in expander.words(each)], typed)

    def _command(self, state: _State, command: list[str], typed: list[str]) -> None:
        self._count(len(command))
        if len(command) == 2 and command[0] == "cd" and not UNKNOWN.search(command[1]):
            state.folder /= command[1]
        if command[:1] in (["source"], ["."]) and len(command) > 1:
            self._unread[command[1]] = None
        if not starts_a_server(command):
            return
        env = {name: " ".join(value) for name, value in state.variables.items() if name in state.exported}
        if (identity := repr((command, env))) not in self._seen:
            self._seen.add(identity)
            why = "An `if` sets it, and nothing is run here. Check the value that the profile got."
            used = state.exported.union(_VARIABLE.findall(" ".join(typed)))
            changes = [Difference(f"${name}", why) for name in sorted(state.doubtful & used)]
            why = "Not read. Add the variables that the engine needs from it to the profile's `env`."
            changes += [Difference(file[-60:], why) for file in islice(self._unread, _MOST_LISTED_FILES)]
            # The numbers of a menu are no names.
            label = "-".join(each for each in state.choices.values() if not each.isdigit()) or None
            self.contents.add(ImportEntry([], command, state.folder, env, changes=changes, label=label))


def _after_if(block: _Block, last: list[_State]) -> list[_State]:
    """A variable keeps its value from before. One that had none takes that of the first branch that sets it."""
    for branch in (*block.branches, last):
        for state, changed in zip(block.before, branch, strict=False):
            for name, value in changed.variables.items():
                if state.variables.get(name) != value:
                    state.doubtful.add(name)
                    state.variables.setdefault(name, value)
            state.exported |= changed.exported
    return block.before


def _after_case(block: _Block, last: list[_State]) -> list[_State]:
    """Branches that read the script's options, such as `--port)`, pick no model and leave the defaults."""
    ended = [state for branch in (*block.branches, last) for state in branch]
    if not any(block.subject in state.choices for state in ended):
        return block.before
    ways = [*ended, *(state for state in block.before if block.subject in state.choices)]
    if len(ways) > _MOST_WAYS:
        raise UsageError(_TOO_MANY_WAYS, _ONLY_COMMANDS)
    return ways


def _unit_as_script(text: str) -> str:
    lines = re.findall(r"^(\w+)=[-@+!]*((?:.*\\\n)*.*)", text, re.MULTILINE)
    lines.sort(key=lambda line: line[0] == "ExecStart")
    return "\n".join(
        _UNIT_LINES[key] + value.replace("%h", "${HOME}") for key, value in lines if key in _UNIT_LINES
    )


def read(text: str, path: Path, environment: Mapping[str, str]) -> Contents:
    reader = _Reader(path, environment)
    is_unit = text.lstrip().startswith(("[Unit]", "[Service]")) or path.suffix == ".service"
    try:
        for words, ended_by in shell.commands(_unit_as_script(text) if is_unit else text):
            reader.take(words, ended_by)
    except UsageError as error:
        raise UsageError(f"{path}: {error.message}", error.hint) from None
    return reader.contents


def out_of_shell(entry: ImportEntry, environment: Mapping[str, str]) -> ImportEntry:
    """Reads the LINE of `sh -c LINE` as a script, since it may set variables or change folder first."""
    before, line = shell_line(entry.command)
    try:
        (inner,) = read(line, entry.folder / "-c", environment).entries
    except (UsageError, ValueError):
        return entry
    entry.changes += inner.changes
    return replace(entry, command=before + inner.command, folder=inner.folder, env=entry.env | inner.env)
