"""llama-server's arguments and variables as a profile's settings. What has no setting stays under `args`."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onebit.config import types
from onebit.config.devices import device_profile
from onebit.config.layers import Layer, Stack, derived, read_value
from onebit.config.secrets import names_a_key, secrets_in
from onebit.engines.llama.planning.flag_table import FlagTable
from onebit.engines.llama.planning.flags import LOOKS_LIKE_FLAG, Flag, Flags, lookup, parse
from onebit.engines.llama.planning.request import lift, variable_as_words
from onebit.engines.llama.planning.settings_table import FIELD_OF_FLAG, SETTING_OF_FLAG
from onebit.engines.llama.planning.spelling import as_load_mode, spell
from onebit.errors import UsageError
from onebit.host.machine import read_machine
from onebit.manage.importers.commands import LlamaCommand
from onebit.manage.importers.entries import KEY_FLAGS, UNKNOWN, Difference, UnreadableError
from onebit.models import names
from onebit.plan.environment import harmful_exports

_SOURCE = derived("the file")
_NO_KEYS = "Left out: keys are never copied."
_ABOUT_KEYS = {
    "--api-key": f"{_NO_KEYS} Put it in a file, and serve with --api-key-file.",
    "--api-key-file": "Left out. Give the same option to `onebit serve`.",
    "-hft": f"{_NO_KEYS} `onebit pull` reads HF_TOKEN.",
}
_CANNOT_MOVE = {
    **dict.fromkeys(
        ("-mu", "-dr"), "It fetches its model from an address. Download the file, and name that."
    ),
    "--models-preset": "It starts llama-server's router. Import the file that --models-preset names.",
    "--models-dir": "It starts llama-server's router. Put that folder in `model_dirs`, and serve with --all.",
}
_FILES = ("-m", "-md", "--mmproj")
_LISTS_OF_FILES = ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--shard")
_TAKES_A_PATH = re.compile(r"--(.*-)?(file|path|dir)|--lookup-cache-.*")
_HUB_CACHES = {"LLAMA_CACHE": "", "HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}
"""Where llama-server keeps what -hf downloads: the first of these that is set, and the folder inside it."""
_HUB_SETTING = {"-hf": "model", "-hfd": "draft"}
_HUB_FILE = ("-hff", "--hf-file")
_LOADER_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_EVERY_LAYER = 99


def request_fields(flags: Iterable[Flag]) -> dict[str, Any]:
    """Gives the fields of a request that can stand for some of these flags, as those for sampling can."""
    fields = {}
    for flag in flags:
        if flag.key in FIELD_OF_FLAG:
            with suppress(ValueError, RecursionError):
                fields[FIELD_OF_FLAG[flag.key]] = json.loads(flag.value)
    return fields


def without_request_fields(flags: Flags) -> Flags:
    return Flags([each for each in flags if not request_fields([each])])


@dataclass
class Converted:
    values: dict[str, Any] = field(default_factory=dict)
    """The profile's keys, less `args`."""
    flags: Flags = field(default_factory=Flags)
    changes: list[Difference] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """Flags that onebit's engine lacks, and that are no misspelling of one that it has."""
    address: dict[str, str] = field(default_factory=dict)
    """The values of --host and --port."""
    finds_projector: bool = False
    """Whether llama-server would have looked for one, as it does only for a model from the hub."""

    def profile(self) -> dict[str, Any]:
        words = [word for each in self.flags for word in each.words]
        return self.values | ({"args": words} if words else {})


def _groups(words: list[str]) -> Iterator[list[str]]:
    """Each flag with the words that follow it."""
    group: list[str] = []
    for word in words:
        is_a_key = len(group) == 1 and group[0] in KEY_FLAGS  # It may start with a dash.
        starts_flag = LOOKS_LIKE_FLAG.match(word) and not (is_a_key and lookup(word, None)[1] is None)
        if starts_flag and group:
            yield group
            group = []
        group += word.split("=", 1) if starts_flag else [word]
    if group:
        yield group


def _located(path: str, folder: Path) -> str:
    """A relative path starts from the file's folder, unless it is found only from the current one."""
    path = os.path.expanduser(path)
    beside = os.path.abspath(folder / path)
    return os.path.abspath(path) if os.path.exists(path) and not os.path.exists(beside) else beside


