"""`onebit import`: from a file or a process to planned and saved profiles, with an account of every difference."""

import json
import os
import re
import shlex
import zlib
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from onebit.builds import probe, store
from onebit.config import profiles, yamlfile
from onebit.config.files import FORMAT, read_text
from onebit.config.layers import Layer, Origin, Source, from_entries
from onebit.config.listings import shared_listings
from onebit.config.values import MIB, is_loopback
from onebit.engines.kind import EngineToAdd
from onebit.engines.llama.planning.flag_table import FlagTable, parse_help
from onebit.engines.llama.planning.flags import lookup
from onebit.engines.llama.planning.settings_table import FIELD_OF_FLAG
from onebit.engines.openai.planning import parse
from onebit.engines.registry import add_engine, make_plan
from onebit.errors import OnebitError, RefusedError, UsageError
from onebit.manage.importers import llama_swap, process, router_preset, script
from onebit.manage.importers.arguments import Converted
from onebit.manage.importers.commands import llama_command
from onebit.manage.importers.entries import Contents, Difference, ImportEntry, UnreadableError
from onebit.manage.importers.other_servers import WhisperServerError
from onebit.models import names
from onebit.models.library import NotDownloadedError

_MOST_NAMED_PROFILES = 8
_UNSAVED = Path("/profile")
_WHISPER_BUFFERS, _WHISPER_BASE_MIB = 1.3, 256
"""A guess at what whisper.cpp takes, from its file's size."""
_PLUMBING = (
    "-m --alias --device -fit --jinja --metrics -kvu --cache-ram --cache-idle-slots --slot-save-path --max-pause "
    "--spec-adaptive --spec-draft-device --spec-draft-ngl"
).split()
"""What onebit adds to any command in order to serve it. Any other flag that it adds is listed."""


@dataclass
class ImportOutcome:
    """What became of one model."""

    name: str
    profile: str | None = None
    result: Literal["moved", "unchanged", "exists", "preset", "not moved"] = "not moved"
    detail: str = ""
    """The plan in a few words, or what stands in the way."""
    can_serve: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    changes: list[Difference] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    """What the user could run to get it served."""


@dataclass
class Report:
    format: str
    models: list[ImportOutcome]
    changes: list[Difference]
    command: str | None
    """The one that serves them."""


def _our_engine() -> FlagTable | None:
    """The flags of the engine that onebit would use. No binary that the file names is ever asked."""
    current = store.current_names()
    device = store.best_device(current)
    try:
        return parse_help(probe.help_text(store.get_engine(current[device]).binary)) if device else None
    except OnebitError:
        return None


def _read(path: Path, engine: FlagTable | None) -> Contents:
    text, suffix = read_text(path), path.suffix.lower()
    by_content = suffix not in (".ini", ".sh", ".service") and not text.startswith("#!")
    has_models = re.search(r'^\{?\s{0,4}"?models"?:', text, re.MULTILINE)
    if suffix in (".yaml", ".yml") or (by_content and has_models):
        return llama_swap.read(text, path)
    has_sections = re.search(r"^\[[^ \]][^\]\n]*\] *$", text, re.MULTILINE) and "[Service]" not in text
    if suffix == ".ini" or (by_content and has_sections):
        return router_preset.read(text, path, engine)
    return script.read(text, path)


def _as_profile_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name).strip("-.+").encode()[:90].decode(errors="ignore") or "model"


def _sampling(converted: Converted) -> dict[str, Any]:
    """The values of the flags for which a field of a request can stand."""
    found = {}
    for flag in converted.flags:
        if flag.key in FIELD_OF_FLAG:
            with suppress(ValueError, RecursionError):
                found[flag.key] = json.loads(flag.value)
    return found


def _share_engines(models: list[tuple[ImportOutcome, Converted]]) -> None:
    """Makes models that differ only in their sampling one profile, in which each name is a preset."""
    groups: dict[str, list[tuple[ImportOutcome, Converted, dict[str, Any]]]] = {}
    for outcome, converted in models:
        sampling = _sampling(converted)
        flags = sorted(
            (each.key, each.values, each.on) for each in converted.flags if each.key not in sampling
        )
        values = sorted((converted.values | {"alias": None, "preload": None}).items())
        groups.setdefault(repr((flags, values, converted.foreign)), []).append((outcome, converted, sampling))
    for group in groups.values():
        (first, shared, first_sampling), *others = group
        if all(sampling == first_sampling for _, _, sampling in others):
            continue
        for key in first_sampling:
            shared.flags.remove(key)
        shared.values["presets"] = {
            name: {"defaults": {FIELD_OF_FLAG[key]: deepcopy(value) for key, value in sampling.items()}}
            for _, converted, sampling in group
            for name in converted.values["alias"]
        }
        for outcome, converted, _ in others:
            shared.values["preload"] = shared.values.get("preload") or converted.values.get("preload")
            outcome.result, outcome.profile = "preset", first.profile
            outcome.detail = f"Only its sampling differs, so it shares the engine of {first.name}."


