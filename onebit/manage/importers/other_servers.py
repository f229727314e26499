"""The commands that would serve a container, or any program but llama-server, as another kind of engine."""

import os
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise

from onebit.config.secrets import secrets_in
from onebit.engines.audio import ROUTES
from onebit.engines.openai.planning import split_assignments
from onebit.manage.importers.containers import runtime_at
from onebit.manage.importers.entries import ASSIGNMENT, UNKNOWN, USE_PID, ImportEntry, UnreadableError

LUCEBOX = ("luce_server", "dflash_server")
_WHISPER_PATH_FLAGS = ("--request-path", "--inference-path")
_NEEDS_NO_QUOTES = re.compile(r"([\w@%+=:./-]|\{host\}|\{port\})+", re.ASCII)
_ADDRESS_FLAGS = {"--port": "{port}", "--listen-port": "{port}", "--host": "{host}", "--listen-ip": "{host}"}
_FLAGS_OF_OPTION = {
    "--ctx-size": ("-c", "--ctx-size"),
    "--ctx-per-slot": ("--max-model-len",),
    "--parallel": ("-np", "--parallel"),
}


class WhisperServerError(UnreadableError):
    """It is no llama-server, but onebit knows it well enough to add it as an engine by itself."""

    def __init__(self, command: str, model: str, *instead: str) -> None:
        super().__init__("It runs whisper-server.", *instead)
        self.command, self.model = command, model


def _without_keys(words: list[str]) -> list[str]:
    """Takes out those whose end is certain. A container's variable keeps its name, which passes it on."""
    kept: list[str] = []
    for before, word, after in zip(["", *words], words, [*words[1:], "-"], strict=False):
        found = ASSIGNMENT.fullmatch(word)
        if before in ("--api-key", "--hf-token", "-hft") and after.startswith("-"):
            kept.pop()
        elif not (found and secrets_in((), {found[1]: found[3]})):
            kept.append(word)
        elif before in ("-e", "--env"):
            kept.append(found[1])
    return kept


def _with_placeholders(words: list[str], in_container: bool) -> Iterator[str]:
    publishes = in_container and bool({"-p", "--publish"}.intersection(words))
    for before, word in pairwise(["", *words]):
        if publishes and before in ("-p", "--publish") and ":" in word:
            yield "{host}:{port}:" + word.rpartition(":")[2]
        elif not publishes and before in _ADDRESS_FLAGS:
            yield _ADDRESS_FLAGS[before]
        # onebit must be the parent of what it watches, so the container stays in the foreground.
        elif not (in_container and word in ("-d", "--detach", "-it", "-dit", "-itd")):
            yield word.replace("${PORT}", "{port}")


def _line(*words: str) -> str:
    """Quotes as `shlex.join` does, but leaves placeholders bare, so that the line stays readable inside another."""
    return " ".join(word if _NEEDS_NO_QUOTES.fullmatch(word) else shlex.quote(word) for word in words)


def _profile_options(entry: ImportEntry, words: list[str], model: str) -> list[str]:
    """The sizes are stated because onebit cannot ask such a server, and tells its clients the context."""
    options = [word for name in entry.names for word in ("--alias", name) if entry.names != [model]]
    for option, flags in _FLAGS_OF_OPTION.items():
        if counts := [value for flag, value in pairwise(words) if flag in flags and value.isdecimal()]:
            options += [option, counts[-1]]
    if "idle_unload" in entry.settings:
        options += ["--idle-unload", str(entry.settings["idle_unload"])]
    return options


def other_way(entry: ImportEntry, profile: str) -> UnreadableError:
    """Says why the entry does not move, and what would serve it."""
    assignments, command = split_assignments(entry.command)
    program, in_container = os.path.basename(command[0]), runtime_at(entry.command) is not None
    words = [*(f"{name}={value}" for name, value in entry.env.items()), *assignments]
    for word in command:
        if re.match(r"--(port|host|env|ctx-size|max-model-len|parallel|api-key)=", word):
            words += word.split("=", 1)
        else:
            is_a_file = "." in word and os.path.isfile(entry.locate(word))
            words.append(entry.locate(word) if is_a_file or word.startswith(("./", "../")) else word)
    if program in LUCEBOX:
        return UnreadableError(
            "It runs Lucebox, whose flags onebit works out from its own settings.",
            _line("onebit", "engine", "add", "lucebox", "--kind", "lucebox", "--binary", command[0]),
            _line("onebit", "profile", "save", profile, *command[1:2], "--engine", "lucebox"),
        )
    if program == "sd-server":
        return UnreadableError(f"It runs {program}, and onebit cannot serve a model for pictures.")
    words = list(_with_placeholders(_without_keys(words), in_container))
    what = "It runs a container" if in_container else f"It runs {program[:60]}, and not llama-server"
    if secrets_in(words, {}):
        return UnreadableError(f"{what}, with a key. Keys are never copied: take it out, and import again.")
    if unknown := UNKNOWN.search(" ".join(words)):
        return UnreadableError(f"{what}, and needs {unknown[0][:60]}, whose value is not known.")
    if not any("{port}" in word for word in words):
        return UnreadableError(f"{what}, and passes no port. Does it start llama-server? {USE_PID}")
    model = entry.upstream_name or next(iter(entry.names), profile)
    options = _profile_options(entry, words, model)
    if is_whisper := "whisper-server" in map(os.path.basename, words):
        # It takes OpenAI's form, at a path of its own unless it is told another.
        words = [
            word for before, word in pairwise(["", *words]) if {before, word}.isdisjoint(_WHISPER_PATH_FLAGS)
        ]
        words += ["--inference-path", ROUTES["transcription"]]
        options += ["--purpose", "transcription"]
    commands = (
        _line("onebit", "engine", "add", profile, "--kind", "openai", "--command", _line(*words)),
        _line("onebit", "profile", "save", profile, model, "--engine", profile, *options),
    )
    files = [value for flag, value in pairwise(words) if flag in ("-m", "--model")]
    if is_whisper and files and not in_container:
        line = _line(*("{model}" if word == files[-1] else word for word in words))
        return WhisperServerError(line, entry.locate(files[-1]), *commands)
    return UnreadableError(f"{what}.", *commands)
