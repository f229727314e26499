"""The commands that would serve a container, or any program but llama-server, as another kind of engine."""

import os
import re
import shlex
from itertools import pairwise
from pathlib import PurePosixPath

from onebit.config.secrets import names_a_key, secrets_in
from onebit.engines.audio import ROUTES
from onebit.manage.importers.entries import KEY_FLAGS, PORT, UNKNOWN, ImportEntry, UnreadableError

LUCEBOX = ("luce_server", "dflash_server")
_NOT_SERVED = ("sd-server",)
_WHISPER_PATH_FLAGS = ("--request-path", "--inference-path")
_NEEDS_NO_QUOTES = re.compile(r"([\w@%+=:./-]|\{host\}|\{port\})+", re.ASCII)
_ADDRESS_FLAGS = {"--port": "{port}", "--listen-port": "{port}", "--host": "{host}", "--listen-ip": "{host}"}
_FLAGS_OF_OPTION = {
    "--ctx-size": ("-c", "--ctx-size"),
    "--ctx-per-slot": ("--max-model-len",),
    "--parallel": ("-np", "--parallel"),
}


def _without_keys(command: list[str]) -> list[str]:
    """A secret variable of a container stays by its name, which passes it on from the environment."""
    kept: list[str] = []
    for before, word in zip(["", *command], command, strict=False):
        name, equals, value = word.removeprefix("--env=").partition("=")
        if before in KEY_FLAGS or name in KEY_FLAGS:
            continue
        if not (equals and name.isidentifier() and secrets_in((), {name: value})):
            kept.append(word)
        elif before in ("-e", "--env"):
            kept.append(name)
    return kept


def _flag_with_a_possible_key(command: list[str]) -> str | None:
    """Finds what `_without_keys` would leave in: a second key, or one after a flag that is only named like a key."""
    words = " ".join(command).split()
    for at, word in enumerate(words):
        flag, equals, _ = word.partition("=")
        value, after_value = [*words[at + 1 : at + 3], "--", "--"][:2]
        if flag in KEY_FLAGS:
            if not equals and not after_value.startswith("-"):
                return flag
        elif flag.startswith("-") and names_a_key(flag) and (equals or not value.startswith("--")):
            return flag
    return None


def _with_placeholders(command: list[str], in_container: bool) -> list[str]:
    words = [
        part
        for word in command
        for part in (word.split("=", 1) if word.startswith(("--port=", "--host=")) else [word])
    ]
    publishes = in_container and bool({"-p", "--publish"}.intersection(words))
    for at, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        if publishes and before in ("-p", "--publish") and ":" in word:
            words[at] = "{host}:{port}:" + word.rpartition(":")[2]
        elif not publishes and before in _ADDRESS_FLAGS:
            words[at] = _ADDRESS_FLAGS[before]
    # onebit must be the parent of what it watches, so the container stays in the foreground.
    detaching = ("-d", "--detach", "-it", "-dit", "-itd") if in_container else ()
    return [word.replace(PORT, "{port}") for word in words if word not in detaching]


def _line(words: list[str]) -> str:
    """Quotes as `shlex.join` does, but leaves placeholders bare, so that the line stays readable inside another."""
    return " ".join(word if _NEEDS_NO_QUOTES.fullmatch(word) else shlex.quote(word) for word in words)


def _values_of(command: list[str], *flags: str) -> list[str]:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return [value for flag, value in pairwise(words) if flag in flags]


def _mounted_model(command: list[str]) -> str | None:
    """Where a container's GGUF file lies on this machine. From it onebit works out the memory, and so can swap."""
    files = [PurePosixPath(each) for each in _values_of(command, "-m", "--model") if each.endswith(".gguf")]
    for mount in _values_of(command, "-v", "--volume"):
        outside, inside, *_ = *mount.split(":"), ""
        if files and inside and files[-1].is_relative_to(inside):
            path = os.path.normpath(os.path.join(outside, files[-1].relative_to(inside)))
            if os.path.isabs(path) and os.path.isfile(path):
                return path
    return None


