"""What a command starts: llama-server, behind whatever wraps it, or something that only `engine add` can run."""

import os
import re
from dataclasses import dataclass

from onebit.errors import UsageError
from onebit.manage.importers import shell
from onebit.manage.importers.entries import MOST_WORDS, UNKNOWN, Difference, ImportEntry, UnreadableError
from onebit.manage.importers.other_servers import LUCEBOX, other_way

_LLAMA_SERVER = re.compile(r"[\w.-]*llama[-_]server[\w.-]*")
_CONTAINERS = ("docker", "podman", "nerdctl")
_SHELLS = ("sh", "bash", "zsh", "dash")
_ELSEWHERE = ("ssh", "kubectl", "pct", "lxc", "incus")
_ONLY_MENTION_IT = ("echo", "printf", "grep", "pgrep", "pkill", "alias")
_SAME_FILES = "Left out: onebit runs its own engine, outside the box."
_WRAPPERS = {
    **dict.fromkeys(("env", "exec", "nohup", "setsid", "stdbuf", "command", "eval"), ""),
    **dict.fromkeys(("toolbox", "distrobox", "distrobox-enter"), _SAME_FILES),
    "taskset": "Left out. The engine can pin itself: add `--cpu-range FROM-TO` to the profile's args.",
    "numactl": "Left out. The engine has `--numa` for the profile's args.",
    **dict.fromkeys(
        ("nice", "ionice", "chrt", "sudo", "timeout", "systemd-run", "systemd-inhibit", "gamemoderun"),
        "Left out. Start onebit itself that way, and its engines inherit it.",
    ),
}
_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo")


@dataclass(frozen=True)
class LlamaCommand:
    program: str
    arguments: list[str]
    env: dict[str, str]
    changes: list[Difference]


def _names_a_model(words: list[str]) -> bool:
    return any(word.partition("=")[0] in _MODEL_FLAGS for word in words)


def _program_at(command: list[str]) -> int:
    return next((at for at, word in enumerate(command) if not shell.ASSIGNMENT.match(word)), len(command))


def _server_at(command: list[str]) -> int | None:
    """Where llama-server is named. A program of another name counts if it is `server`, or is not known."""
    names_a_model, first = _names_a_model(command), _program_at(command)
    for at, word in enumerate(command):
        name, following = os.path.basename(word), "".join(command[at + 1 : at + 2])
        is_last_program = following.startswith("-") and following != "--" and not shell.ASSIGNMENT.match(word)
        may_be = names_a_model and (name == "server" or (at == first and "${" in name))
        if is_last_program and (may_be or _LLAMA_SERVER.fullmatch(name)):
            is_a_box = at and command[at - 1] in ("-c", "--container", "--name")
            if not is_a_box:
                return at
    return None


def shell_line(command: list[str]) -> tuple[list[str], str]:
    """Gives the words to keep and the LINE of `sh -c LINE`, `eval LINE` or `tmux ... LINE`. Else LINE is empty."""
    first = _program_at(command)
    program = os.path.basename("".join(command[first : first + 1]))
    if program == "eval":
        return command[:first], " ".join(command[first + 1 :])
    if program == "tmux":
        lines = (word for word in command[first:] if "llama-server " in word)
        return command[: first + 1], next(lines, "")
    has_a_shell = len(command) >= 3 and os.path.basename(command[-3]) in _SHELLS and "c" in command[-2]
    if has_a_shell and program in (*_SHELLS, *_WRAPPERS) and not _in_container(command):
        return command[:-3], command[-1]
    return command, ""


def _out_of_shell(command: list[str]) -> list[str]:
    """Gives the command of a shell's LINE, if it has just one."""
    before, line = shell_line(command)
    try:
        inner = [words for words, _ in shell.commands(line) if words]
    except UsageError:
        return command
    if len(inner) != 1:
        return command
    expander = shell.Expander({"HOME": [os.path.expanduser("~")]}, ".")
    return before + [word for each in inner[0] for word in expander.words(each)]


def _in_plain_form(command: list[str]) -> list[str]:
    """Takes a command out of its shell, and reads `llama serve` as the llama-server that lies beside it."""
    command = _out_of_shell(command)
    for at, word in enumerate(command[:-1]):
        if os.path.basename(word) == "llama" and command[at + 1] in ("serve", "server"):
            return [*command[:at], f"{word}-server", *command[at + 2 :]]
    return command


def _in_container(command: list[str]) -> bool:
    """One wrapper, such as sudo, may come first."""
    first = _program_at(command)
    return any(os.path.basename(word) in _CONTAINERS for word in command[first : first + 2])


def _is_wrapped(command: list[str], server: int) -> bool:
    """Whether the program before llama-server starts it. An unknown one does if a whole command follows it."""
    program, name = (os.path.basename(command[at]) for at in (_program_at(command), server))
    is_binary = _LLAMA_SERVER.fullmatch(name) and not name.endswith((".py", ".sh"))
    has_a_model = _names_a_model(command[server:])
    return program in _WRAPPERS or bool(is_binary and has_a_model and program not in _ONLY_MENTION_IT)


def starts_a_server(command: list[str]) -> bool:
    """For a script, most of whose lines do something else, and may only mention llama-server."""
    command = _in_plain_form(command)
    first, server = _program_at(command), _server_at(command)
    if {"--help", "-h", "--version", "--list-devices"}.intersection(command):
        return False
    if line := shell_line(command)[1]:
        return "llama-server" in line and _names_a_model(line.split())
    if _in_container(command):
        starts = "run" in command or "exec" in command[first + 1 :]
        return starts and (server is not None or _names_a_model(command))
    if server is None:
        return os.path.basename("".join(command[first : first + 1])) in LUCEBOX
    return server == first or _is_wrapped(command, server)


def llama_command(entry: ImportEntry, profile: str) -> LlamaCommand:
    """Raises UnreadableError for any other program, with the commands that would serve it."""
    command = _in_plain_form(entry.command)
    first, server = _program_at(command), _server_at(command)
    if len(command) + len(entry.env) > MOST_WORDS:
        raise UnreadableError(f"Its command and variables are more than the limit of {MOST_WORDS} words.")
    if first == len(command):
        raise UnreadableError("Its command names no program.")
    if server is None and _LLAMA_SERVER.fullmatch(os.path.basename(command[-1])):
        server = len(command) - 1
    programs = [os.path.basename(word) for word in command[first:server]]
    if programs and programs[0] in _ELSEWHERE:
        raise UnreadableError(f"It runs on another machine, through {programs[0]}. Import it there.")
    in_container = _in_container(command) or (
        server is not None and not set(programs).isdisjoint(_CONTAINERS)
    )
    if server is None or in_container or (programs and not _is_wrapped(command, server)):
        if unknown := UNKNOWN.fullmatch(command[first]):
            raise UnreadableError(f"Its program is {unknown[0][:60]}, which is not defined.")
        raise other_way(entry, command, first, in_container, profile)
    assignments = filter(None, map(shell.ASSIGNMENT.fullmatch, command[:server]))
    changes = [Difference(name, _WRAPPERS[name]) for name in programs if _WRAPPERS.get(name)]
    if programs and programs[0] not in _WRAPPERS:
        changes.insert(0, Difference(programs[0][:60], "Left out: onebit starts its engine itself."))
    env = entry.env | {each[1]: each[3] for each in assignments}
    return LlamaCommand(command[server], command[server + 1 :], env, changes)