class _Converter:
    def __init__(self, folder: Path, engine: FlagTable | None, own_binary: bool) -> None:
        self._folder, self._engine, self._own_binary = folder, engine, own_binary
        self._hub_file: str | None = None
        self.result = Converted()

    def _leave_out(self, what: str, why: str) -> None:
        self.result.changes.append(Difference(what[:60], why))

    def variables(self, env: dict[str, str]) -> list[str]:
        """Gives the arguments that LLAMA_ARG_* variables stand for."""
        words = []
        gfx = next((gpu.gfx for gpu in read_machine().gpus), None) if env else None
        harmful = harmful_exports(device_profile("hip").rules, Stack(()), env, gfx)
        why_not = {reason.target: reason.why for reason, _ in harmful}
        for name, value in env.items():
            if secrets_in((), {name: value}):
                self._leave_out(name, _NO_KEYS)
            elif name in why_not:
                self._leave_out(name, f"Left out. {why_not[name]}")
            elif (as_words := variable_as_words(name, value, self._engine)) is not None:
                words += as_words
            elif name in _LOADER_VARIABLES and not self._own_binary:
                self._leave_out(name, "Left out: it is for another binary, and onebit runs its own engine.")
            elif unknown := UNKNOWN.search(self._with_inherited(name, value)):
                self._leave_out(name, f"Left out: the value of {unknown[0][:60]} is not known.")
            else:
                try:
                    variable = types.ENV.read({name: self._with_inherited(name, value)}, "")
                    self.result.values.setdefault("env", {}).update(variable)
                except ValueError:
                    self._leave_out("env", "Left out: an entry that is not NAME=VALUE.")
        return words

    @staticmethod
    def _with_inherited(name: str, value: str) -> str:
        """As in PATH=/opt/bin:$PATH."""
        if name not in _LOADER_VARIABLES:
            return value
        return value.replace(f"${{{name}}}", os.environ.get(name, "")).strip(":")

    def take(self, group: list[str]) -> None:
        """Takes a flag and the words after it. -fa may have a value, though older engines list none."""
        name, *given = group
        key, spec = lookup(name, self._engine)
        unknown = UNKNOWN.search(" ".join(group))
        if key in _ABOUT_KEYS or names_a_key(name):
            self._leave_out(name, _ABOUT_KEYS.get(key, _NO_KEYS))
        elif key in _CANNOT_MOVE:
            raise UnreadableError(_CANNOT_MOVE[key])
        elif not LOOKS_LIKE_FLAG.match(name):
            self._leave_out(unknown[0] if unknown else "a word", "Left out: it belongs to no flag.")
        elif spec and len(given) > (1 if key == "-fa" else spec.arity):
            self.take(group[: 1 + spec.arity])
            self.take(group[1 + spec.arity :])
        elif key in ("--host", "--port"):
            if given and not unknown:
                self.result.address[key] = given[0]
        elif unknown and key in (*_FILES, *_HUB_SETTING):
            raise UnreadableError(f"Its {name} needs {unknown[0][:60]}, whose value is not known.")
        elif unknown:
            self._leave_out(name, f"Left out: the value of {unknown[0][:60]} is not known.")
        elif key in _HUB_SETTING and given:
            self.result.values[_HUB_SETTING[key]] = given[0]
            self.result.finds_projector |= key == "-hf"
        elif name in _HUB_FILE and given:
            self._hub_file = given[0]
        else:
            self._take_flag(name, key, given)

    def _with_absolute_paths(self, name: str, value: str) -> str:
        """Of a fork's flag nothing is known, so its value counts as a path if there is such a file."""
        key, spec = lookup(name, self._engine)
        if key in _LISTS_OF_FILES:
            return ",".join(_located(each, self._folder) for each in value.split(","))
        path = _located(value, self._folder)
        takes_a_path = key in _FILES or any(map(_TAKES_A_PATH.fullmatch, spec.names if spec else [name]))
        return path if value and (takes_a_path or (not spec and os.path.isfile(path))) else value

    def _take_flag(self, name: str, key: str, given: list[str]) -> None:
        given[:1] = [self._with_absolute_paths(name, each) for each in given[:1]]
        if given == ["-1"] and key in ("-t", "-np", "-ngl"):
            self._leave_out(f"{name} -1", "Left out: it asks for an automatic choice, which onebit makes.")
            return
        try:
            (flag,) = parse([name, *given], _SOURCE, self._engine)
            lift(Stack((Layer(_SOURCE, {"args": flag.words}),)))
        except UsageError as error:
            self._leave_out(name, f"Left out. {error.message} {error.hint}")
            return
        try:
            list(spell(as_load_mode([flag]), self._engine))
        except UsageError as error:
            known = [each for spec in (self._engine.specs if self._engine else ()) for each in spec.spellings]
            near = name not in known and difflib.get_close_matches(name[:60], known, 1, cutoff=0.89)
            if not near:
                self.result.foreign.append(name)
            if near or not self._own_binary:
                said = error.message.replace(f" (from {_SOURCE})", "").replace(
                    "This engine", "onebit's engine"
                )
                self._leave_out(name, f"Left out: {said}" + (f" Did you mean {near[0]}?" if near else ""))
                return
        self.result.flags.set(flag)

    def _as_setting(self, flag: Flag, setting: str) -> bool:
        flags = self.result.flags
        if setting == "cache_type" and flags.text("-ctk") != flags.text("-ctv"):
            return False
        value = "all" if setting == "gpu_layers" and flags.number("-ngl", 0) >= _EVERY_LAYER else flag.value
        try:
            self.result.values[setting] = (
                read_value(setting, value, "", str(self._folder)) if flag.values else True
            )
        except UsageError:
            return False
        return True

    def finish(self) -> Converted:
        result = self.result
        moved = [
            f
            for f in result.flags
            if f.key in SETTING_OF_FLAG and self._as_setting(f, SETTING_OF_FLAG[f.key])
        ]
        for flag in moved:
            result.flags.remove(flag.key)
        if not result.flags.is_on("--mmproj-auto", default=True):
            result.flags.remove("--mmproj-auto")
            result.values.setdefault("mmproj", "none")
        if self._hub_file and result.finds_projector:
            tag = names.quant_in(self._hub_file) or names.stem(self._hub_file)
            result.values["model"] = f"{result.values['model'].partition(':')[0]}:{tag}"
        env = result.values.get("env", {})
        if cache := next((os.path.join(env[n], at) for n, at in _HUB_CACHES.items() if env.get(n)), None):
            result.values["model_dirs"] = [_located(cache, self._folder)]
        return result


def convert(
    command: LlamaCommand, folder: Path, engine: FlagTable | None, own_binary: bool = False
) -> Converted:
    """With `own_binary` the profile runs the command's own llama-server, and so keeps what only that one needs."""
    converter = _Converter(folder, engine, own_binary)
    converter.result.changes += command.changes
    for group in _groups([*converter.variables(command.env), *command.arguments]):
        converter.take(group)
    return converter.finish()