def _profile_options(entry: ImportEntry, command: list[str], model: str) -> list[str]:
    """The sizes are stated because onebit cannot ask such a server, and tells its clients the context."""
    options = [word for name in entry.names for word in ("--alias", name) if entry.names != [model]]
    for option, flags in _FLAGS_OF_OPTION.items():
        if counts := [each for each in _values_of(command, *flags) if each.isdecimal()]:
            options += [option, counts[-1]]
    if "idle_unload" in entry.settings:
        options += ["--idle-unload", str(entry.settings["idle_unload"])]
    return options


def _on_openais_route(words: list[str]) -> list[str]:
    """whisper.cpp's server takes OpenAI's form, at a path of its own unless it is told another."""
    pairs = zip(["", *words], words, strict=False)
    kept = [word for before, word in pairs if not {before, word}.intersection(_WHISPER_PATH_FLAGS)]
    return [*kept, "--inference-path", ROUTES["transcription"]]


def _located(path: str, entry: ImportEntry) -> str:
    found = entry.folder / os.path.expanduser(path)
    return str(found) if found.is_file() else path


class WhisperServerError(UnreadableError):
    """It is no llama-server, but onebit knows it well enough to add it as an engine by itself."""

    def __init__(self, command: str, model: str, *instead: str) -> None:
        super().__init__("It runs whisper-server.", *instead)
        self.command, self.model = command, model


def other_way(
    entry: ImportEntry, command: list[str], at: int, in_container: bool, profile: str
) -> UnreadableError:
    """Says why `command`, whose program is the word `at`, does not move, and what would serve it."""
    program = os.path.basename(command[at])
    if program in LUCEBOX:
        model = "".join(command[at + 1 : at + 2])
        return UnreadableError(
            "It runs Lucebox, whose flags onebit works out from its own settings.",
            _line(["onebit", "engine", "add", "lucebox", "--kind", "lucebox", "--binary", command[at]]),
            _line(["onebit", "profile", "save", profile, model, "--engine", "lucebox"]),
        )
    if program in _NOT_SERVED:
        return UnreadableError(f"It runs {program}, and onebit cannot serve a model for pictures.")
    variables = [f"{name}={value}" for name, value in entry.env.items()]
    words = _with_placeholders(_without_keys([*variables, *command]), in_container)
    what = "a container" if in_container else f"{program[:60]}, and not llama-server"
    if any(_without_keys(inner) != inner for inner in map(str.split, words)):
        return UnreadableError(f"It runs {what}, with a key inside a quoted line. Keys are never copied.")
    if flag := _flag_with_a_possible_key(command):
        return UnreadableError(
            f"It runs {what}, and what follows {flag[:60]} may be a key. Keys are never copied: "
            "take that flag out, and import again."
        )
    if unknown := UNKNOWN.search(" ".join(words)):
        return UnreadableError(f"It runs {what}, and needs {unknown[0][:60]}, whose value is not known.")
    if not any("{port}" in word for word in words):
        return UnreadableError(
            f"It runs {what}, and passes no port. If that is a script which starts llama-server, import it."
        )
    mounted = _mounted_model(command) if in_container else None
    model = mounted or entry.upstream_name or next(iter(entry.names), profile)
    options = _profile_options(entry, command, model)
    if is_whisper := "whisper-server" in map(os.path.basename, words):
        words, options = _on_openais_route(words), [*options, "--purpose", "transcription"]
    commands = (
        _line(["onebit", "engine", "add", profile, "--kind", "openai", "--command", _line(words)]),
        _line(["onebit", "profile", "save", profile, model, "--engine", profile, *options]),
    )
    if is_whisper and not in_container and (files := _values_of(words, "-m", "--model")):
        located = [_located(word, entry) if word == command[at] else word for word in words]
        line = _line([word.replace(files[-1], "{model}") for word in located])
        return WhisperServerError(line, _located(files[-1], entry), *commands)
    return UnreadableError(f"It runs {what}.", *commands)