def _layer(outcome: ImportOutcome, values: dict[str, Any]) -> Layer:
    """Reads the values as the saved profile will be read."""
    source = Source(Origin.PROFILE, str(outcome.profile))
    return from_entries(yamlfile.parse(yamlfile.dump(values), _UNSAVED), _UNSAVED, source)


def _plan(outcome: ImportOutcome, converted: Converted) -> None:
    """A binary that a file names is never run, so its profile is planned on onebit's engine."""
    entry = converted.entry
    values = converted.profile(with_own_binary=entry.flag_table is not None)
    stack = profiles.stack(None, _layer(outcome, values))
    try:
        plan = make_plan(stack, strict=False)
    except RefusedError:
        if "gpu_layers" in values:
            raise
        plan = make_plan(stack.over(stack.source("model"), gpu_layers="auto"), strict=False)
        converted.values["gpu_layers"] = "auto"  # As llama-server does when not all layers fit.
    limits, outcome.can_serve = plan.limits, True
    pool = f" of a shared {limits.ctx_size}" if limits.shares_a_pool else ""
    outcome.detail = f"{plan.device}, {limits.slots} x {limits.ctx_per_slot} tokens{pool}"
    for reason in plan.shown_reasons:
        key = lookup(reason.target, None)[0]
        is_plumbing = key in _PLUMBING or (key == "-ngl" and plan.device == "cpu")
        if key.startswith("-") and reason.source.origin != Origin.PROFILE and not is_plumbing:
            entry.note(f"{reason.target} {reason.value or ''}".strip(), f"onebit adds it. {reason.why}")
    for notice in plan.warnings:
        lacks_its_engine = notice.id == "engine-not-built" and "device" in values and not converted.own_binary
        if lacks_its_engine or notice.id == "engine-config-file":
            entry.note("engine", f"{notice.message} {notice.hint}")


