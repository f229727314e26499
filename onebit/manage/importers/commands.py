"""Finding llama-server in a command, behind whatever wraps it."""

import os
import re
from dataclasses import replace

from onebit.manage.importers import containers, shell
from onebit.manage.importers.entries import ASSIGNMENT, MOST_WORDS, USE_PID, ImportEntry, UnreadableError
from onebit.manage.importers.other_servers import LUCEBOX, other_way

LLAMA_SERVER = re.compile(r"[\w.-]{0,80}llama[-_]server[\w.-]{0,80}(?<!\.sh)(?<!\.py)")
_ELSEWHERE = ("ssh", "kubectl", "pct", "lxc", "incus")
_BOXES = ("toolbox", "distrobox", "distrobox-enter")
_WRAPPERS = {
    **dict.fromkeys(("env", "exec", "nohup", "setsid", "stdbuf", "command", "time", "screen"), ""),
    **dict.fromkeys(_BOXES, "Left out: onebit runs its own engine, outside the box."),
    "taskset": "Left out. The engine can pin itself: add `--cpu-range FROM-TO` to the profile's args.",
    "numactl": "Left out. The engine has `--numa` for the profile's args.",
    **dict.fromkeys(
        ("nice", "ionice", "chrt", "sudo", "timeout", "systemd-run", "systemd-inhibit", "gamemoderun"),
        "Left out. Start onebit itself that way, and its engines inherit it.",
    ),
}


def _programs(command: list[str]) -> list[str]:
    return [os.path.basename(word) for word in command if not ASSIGNMENT.fullmatch(word)]


def _is_reached(before: list[str]) -> bool:
    """Whether these words start the program that follows them, on this machine."""
    programs = _programs(before)
    is_wrapped = not programs or programs[0] in _WRAPPERS
    return is_wrapped and containers.runtime_at(before) is None and set(programs).isdisjoint(_ELSEWHERE)


def _server_at(command: list[str]) -> tuple[int, int] | None:
    """Where `llama-server` or `llama serve` stands, and where its arguments begin."""
    for at, word in enumerate(command):
        name, following = os.path.basename(word), "".join(command[at + 1 : at + 2])
        if name == "llama" and following in ("serve", "server"):
            return (at, at + 2) if _is_reached(command[:at]) else None
        is_a_boxs_name = following == "--" or (at and command[at - 1] in ("-c", "--container", "--name"))
        is_last_program = not at or (following[:1] in "-" and not is_a_boxs_name)
        if is_last_program and not ASSIGNMENT.fullmatch(word) and LLAMA_SERVER.fullmatch(name):
            return (at, at + 1) if _is_reached(command[:at]) else None
    return None


def _has_a_shell_line(command: list[str]) -> bool:
    """Whether it ends in `sh -c LINE`, and that line names llama-server."""
    is_shell = re.fullmatch(r"(\S*/)?(ba|da)?sh -[leu]*c", " ".join(command[-3:-1]))
    return bool(is_shell and _is_reached(command[:-3]) and re.search("llama[-_ ]serve", command[-1]))


def starts_a_server(command: list[str]) -> bool:
    runs_a_container = containers.runtime_at(command) is not None and "run" in command
    is_lucebox = not set(_programs(command[:2])).isdisjoint(LUCEBOX)
    return bool(_server_at(command)) or _has_a_shell_line(command) or runs_a_container or is_lucebox


def _past_wrappers(entry: ImportEntry, at: int) -> ImportEntry:
    """Drops the words before `at`, and keeps the variables that they set."""
    before, env, programs = entry.command[:at], dict(entry.env), _programs(entry.command[:at])
    for previous, word in zip(["", *before], before, strict=False):
        if os.path.basename(previous) in ("env", "exec") and word.startswith("-"):
            raise UnreadableError(f"onebit does not follow the options of `{previous}`. {USE_PID}")
        if (found := ASSIGNMENT.fullmatch(word)) and previous not in ("-p", "--property"):
            env[found[1]] = found[3]
        elif _WRAPPERS.get(name := os.path.basename(word)):
            entry.note(name, _WRAPPERS[name])
    entry = replace(entry, command=entry.command[at:], env=env)
    if set(programs).isdisjoint(_BOXES):
        return entry
    return replace(entry, binary_is_here=False, build_clues=" ".join(programs))


def _out_of_shell(entry: ImportEntry) -> ImportEntry:
    if not _has_a_shell_line(entry.command):
        return entry
    inner = _past_wrappers(entry, len(entry.command) - 3)
    try:
        # llama-swap fills its port in before the shell sees the line.
        shell.follow(entry.command[-1].replace("${PORT}", "0"), inner, starts_a_server, None)
    except UnreadableError as error:
        raise UnreadableError(f"Its shell line cannot be imported exactly: {error}. {USE_PID}") from None
    return inner


def llama_command(entry: ImportEntry, profile: str) -> ImportEntry:
    """The entry with llama-server as its first word. Raises UnreadableError with what would serve any other."""
    programs = _programs(entry.command)
    if len(entry.command) + len(entry.env) > MOST_WORDS:
        raise UnreadableError(f"Its command and variables are more than the limit of {MOST_WORDS} words.")
    if not programs:
        raise UnreadableError("Its command names no program.")
    if programs[0] in _ELSEWHERE:
        raise UnreadableError(f"It runs on another machine, through {programs[0]}. Import it there.")
    inner = _out_of_shell(entry)
    if containers.runtime_at(inner.command) is not None:
        inner = _out_of_shell(containers.opened(inner, other_way(entry, profile).instead) or inner)
    if not (found := _server_at(inner.command)):
        raise other_way(entry, profile)
    at, arguments_at = found
    program = inner.command[at] + ("-server" if arguments_at > at + 1 else "")
    return replace(_past_wrappers(inner, at), command=[program, *inner.command[arguments_at:]])
