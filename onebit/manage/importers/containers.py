"""The llama-server inside `docker run` or `podman run`, with its paths as this machine has them."""

import os
import re
from dataclasses import replace
from pathlib import Path

from onebit.manage.importers.entries import ImportEntry, UnreadableError

_RUNTIMES = ("docker", "podman", "nerdctl")
_SWITCH = re.compile(r"-[ditP]+|--(rm|init|privileged|detach|interactive|tty|read-only|replace|no-\w+)")
_LLAMA_IMAGE = re.compile(r"llama[._-]?(cpp|server)(?!-python)")


def runtime_at(command: list[str]) -> int | None:
    return next((at for at, word in enumerate(command) if os.path.basename(word) in _RUNTIMES), None)


def _split(words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Parts the options of `run` from the image and its command."""
    options = []
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).partition("=")
        takes_next = words and not equals and not _SWITCH.fullmatch(name)
        options.append((name, words.pop(0) if takes_next else value))
    return options, words


def opened(entry: ImportEntry, instead: tuple[str, ...]) -> ImportEntry | None:
    """The command inside, if the line tells all about it. `instead` would serve the container as it is."""
    at = runtime_at(entry.command) or 0
    options, inside = _split(entry.command[at + 2 :])
    last = dict(options)
    if entry.command[at + 1 : at + 2] != ["run"] or not inside or "--env-file" in last:
        return None
    image, *command = inside
    if "--entrypoint" in last:
        command.insert(0, last["--entrypoint"])
    elif not command or command[0].startswith("-"):
        takes_a_gguf = re.search(r"(^| )(-m \S+\.gguf|-hf )", " ".join(command))
        command.insert(0, "llama-server" if takes_a_gguf or _LLAMA_IMAGE.search(image) else image)
    mounts, env = dict[Path, str](), dict[str, str]()
    runtime = os.path.basename(entry.command[at])
    entry.note(runtime, "Left out: onebit runs the llama-server command from inside it, on its own engine.")
    for option, value in options:
        name, equals, given = value.partition("=")
        if option in ("-v", "--volume") and ":" in value:
            mounts[Path(value.split(":")[1])] = value.split(":")[0]
        elif option == "--mount" and (target := re.search(r"\b(?:target|dst|destination)=([^,]+)", value)):
            mounts[Path(target[1])] = "".join(re.findall(r"\b(?:source|src)=([^,]+)", value))
        elif option in ("-e", "--env") and given.startswith("/") and not name.startswith("LLAMA_ARG_"):
            entry.note(name, "Left out: it names a path inside the container.")
        elif option in ("-e", "--env"):
            env[name] = given if equals else entry.env.get(name, f"${{{name}}}")

    def to_host(path: str) -> str:
        mount = next((each for each in (Path(path), *Path(path).parents) if each in mounts), None)
        if mount is None or not mounts[mount].startswith(("/", ".", "~")):
            raise UnreadableError(f"Its {path[:200]} is only inside a container.", *instead)
        return entry.locate(os.path.join(mounts[mount], Path(path).relative_to(mount)))

    if published := re.search(r"(\d+):\d+$", last.get("-p", last.get("--publish", ""))):
        command += ["--port", published[1]] if command[0].endswith("llama-server") else []
    folder = Path(last.get("-w", last.get("--workdir", "/")))
    changed = replace(entry, command=command, folder=folder, env=env, to_host=to_host)
    return replace(changed, folder_is_a_guess=False, binary_is_here=False, build_clues=image)
