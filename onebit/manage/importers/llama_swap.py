"""Reading llama-swap's config.yaml: its models and macros, and its filters as presets."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

from onebit.config import values, yamlfile
from onebit.config.presets import PRESETS, TEMPLATE_ARGUMENTS
from onebit.config.secrets import names_a_key
from onebit.errors import UsageError, did_you_mean
from onebit.manage.importers.entries import MOST_WORDS, UNKNOWN, Contents, ImportEntry, UnreadableError

_Place = tuple[str, ...]
"""A request field, or one argument of the chat template."""
_Rules = dict[_Place, tuple[str, Any, str]]
"""For each place: the part of a preset that it goes in, its value, and the field that the filter named."""
_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_LONGEST_TEXT = 64 * 1024
_MOST_NAMES = 100
_MOST_PARAMETERS = 2000
_DEEPEST_PARAMETER = 10
_SUMS = "onebit adds up each model's memory, and unloads others only when it must."
_LEFT_OUT = {
    "apikeys": "Keys are never copied. Put them in a file, one a line, and serve with --api-key-file.",
    "ttl": "llama-swap ignores it there too. It reads globalTTL.",
    "peers": "onebit serves only the models of this machine.",
    "profiles": "A profile has nothing that stands for it.",
    "selectors": "A profile has nothing that stands for it. See --fallback-model.",
    **dict.fromkeys(("groups", "matrix", "routing"), _SUMS),
}
_MODEL_LEFT_OUT = {
    "unlisted": "onebit lists every model that it serves.",
    "concurrencylimit": "Requests beyond the slots wait in a queue. See --max-queue.",
}
_MODEL_KEYS = "cmd env ttl aliases description name macros filters useModelName".split()
# These say how llama-swap reaches and describes a process, which onebit works out for itself.
_MODEL_NOT_NEEDED = (
    "cmdstop proxy port checkendpoint healthchecktimeout unloadtimeout timeouts "
    "metadata capabilities tags sendloadingstate"
)


def _plain(key: str) -> str:
    return re.sub(r"[-_ ]", "", key).lower()


def _mapping(value: Any) -> dict[str, Any]:
    """Anything else counts as an empty one."""
    return value if isinstance(value, dict) else {}


def _fields(value: Any) -> dict[str, Any]:
    """A mapping of llama-swap's own keys, which have been spelt both as stripParams and as strip_params."""
    return {_plain(key): each for key, each in _mapping(value).items()}


def _at(fields: dict[str, Any], *keys: str) -> Any:
    """The value that lies under these keys, one inside the other."""
    for key in keys[:-1]:
        fields = _fields(fields.get(key))
    return fields.get(keys[-1])


def _texts(value: Any) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _is_on(value: Any) -> bool:
    return isinstance(value, str) and not values.is_off(value)


class Macros:
    """Expands the texts of one model, within one limit for all of them."""

    def __init__(self, defined: Mapping[str, Any]) -> None:
        self._defined = defined
        self._expanded: dict[str, str] = {}
        self._open: list[str] = []
        self._size = 0
        self._parameters = 0

    def _value(self, name: str) -> str:
        unknown = f"${{{name}}}"
        if names_a_key(name.removeprefix("env.")):
            return "${KEY}"
        if not isinstance(self._defined.get(name), str):
            # llama-swap knows only ${env.HOME}, but ${HOME} is a common slip with one meaning.
            is_variable = name.startswith("env.") or name in ("HOME", "USER")
            return os.environ.get(name.removeprefix("env."), unknown) if is_variable else unknown
        if name in self._open or len(self._open) > 50:
            raise UnreadableError(f"The macro {name} uses itself, or macros nest more than 50 deep.")
        if name not in self._expanded:
            self._open.append(name)
            self._expanded[name] = self.expand(self._defined[name])
            self._open.pop()
        return self._expanded[name]

    def expand(self, text: str) -> str:
        pieces = _MACRO.split(text)
        for at, piece in enumerate(pieces):
            pieces[at] = self._value(piece) if at % 2 else piece
            self._size += len(pieces[at]) + 1
            if self._size > _LONGEST_TEXT:
                raise UnreadableError(f"Its text grows past the limit of {_LONGEST_TEXT >> 10} KiB.")
        return "".join(pieces)

    def _expand_within(self, value: Any, depth: int) -> Any:
        self._parameters += 1
        if self._parameters > _MOST_PARAMETERS or depth > _DEEPEST_PARAMETER:
            raise UnreadableError(f"Its filters are nested too deep, or have over {_MOST_PARAMETERS} values.")
        if isinstance(value, dict):
            return {name: self._expand_within(each, depth + 1) for name, each in _mapping(value).items()}
        if isinstance(value, list):
            return [self._expand_within(each, depth + 1) for each in value]
        return self.expand(value) if value and _MACRO.search(value) else value

    def expand_fields(self, fields: Any) -> dict[str, Any]:
        return dict(self._expand_within(_mapping(fields), 0))