class _Import:
    def __init__(self, dry_run: bool, force: bool) -> None:
        self._dry_run, self._force = dry_run, force
        self._profile_names: set[str] = set()
        self._public_names: set[str] = set()

    def _name(self, outcome: ImportOutcome, entry: ImportEntry, wanted: list[str]) -> list[str]:
        """Gives its public names, and its profile's. Letter case does not tell two names apart."""
        plain = profile = _as_profile_name(outcome.name)
        count, public = 1, []
        while profile.lower() in self._profile_names:
            profile = f"{plain}-{(count := count + 1)}"
        self._profile_names.add(profile.lower())
        outcome.profile = profile
        for typed in dict.fromkeys(map(str.strip, wanted or [outcome.name])):
            if (name := typed.replace(",", "_")) != typed:
                entry.note(typed, f"Named {name[:60]}, since a comma parts names.")
            if name.lower() in self._public_names:
                entry.note(name, "Left out: an earlier model has that name.")
            elif name:
                self._public_names.add(name.lower())
                public.append(name)
        return public or [profile]

    def _convert(self, outcome: ImportOutcome, entry: ImportEntry, engine: FlagTable | None) -> Converted:
        if entry.problem:
            raise UnreadableError(entry.problem)
        converted = Converted(llama_command(entry, _as_profile_name(outcome.name)), engine)
        wanted = [*entry.names, *converted.values.get("alias", ())]
        file_name = os.path.basename(converted.values["model"].partition(":")[0])
        outcome.name = wanted[0] if wanted else names.stem(file_name)
        converted.values["alias"] = self._name(outcome, entry, wanted)
        return converted

    def _save(self, outcome: ImportOutcome, settings: dict[str, Any]) -> None:
        outcome.settings, name = settings, str(outcome.profile)
        _layer(outcome, settings)  # Raises for what could not be read back.
        existing = next((file for own, file in profiles.own().items() if own.lower() == name.lower()), None)
        if existing and existing.read_bytes() == yamlfile.dump({"format": FORMAT, **settings}).encode():
            outcome.result = "unchanged"
        elif existing and not self._force:
            outcome.result, outcome.can_serve = "exists", False
            outcome.detail = f"{existing} differs, and was left as it is. --force replaces it."
        else:
            if not self._dry_run:
                profiles.save(existing.stem if existing else name, settings, self._force)
            outcome.result = "moved"

    def _move(self, outcome: ImportOutcome, converted: Converted) -> None:
        try:
            _plan(outcome, converted)
        except NotDownloadedError as error:
            outcome.detail = f"{error.wanted} is not on this machine yet."
            outcome.commands.append(shlex.join(["onebit", "pull", str(error.wanted)]))
        except OnebitError as error:
            outcome.detail = f"{error.message} {error.hint}".strip()
        try:
            self._save(outcome, converted.profile(with_own_binary=True))
        except UsageError as error:
            message = re.sub(rf"^{_UNSAVED}, line \d+: ", "", error.message)
            outcome.detail, outcome.can_serve = f"{message} {error.hint}", False

    def _move_whisper(self, outcome: ImportOutcome, entry: ImportEntry, whisper: WhisperServerError) -> None:
        """Its engine is named after its command, so that no other is ever replaced."""
        engine = f"whisper-{zlib.crc32(os.fsencode(whisper.command)):08x}"
        try:
            parse(whisper.command)
            size = round(os.path.getsize(whisper.model) * _WHISPER_BUFFERS / MIB) + _WHISPER_BASE_MIB
        except (UsageError, OSError) as error:
            cause = error.message if isinstance(error, UsageError) else f"{whisper.model}: {error.strerror}."
            outcome.detail, outcome.commands = f"{whisper} {cause}", list(whisper.instead)
            return
        outcome.detail, outcome.can_serve = f"transcription, on the engine {engine}", True
        settings = {
            "model": whisper.model,
            "alias": self._name(outcome, entry, entry.names),
            "engine": engine,
        }
        fixed = {"purpose": "transcription", "memory_size": size, "leak_margin": 0}
        self._save(outcome, settings | fixed | entry.settings)
        if outcome.can_serve and not self._dry_run and engine not in store.names():
            add_engine("openai", EngineToAdd(engine, command=whisper.command))

    def run(self, contents: Contents, engine: FlagTable | None, unnamed: str) -> Report:
        outcomes = [ImportOutcome(next(iter(entry.names), unnamed)) for entry in contents.entries]
        models = []
        for outcome, entry in zip(outcomes, contents.entries, strict=True):
            try:
                models.append((outcome, self._convert(outcome, entry, engine)))
            except WhisperServerError as whisper:
                self._move_whisper(outcome, entry, whisper)
            except UnreadableError as error:
                outcome.detail, outcome.commands = str(error), list(error.instead)
        if contents.shares_engines:
            _share_engines(models)
        for outcome, converted in models:
            if outcome.result != "preset":
                self._move(outcome, converted)
        for outcome, entry in zip(outcomes, contents.entries, strict=True):
            outcome.changes = list(dict.fromkeys(entry.changes)) if outcome.profile else []
        address = models[0][1].noted if models and contents.has_the_public_address else {}
        return Report(contents.format, outcomes, contents.changes, _serve_line(outcomes, address, contents))


def _serve_line(outcomes: list[ImportOutcome], address: dict[str, str], contents: Contents) -> str | None:
    """Naming the profiles serves just those, but one that fails stops the rest. With --all it is only left out."""
    saved = [each for each in outcomes if each.result in ("moved", "unchanged")]
    named = len(saved) <= _MOST_NAMED_PROFILES and all(each.can_serve for each in saved)
    words = [word for each in saved for word in ("--profile", str(each.profile))] if named else ["--all"]
    if not is_loopback(address.get("--host", "localhost")):
        why = "Left out. For other machines to reach onebit, run `onebit key add NAME`, and serve with --host 0.0.0.0."
        contents.note("--host", why)
    if address.get("--port", "").lstrip("0").isdigit():
        words += ["--port", address["--port"]]
    return shlex.join(["onebit", "serve", *words]) if saved else None


def import_from(source: Path | int, dry_run: bool, force: bool) -> Report:
    """The source is a file, or the id of a process."""
    with shared_listings():
        engine = _our_engine()
        if isinstance(source, int):
            contents = process.read(source)
        else:
            contents = _read(Path(os.path.abspath(source.expanduser())), engine)
        if not contents.entries:
            raise UsageError(f"{source} was read as {contents.format}, and has no model.", "Check the path.")
        return _Import(dry_run, force).run(contents, engine, Path(str(source)).stem)
