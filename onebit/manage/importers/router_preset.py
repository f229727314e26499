"""Reading the INI file of llama-server's --models-preset, by that server's own rules."""

import re
from pathlib import Path

from onebit.config import values
from onebit.engines.llama.planning.flag_table import FlagTable
from onebit.engines.llama.planning.flags import lookup
from onebit.engines.llama.planning.request import variable_as_words
from onebit.errors import UsageError
from onebit.manage.importers.entries import MOST_WORDS, Contents, ImportEntry
from onebit.models import names

_SECTION = re.compile(r"\[([^\]]+)\]\s*(?:[;#].*)?")
_ASSIGNMENT = re.compile(r"-{0,2}([A-Za-z_][\w.-]*)\s*=([^;#]*).*", re.ASCII)
_QUOTED = re.compile(r"([\"'])(.*)\1")
_EVERY_MODEL = "*"
_BEFORE_ANY_SECTION = "default"
_NAMES_A_MODEL = ("-m", "-hf", "-mu", "-dr")
_ROUTERS_OWN = {
    "stop-timeout": "Left out. onebit gives running requests --drain-timeout, and then ends the engine.",
    "dedup-cache-models": "Left out. Only the router has a use for it.",
}
_LONGEST_SHORT_FLAG = 5


def _sections(text: str, path: Path) -> dict[str, dict[str, str]]:
    """There is no quoting, and a comment may start anywhere. A section that comes again starts afresh."""
    sections: dict[str, dict[str, str]] = {}
    current = sections[_BEFORE_ANY_SECTION] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if header := _SECTION.fullmatch(line):
            current = sections[header[1].strip()] = {}
        elif assignment := _ASSIGNMENT.fullmatch(line):
            if assignment[1].lower() != "version":
                current[assignment[1]] = assignment[2].strip()
            if len(current) > MOST_WORDS // 2:
                limit = f"a section has more than the limit of {MOST_WORDS // 2} keys"
                raise UsageError(f"{path}, line {number}: {limit}.", "Is it the right file?")
        elif line and line[0] not in ";#":
            raise UsageError(
                f"{path}, line {number}: this is neither `[name]` nor `key = value`.",
                "Mend it, or start it with `;`. llama-server refuses it too.",
            )
    return sections


def _words(key: str, value: str, engine: FlagTable | None) -> list[str]:
    """A key is a long flag, a short one, or a variable."""
    if (words := variable_as_words(key.upper(), value, engine)) is not None:
        return words
    spelled = key.replace("_", "-")
    for name in (f"--{spelled}", f"-{spelled}", f"--{spelled.lower()}", f"-{spelled.lower()}"):
        if spec := lookup(name, engine)[1]:
            if spec.arity:
                return [name, value]
            if not values.is_off(value):
                return [name]
            return list((spec.names if name in spec.negatives else spec.negatives)[-1:])
    name = f"-{spelled}" if len(spelled) <= _LONGEST_SHORT_FLAG else f"--{spelled}"
    if value.lower() == "false":
        return [f"--{spelled.removeprefix('no-')}" if spelled.startswith("no-") else f"--no-{spelled}"]
    return [name] if value.lower() == "true" else [name, value]


def _names(section: str) -> list[str]:
    """The router serves `repo:UD-Q4_K_XL` as `repo:Q4_K_XL`: it keeps a tag's last part, in capitals."""
    repo, colon, tag = section.rpartition(":")
    last_part = re.search(r"[-.](\w+)$", tag, re.ASCII)
    served = f"{repo}:{last_part[1].upper()}" if colon and last_part else section
    return [section, served]


def _entry(name: str, options: list[tuple[str, str]], folder: Path, engine: FlagTable | None) -> ImportEntry:
    entry, by_flag = ImportEntry(_names(name), ["llama-server"], folder), dict[str, list[str]]()
    for key, value in options:
        plain = key.lower().replace("_", "-")
        if quoted := _QUOTED.fullmatch(value):
            value = quoted[2]
            entry.note(key, "Its quotes were removed. llama-server takes them as part of a value.")
        if key != plain and len(key) == 1 and lookup(f"-{key}", engine)[1]:
            entry.note(key, f"Read as -{key}, as llama-server does. That is not -{plain}.")
        if plain == "load-on-startup":
            entry.settings["preload"] = None if values.is_off(value) else True
        elif plain in _ROUTERS_OWN:
            entry.note(key, _ROUTERS_OWN[plain])
        else:
            # A switch that is turned off may have no words, yet it still replaces that of [*].
            first = next(iter(_words(key, "true", engine) or _words(key, "false", engine)), key)
            by_flag[lookup(first, engine)[0]] = _words(key, value, engine)
    if not any(flag in by_flag for flag in _NAMES_A_MODEL):
        # The router finds such a model by the section's name, in its cache or in its --models-dir.
        if names.hub_reference(name):
            by_flag["-hf"] = ["-hf", name]
        else:
            entry.settings["model"] = name
    entry.command += [word for words in by_flag.values() for word in words]
    return entry


def read(text: str, path: Path, engine: FlagTable | None) -> Contents:
    sections, contents = _sections(text, path), Contents("a router preset", shares_engines=True)
    common = list(sections.pop(_EVERY_MODEL, {}).items())
    for name, options in sections.items():
        entry = _entry(name, [*common, *options.items()], path.parent, engine)
        if name != _BEFORE_ANY_SECTION or "model" not in entry.settings:
            contents.add(entry)
        elif options:
            why = "Left out: they name no model, and llama-server applies them to no other. Move them under [*]."
            contents.note("keys before the first section", why)
    return contents