def _without_comments(text: str) -> str:
    lines = (line.strip() for line in text.replace("\xa0", " ").split("\n"))
    return "\n".join(line.removesuffix("\\") for line in lines if not line.startswith("#"))


def _command(text: Any, macros: Macros) -> list[str]:
    if not isinstance(text, str) or not text.strip():
        raise UnreadableError("It has no `cmd`.")
    try:
        lexer = shlex.shlex(_without_comments(macros.expand(_without_comments(text))), posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        return list(islice(lexer, MOST_WORDS + 1))  # One more is enough to have it refused.
    except ValueError:
        raise UnreadableError("Its `cmd` has a quote that is not closed.") from None


def _places(name: str, value: Any) -> Iterator[tuple[_Place, Any]]:
    """Raises ValueError for what a preset cannot hold. In llama-swap a dot leads into a map."""
    outer, dot, inner = name.partition(".")
    if unknown := UNKNOWN.search(repr(value)):
        raise ValueError(f"a value for {unknown[0][:60]}")
    if dot and (outer != TEMPLATE_ARGUMENTS or "." in inner):
        raise ValueError("the whole field, not a part of it")
    if name == TEMPLATE_ARGUMENTS and value is None:
        raise ValueError("each argument by its name")
    typed = {"force": {outer: {inner: value} if dot else value}}
    for field, read in PRESETS.read({"its": typed}, "")["its"]["force"].items():
        if field == TEMPLATE_ARGUMENTS:
            yield from (((field, argument), each) for argument, each in read.items())
        else:
            yield (field,), read


def _with_filter(before: _Rules, fields: Mapping[str, Any], entry: ImportEntry) -> _Rules:
    """A filter replaces a whole field, also a map. With `?` it yields to the client and to earlier filters."""
    rules = dict(before)
    for marked, typed in fields.items():
        name, yields = marked.removesuffix("?"), marked.endswith("?")
        try:
            places = list(_places(name, typed))
        except ValueError as error:
            entry.note(f"filters: {marked}", f"Left out. A preset would need: {error}.")
            continue
        if name == TEMPLATE_ARGUMENTS:
            entry.note(f"filters: {name}", "A client's other arguments stay. llama-swap sets the whole map.")
            earlier = {at for at, (_, value, field) in rules.items() if field == name and value is not None}
            if yields and earlier:
                continue
            rules = {place: rule for place, rule in rules.items() if place not in earlier}
        for place, value in places:
            is_forced = not yields or (place in rules and rules[place][1] is None)  # That is, it is stripped.
            if is_forced or place not in rules:
                rules[place] = ("force" if is_forced else "defaults", value, name.partition(".")[0])
    return rules


def _preset(rules: _Rules) -> dict[str, Any]:
    preset: dict[str, Any] = {}
    for (*outer, name), (part, value, _) in rules.items():
        fields = preset.setdefault(part, {})
        (fields.setdefault(outer[0], {}) if outer else fields)[name] = deepcopy(value)
    return preset


def _add_filters(entry: ImportEntry, filters: dict[str, Any], macros: Macros) -> None:
    """Makes presets. llama-swap strips fields, then sets those for every name, then those for the name asked for."""
    for other in sorted(filters.keys() - {"stripparams", "setparams", "setparamsbyid"}):
        entry.note(f"filters: {other}", "Left out: presets have no such filter.")
    listed = ",".join(map(macros.expand, _texts(filters.get("stripparams")))).replace(" ", "").split(",")
    stripped = macros.expand_fields(dict.fromkeys(filter(None, listed)))
    for_all = macros.expand_fields(filters.get("setparams"))
    by_name = {
        macros.expand(name): macros.expand_fields(fields)
        for name, fields in _mapping(filters.get("setparamsbyid")).items()
    }
    common = _with_filter(_with_filter({}, stripped, entry), for_all, entry)
    own = {name: _with_filter(common, fields, entry) for name, fields in by_name.items()}
    # A preset under the main name would hold for the aliases too, unless each has its own.
    plain_names = entry.names if common or entry.names[0] in own else []
    if rules := dict.fromkeys(plain_names, common) | own:
        entry.settings["presets"] = {name: _preset(each) for name, each in rules.items()}


def _aliases(value: Any) -> list[str]:
    """An alias is a name, or a mapping with an `id`."""
    listed = value if isinstance(value, list) else [value]
    return _texts([each.get("id") if isinstance(each, dict) else each for each in listed])


def _add_idle_time(entry: ImportEntry, own: Any, for_all: Any) -> None:
    ttl = for_all if own in (None, "-1") else own
    try:
        if ttl is not None and (seconds := values.seconds(str(ttl)[:100] if isinstance(ttl, str) else "?")):
            entry.settings["idle_unload"] = int(seconds) if seconds.is_integer() else seconds
    except ValueError:
        entry.note("ttl", "Left out: it is not a number of seconds.")


def _read_model(entry: ImportEntry, model: Any, file: dict[str, Any]) -> None:
    fields = _fields(model)
    defined = _mapping(file.get("macros")) | _mapping(fields.get("macros")) | {"MODEL_ID": entry.names[0]}
    macros = Macros(defined)
    aliases = _aliases(fields.get("aliases"))
    if len(aliases) + len(_mapping(_fields(fields.get("filters")).get("setparamsbyid"))) > _MOST_NAMES:
        raise UnreadableError(f"It has more than the limit of {_MOST_NAMES} names.")
    entry.names += map(macros.expand, aliases)
    entry.upstream_name = next(map(macros.expand, _texts(fields.get("usemodelname"))), None)
    if described := _texts(fields.get("description")) or _texts(fields.get("name")):
        entry.settings["description"] = " ".join(macros.expand(described[0]).split())
    as_mapping = [
        f"{name}={value}" for name, value in _mapping(fields.get("env")).items() if isinstance(value, str)
    ]
    for assignment in map(macros.expand, _texts(fields.get("env")) + as_mapping):
        name, _, value = assignment.partition("=")
        entry.env[name.strip()] = value
    _add_idle_time(entry, fields.get("ttl"), file.get("globalttl"))
    _add_filters(entry, _fields(fields.get("filters")), macros)
    for key in _mapping(model):
        if _plain(key) in _MODEL_LEFT_OUT and _is_on(fields[_plain(key)]):
            entry.note(key, f"Left out. {_MODEL_LEFT_OUT[_plain(key)]}")
        elif _plain(key) not in (*map(_plain, _MODEL_KEYS), *_MODEL_NOT_NEEDED.split(), *_MODEL_LEFT_OUT):
            why = f"Left out: onebit does not know this key. {did_you_mean(key, _MODEL_KEYS)}"
            entry.note(key, why.strip())
    entry.command = _command(fields.get("cmd"), macros)


def _mark(contents: Contents, names: list[str], setting: str, where: str) -> None:
    by_name = {name: entry for entry in contents.entries for name in entry.names}
    for name in dict.fromkeys(names):
        if entry := by_name.get(name):
            entry.settings[setting] = True
        else:
            contents.note(f"{where}: {name}", "Left out: the file has no such model.")


def read(text: str, path: Path) -> Contents:
    document = {each.key: each.value for each in yamlfile.parse(text, path)}
    file, contents = _fields(document), Contents("a llama-swap file")
    if not (models := _mapping(file.get("models"))):
        raise UsageError(f"{path} has no `models`, so it is not a llama-swap file.", "Check the path.")
    for name, model in models.items():
        contents.add(entry := ImportEntry([str(name)], [], path.parent))
        try:
            _read_model(entry, model, file)
        except UnreadableError as error:
            entry.problem = str(error)
    _mark(contents, _texts(_at(file, "hooks", "onstartup", "preload")), "preload", "preload")
    groups = file.get("groups") or _at(file, "routing", "router", "settings", "groups")
    for group in map(_fields, _mapping(groups).values()):
        if _is_on(group.get("persistent")):
            _mark(contents, _texts(group.get("members")), "keep_loaded", "members")
    for key in document:
        if _plain(key) in _LEFT_OUT and file[_plain(key)]:
            contents.note(key, f"Left out. {_LEFT_OUT[_plain(key)]}")
    return contents
