"""llama-server's arguments and variables as a profile's settings. What has no setting stays under `args`."""

import difflib
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from onebit.builds import probe, store
from onebit.config.devices import device_profile
from onebit.config.layers import Layer, Stack, derived, read_value
from onebit.config.secrets import names_a_key, secrets_in
from onebit.engines.llama.planning.flag_table import FlagTable
from onebit.engines.llama.planning.flags import LOOKS_LIKE_FLAG, Flag, Flags, lookup, parse
from onebit.engines.llama.planning.request import lift, variable_as_words
from onebit.engines.llama.planning.settings_table import SETTING_OF_FLAG
from onebit.engines.llama.planning.spelling import as_load_mode, spell
from onebit.errors import UsageError
from onebit.host.machine import read_machine
from onebit.manage.importers.entries import UNKNOWN, ImportEntry, UnreadableError
from onebit.models import names
from onebit.plan.environment import harmful_exports

_SOURCE = derived("the command")
_NO_KEYS = "Left out: keys are never copied."
_ABOUT_KEYS = {
    "--api-key": f"{_NO_KEYS} Put it in a file, and serve with --api-key-file.",
    "--api-key-file": "Left out. Give the same option to `onebit serve`.",
    "-hft": f"{_NO_KEYS} `onebit pull` reads HF_TOKEN.",
}
_FILES = ("-m", "-md", "--mmproj")
_LISTS_OF_FILES = ("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--shard")
_TAKES_A_PATH = re.compile(r"--(.*-)?(file|path|dir)|--lookup-cache-.*|--model-vocoder|--mcp-servers-config")
_HUB_CACHES = {"LLAMA_CACHE": "", "HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}
"""Where llama-server keeps what -hf downloads: the first of these that is set, and the folder inside it."""
_HUB_SETTING = {"-hf": "model", "-hfd": "draft"}
_NOTED_APART = ("--host", "--port", "-hff", "--hf-file", "--models-preset", *_HUB_SETTING)
_LOADER_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_LAYERS = {"-1": "auto", "-2": "all"}
_BACK_END = re.compile(r"(?<![a-z])(vulkan|radv|amdvlk|rocm|hip|hrx|cpu-only)(?![a-z])")
_DEVICE_OF = {"radv": "vulkan", "amdvlk": "vulkan", "rocm": "hip", "cpu-only": "cpu"}


class Converted:
    """The profile for an entry whose first word is llama-server. What differs is added to the entry's changes."""

    def __init__(self, entry: ImportEntry, engine: FlagTable | None) -> None:
        self.entry, self._engine = entry, entry.flag_table or engine
        self.values: dict[str, Any] = {}
        """The profile's keys, less `args`."""
        self.flags = Flags()
        self.noted: dict[str, str] = {}
        """The values of flags that go neither to a setting of their own nor to the engine."""
        self.own_binary: str | None = None
        """The command's llama-server, if the profile keeps it. Only then do the next two go into the profile."""
        self.foreign: dict[Flag, str] = {}
        """Flags that onebit's engine lacks, each with its complaint."""
        self._loader_env: dict[str, str] = {}
        for group in self._groups([*self._variables(), *entry.command[1:]]):
            self._take(*group)
        self._make_settings()
        self._choose_engine()

    def profile(self, with_own_binary: bool) -> dict[str, Any]:
        values, flags = dict(self.values), list(self.flags)
        if self.own_binary and with_own_binary:
            values |= {"env": values.get("env", {}) | self._loader_env, "llama_server": self.own_binary}
            flags += self.foreign
        values["args"] = [word for each in flags for word in each.words]
        in_order = ("description", "model", "alias", *values)
        return {key: values[key] for key in in_order if values.get(key) not in (None, [], {})}

    def _variables(self) -> Iterator[str]:
        """Gives the arguments that LLAMA_ARG_* variables stand for."""
        env = self.entry.env
        gfx = next((gpu.gfx for gpu in read_machine().gpus), None) if env else None
        harmful = harmful_exports(device_profile("hip").rules, Stack(()), env, gfx)
        why_not = {reason.target: reason.why for reason, _ in harmful}
        for name, value in env.items():
            if not (name.isascii() and name.isidentifier()):
                self.entry.note("env", "Left out: an entry that is not NAME=VALUE.")
            elif secrets_in((), {name: value}):
                self.entry.note(name, _NO_KEYS)
            elif name in why_not:
                self.entry.note(name, f"Left out. {why_not[name]}")
            elif (words := variable_as_words(name, value, self._engine)) is not None:
                yield from words
            elif name in _LOADER_VARIABLES:
                paths = filter(None, UNKNOWN.sub(os.environ.get(name, ""), value).split(":"))
                is_a_search = name == "LD_PRELOAD" or not self.entry.binary_is_here
                self._loader_env[name] = ":".join(paths if is_a_search else map(self.entry.locate, paths))
            elif unknown := UNKNOWN.search(value):
                self.entry.note(name, f"Left out: the value of {unknown[0][:60]} is not known.")
            else:
                self.values.setdefault("env", {})[name] = value

    def _groups(self, words: list[str]) -> Iterator[list[str]]:
        """Each flag with its values. One may start with a dash; -fa may have one or not."""
        group, arity = list[str](), None
        for word in words:
            key, spec = lookup(word.partition("=")[0], self._engine)
            is_due = arity is not None and len(group) <= arity
            if LOOKS_LIKE_FLAG.match(word) and (spec or not is_due or group[0] in ("-fa", "--flash-attn")):
                yield from filter(None, [group])
                group, arity = word.split("=", 1), max(spec.arity, key == "-fa") if spec else None
            elif group and (is_due or arity is None):
                group.append(word)
            else:
                self.entry.note(word if UNKNOWN.fullmatch(word) else "a word", "Left out: it has no flag.")
        yield from filter(None, [group])

    def _take(self, name: str, *given: str) -> None:
        key, value = lookup(name, self._engine)[0], "".join(given[:1])
        unknown = UNKNOWN.search(" ".join(given))
        if key in _ABOUT_KEYS or names_a_key(name) or secrets_in([name, *given], {}):
            self.entry.note(name, _ABOUT_KEYS.get(key, _NO_KEYS))
        elif key in ("-mu", "-dr"):
            raise UnreadableError("It fetches its model from an address. Download the file, and name that.")
        elif unknown and key in (*_FILES, *_HUB_SETTING):
            raise UnreadableError(f"Its {name} needs {unknown[0][:60]}, whose value is not known.")
        elif key in _NOTED_APART:
            self.noted[key.replace("--hf-file", "-hff")] = value
        elif unknown:
            self.entry.note(name, f"Left out: the value of {unknown[0][:60]} is not known.")
        elif key in ("-t", "-np") and value == "-1":
            self.entry.note(f"{name} -1", "Left out: it asks for an automatic choice, which onebit makes.")
        else:
            value = _LAYERS.get(value, value) if key == "-ngl" else self._with_absolute_paths(name, value)
            self._take_flag([name, value, *given[1:]] if given else [name])

    def _with_absolute_paths(self, name: str, value: str) -> str:
        """Of a fork's flag nothing is known, so its value counts as a path if there is such a file."""
        key, spec = lookup(name, self._engine)
        if key in _LISTS_OF_FILES:
            return ",".join(map(self.entry.locate, value.split(",")))
        takes_a_path = key in _FILES or any(map(_TAKES_A_PATH.fullmatch, spec.names if spec else [name]))
        is_a_file = not spec and os.path.isfile(self.entry.folder / value)
        return self.entry.locate(value) if value and (takes_a_path or is_a_file) else value

    def _take_flag(self, words: list[str]) -> None:
        name = words[0]
        try:
            (flag,) = parse(words, _SOURCE, self._engine)
            lift(Stack((Layer(_SOURCE, {"args": flag.words}),)))
        except UsageError as error:
            self.entry.note(name, f"Left out. {error.message} {error.hint}")
            return
        try:
            list(spell(as_load_mode([flag]), self._engine))
            self.flags.set(flag)
        except UsageError as error:
            said = error.message.replace(f" (from {_SOURCE})", "").replace("This engine", "onebit's engine")
            known = [each for spec in (self._engine.specs if self._engine else ()) for each in spec.spellings]
            if name not in known and (near := difflib.get_close_matches(name[:60], known, 1, cutoff=0.89)):
                self.entry.note(name, f"Left out: {said} Did you mean {near[0]}?")
            else:
                self.foreign[flag] = said

    def _make_settings(self) -> None:
        flags, values, noted = self.flags, self.values, self.noted
        values |= {setting: noted[key] for key, setting in _HUB_SETTING.items() if noted.get(key)}
        if noted.get("-hff") and noted.get("-hf"):
            tag = names.quant_in(noted["-hff"]) or names.stem(noted["-hff"])
            values["model"] = f"{noted['-hf'].partition(':')[0]}:{tag}"
        cache_types_differ = flags.text("-ctk") != flags.text("-ctv")
        for flag in list(flags):
            setting = SETTING_OF_FLAG.get(flag.key)
            if setting and not (setting == "cache_type" and cache_types_differ):
                with suppress(UsageError):
                    values[setting] = read_value(setting, flag.value, "", "/") if flag.values else True
                    flags.remove(flag.key)
        # llama-server looks for a projector only with -hf, and onebit beside any model.
        if not flags.is_on("--mmproj-auto", default="-hf" in noted or "model" not in values):
            flags.remove("--mmproj-auto")
            values.setdefault("mmproj", "none")
        env = values.get("env", {})
        if cache := next((os.path.join(env[n], at) for n, at in _HUB_CACHES.items() if env.get(n)), None):
            values["model_dirs"] = [self.entry.locate(cache)]
        values |= self.entry.settings
        if not values.get("model"):
            router = "It names no model with -m or -hf, so it is llama-server's router."
            if preset := noted.get("--models-preset"):
                raise UnreadableError(router, shlex.join(["onebit", "import", self.entry.locate(preset)]))
            raise UnreadableError(f"{router} Put its models' folder in `model_dirs`, and serve with --all.")

    def _choose_device(self, binary: str | None) -> None:
        """Left to itself onebit takes Vulkan, whatever the command's own binary was built for."""
        entry = self.entry
        # Some packages have a GPU's libraries in every build.
        libraries = probe.backends_beside(Path(binary)) if binary and read_machine().gpus else None
        clues = (entry.build_clues or " ".join(libraries or ()) or entry.command[0]).lower()
        devices = {_DEVICE_OF.get(each, each) for each in _BACK_END.findall(clues)}
        if len(devices) == 1:
            self.values["device"] = device = devices.pop()
            self.entry.note("device", f"Set to {device}, which its llama-server seems to use.")
        elif devices or any(name.startswith(("HSA_", "HIP_", "ROC")) for name in entry.env):
            entry.note("device", "Its back end is unclear, and onebit tries Vulkan first. ROCm is `hip`.")

    def _choose_engine(self) -> None:
        """The command's own llama-server stays if it is running, or if no engine of onebit's can take its place."""
        entry, program = self.entry, self.entry.command[0]
        path = entry.locate(program) if "/" in program and entry.binary_is_here else program
        binary = shutil.which(path, path=entry.env.get("PATH")) if entry.binary_is_here else None
        if not self.flags.get("--device"):
            self._choose_device(binary)
        device = self.values.get("device")
        if entry.flag_table:
            why = "it is the one that runs"
        elif self._engine is None or (device and not store.current_engine(device)):
            why = f"onebit has no engine{f' for {device}' if device else ''} yet. Its flags are unchecked"
        else:
            lacking = ", ".join(each.spelling for each in self.foreign)[:200]
            why = lacking and f"onebit's engine lacks {lacking}. Its flags are unchecked"
        record = store.engine_with_binary(Path(binary)) if binary else None
        if why and binary and not (record and store.current_for(record.name)):
            self.own_binary = os.path.abspath(binary)
            entry.note("llama_server", f"Set to {self.own_binary}, since {why}.")
            return
        for flag, said in self.foreign.items():
            self.entry.note(flag.spelling, f"Left out: {said}")
        for name in self._loader_env:
            self.entry.note(name, "Left out: it is for another binary, and onebit runs its own engine.")
