"""`onebit import`: from a file to planned and saved profiles, with an account of every difference."""

import os
import re
import shlex
import shutil
import zlib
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
from onebit.engines.openai.planning import parse
from onebit.engines.registry import add_engine, make_plan
from onebit.errors import OnebitError, UsageError
from onebit.manage.importers import llama_swap, router_preset, script
from onebit.manage.importers.arguments import Converted, convert, request_fields, without_request_fields
from onebit.manage.importers.commands import LlamaCommand, llama_command
from onebit.manage.importers.entries import Contents, Difference, ImportEntry, UnreadableError
from onebit.manage.importers.other_servers import WhisperServerError
from onebit.models import names
from onebit.models.library import NotDownloadedError

_MOST_NAMED_PROFILES = 8
_WHISPER_BUFFERS, _WHISPER_BASE_MIB = 1.3, 256
"""A guess at what whisper.cpp takes, from its file's size."""
_FIRST_KEYS = ("description", "model", "alias")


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


@dataclass
class _PendingProfile:
    """A profile before it is planned and saved."""

    outcome: ImportOutcome
    converted: Converted
    own_binary: str | None
    on_our_engine: Converted
    """What is planned. It differs from `converted` where the profile keeps its own binary, which is never run."""
    settings: dict[str, Any]

    def values(self, converted: Converted) -> dict[str, Any]:
        values = converted.profile() | self.settings
        return {key: values[key] for key in (*_FIRST_KEYS, *values) if key in values}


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
    if suffix in (".yaml", ".yml") or (
        by_content and re.search(r'^\{?\s{0,4}"?models"?:', text, re.MULTILINE)
    ):
        return llama_swap.read(text, path, os.environ)
    has_sections = re.search(r"^\[[^ \]][^\]\n]*\] *$", text, re.MULTILINE) and "[Service]" not in text
    if suffix == ".ini" or (by_content and has_sections):
        return router_preset.read(text, path, engine)
    return script.read(text, path, os.environ)


def _as_profile_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name).strip("-.+").encode()[:90].decode(errors="ignore") or "model"


class _UniqueNames:
    """Hands out each name once. Letter case does not tell two apart, in a profile's name or in a request."""

    def __init__(self) -> None:
        self._profiles: set[str] = set()
        self._public: set[str] = set()

    def profile(self, wanted: str) -> str:
        plain = _as_profile_name(wanted)
        candidates = (
            plain if count == 1 else f"{plain}-{count}" for count in range(1, len(self._profiles) + 2)
        )
        name = next(each for each in candidates if each.lower() not in self._profiles)
        self._profiles.add(name.lower())
        return name

    def public(self, wanted: list[str], outcome: ImportOutcome) -> list[str]:
        free = []
        for typed in dict.fromkeys(wanted):
            name = typed.strip().replace(",", "_")
            if name != typed.strip():
                outcome.changes.append(
                    Difference(typed[:60], f"Named {name[:60]}, since a comma parts names.")
                )
            if name.lower() in self._public:
                outcome.changes.append(Difference(name[:60], "Left out: an earlier model has that name."))
            elif name:
                self._public.add(name.lower())
                free.append(name)
        return free


def _binary_to_keep(
    command: LlamaCommand, entry: ImportEntry, converted: Converted, has_engine: bool
) -> str | None:
    """The command's own llama-server stays in use if onebit has no engine yet, or lacks some of its flags."""
    if has_engine and not converted.foreign:
        return None
    program = os.path.expanduser(command.program)
    found = shutil.which(entry.folder / program if "/" in program else program, path=command.env.get("PATH"))
    return os.path.abspath(found) if found and not store.engine_with_binary(Path(found)) else None


def _convert_entry(
    entry: ImportEntry, outcome: ImportOutcome, engine: FlagTable | None, unique: _UniqueNames
) -> _PendingProfile:
    if entry.problem:
        raise UnreadableError(entry.problem)
    entry = script.out_of_shell(entry, os.environ)
    command = llama_command(entry, _as_profile_name(outcome.name))
    converted = on_our_engine = convert(command, entry.folder, engine)
    model = entry.settings.get("model") or converted.values.get("model")
    if not model:
        raise UnreadableError("It names no model, with -m or -hf.")
    if binary := _binary_to_keep(command, entry, converted, has_engine=engine is not None):
        converted = convert(command, entry.folder, engine, own_binary=True)
        lacking = f"lacks {', '.join(converted.foreign)[:200]}" if engine else "is not built yet"
        why = f"Kept as `llama_server`, since onebit's engine {lacking}. It was not run, so its flags are unchecked."
        converted.changes.insert(0, Difference(binary, why))
    aliases = list(converted.values.get("alias", ()))
    if not entry.names:
        stem = names.stem(os.path.basename(model.partition(":")[0]))
        outcome.name = next(iter(aliases), entry.label or stem)
    outcome.profile = unique.profile(outcome.name)
    outcome.changes += converted.changes
    settings = {key: value for key, value in entry.settings.items() if value is not False}
    settings["alias"] = unique.public([*(entry.names or [outcome.name]), *aliases], outcome)
    settings["alias"] = settings["alias"] or unique.public([outcome.profile], outcome)
    return _PendingProfile(outcome, converted, binary, on_our_engine, settings)


def _share_engines(all_pending: list[_PendingProfile]) -> list[_PendingProfile]:
    """Makes models that differ only in their sampling one profile, in which each name is a preset."""
    groups: dict[str, list[_PendingProfile]] = {}
    for pending in all_pending:
        shaping = sorted(
            (each.key, each.values, each.on) for each in without_request_fields(pending.converted.flags)
        )
        values = sorted(
            (pending.converted.values | pending.settings | {"alias": None, "preload": None}).items()
        )
        groups.setdefault(repr((shaping, values)), []).append(pending)
    for first, *others in groups.values():
        fields = [request_fields(each.converted.flags) for each in (first, *others)]
        if all(each == fields[0] for each in fields):
            continue
        for converted in (first.converted, first.on_our_engine):
            converted.flags = without_request_fields(converted.flags)
        presets = first.settings["presets"] = {first.settings["alias"][0]: {"defaults": fields[0]}}
        for other, defaults in zip(others, fields[1:], strict=True):
            presets |= {name: {"defaults": dict(defaults)} for name in other.settings["alias"]}
            if other.settings.get("preload"):
                first.settings["preload"] = True
            other.outcome.result, other.outcome.profile = "preset", first.outcome.profile
            other.outcome.detail = (
                f"Only its sampling differs, so it shares the engine of {first.outcome.name}."
            )
    return [each for each in all_pending if each.outcome.result != "preset"]


def _layer(name: str, values: dict[str, Any], path: Path) -> Layer:
    """Reads the values as the saved profile will be read."""
    return from_entries(yamlfile.parse(yamlfile.dump(values), path), path, Source(Origin.PROFILE, name))


def _plan(pending: _PendingProfile, path: Path) -> None:
    outcome = pending.outcome
    layer = _layer(str(outcome.profile), pending.values(pending.on_our_engine), path)
    try:
        plan = make_plan(profiles.stack(None, layer), strict=False)
        if plan.projector and not (pending.converted.finds_projector or "mmproj" in layer.values):
            pending.settings["mmproj"] = "none"
            why = f"Set to none, as the file loads none. Remove that, and {plan.projector.path.name} is used."
            outcome.changes.append(Difference("mmproj", why))
            return _plan(pending, path)
    except NotDownloadedError as error:
        outcome.detail = f"{error.hub_reference} is not on this machine yet."
        outcome.commands.append(shlex.join(["onebit", "pull", str(error.hub_reference)]))
    except OnebitError as error:
        outcome.detail = f"{error.message} {error.hint}".strip()
    else:
        limits, outcome.can_serve = plan.limits, True
        pool = f" of a shared {limits.ctx_size}" if limits.shares_a_pool else ""
        outcome.detail = f"{plan.device}, {limits.slots} x {limits.ctx_per_slot} tokens{pool}"
    return None


def _save(outcome: ImportOutcome, settings: dict[str, Any], path: Path, dry_run: bool, force: bool) -> None:
    outcome.settings, name = settings, str(outcome.profile)
    _layer(name, outcome.settings, path)  # Raises for what could not be read back.
    existing = next((file for own, file in profiles.own().items() if own.lower() == name.lower()), None)
    if existing and existing.read_bytes() == yamlfile.dump({"format": FORMAT, **outcome.settings}).encode():
        outcome.result = "unchanged"
    elif existing and not force:
        outcome.result, outcome.can_serve = "exists", False
        outcome.detail = f"{existing} differs, and was left as it is. --force replaces it."
    else:
        if not dry_run:
            profiles.save(existing.stem if existing else name, outcome.settings, force)
        outcome.result = "moved"


def _move_whisper(
    whisper: WhisperServerError,
    entry: ImportEntry,
    outcome: ImportOutcome,
    unique: _UniqueNames,
    dry_run: bool,
    force: bool,
) -> None:
    """Its engine is named after its command, so that no other is ever replaced."""
    asked = EngineToAdd(f"whisper-{zlib.crc32(os.fsencode(whisper.command)):08x}", command=whisper.command)
    try:
        parse(whisper.command)
        size = os.path.getsize(whisper.model)
    except (UsageError, OSError) as error:
        cause = error.message if isinstance(error, UsageError) else f"{whisper.model}: {error.strerror}."
        outcome.detail, outcome.commands = f"{whisper} {cause}", list(whisper.instead)
        return
    outcome.profile, outcome.can_serve = unique.profile(outcome.name), True
    outcome.detail = f"transcription, on the engine {asked.name}"
    settings = {
        "model": whisper.model,
        "alias": unique.public(entry.names or [outcome.name], outcome),
        "engine": asked.name,
        "purpose": "transcription",
        "memory_size": round(size * _WHISPER_BUFFERS / MIB) + _WHISPER_BASE_MIB,
        "leak_margin": 0,
    } | {key: value for key, value in entry.settings.items() if value is not False}
    _save(outcome, settings, entry.folder / "import", dry_run, force)
    if outcome.can_serve and not dry_run and asked.name not in (each.name for each in store.list_engines()):
        add_engine("openai", asked)


def _address_options(all_pending: list[_PendingProfile], changes: list[Difference]) -> list[str]:
    if any(not is_loopback(each.converted.address.get("--host", "localhost")) for each in all_pending):
        why = "Left out. For other machines to reach onebit, run `onebit key add NAME`, and serve with --host 0.0.0.0."
        changes.append(Difference("--host", why))
    port, *others = {each.converted.address.get("--port", "") for each in all_pending}
    if others:
        changes.append(
            Difference("--port", "Left out. All models share one port, and a request names its model.")
        )
    return ["--port", port] if port.isdigit() and not others else []


def _serve_command(
    outcomes: list[ImportOutcome], all_pending: list[_PendingProfile], contents: Contents
) -> str | None:
    """Naming the profiles serves just those, but one that fails stops the rest. With --all it is only left out."""
    saved = [each for each in outcomes if each.result in ("moved", "unchanged")]
    if not saved:
        return None
    named = len(saved) <= _MOST_NAMED_PROFILES and all(each.can_serve for each in saved)
    words = [word for each in saved for word in ("--profile", str(each.profile))] if named else ["--all"]
    if contents.has_the_public_address and (
        served := [each for each in all_pending if each.outcome in saved]
    ):
        words += _address_options(served, contents.changes)
    return shlex.join(["onebit", "serve", *words])


def import_file(path: Path, dry_run: bool, force: bool) -> Report:
    path = Path(os.path.abspath(path.expanduser()))
    with shared_listings():
        engine = _our_engine()
        contents = _read(path, engine)
        if not contents.entries:
            raise UsageError(
                f"{path} was read as {contents.format}, and no model was found in it.",
                "Give a llama-swap file, a router preset, or a script with llama-server lines.",
            )
        outcomes, all_pending, unique = [], [], _UniqueNames()
        for number, entry in enumerate(contents.entries, 1):
            outcome = ImportOutcome(
                next(iter(entry.names), entry.label or f"{path.stem}-{number}"), changes=entry.changes
            )
            outcomes.append(outcome)
            try:
                all_pending.append(_convert_entry(entry, outcome, engine, unique))
            except WhisperServerError as whisper:
                _move_whisper(whisper, entry, outcome, unique, dry_run, force)
            except UnreadableError as error:
                outcome.detail, outcome.commands, outcome.changes = str(error), list(error.instead), []
        for pending in _share_engines(all_pending) if contents.shares_engines else all_pending:
            try:
                _plan(pending, path)
                own_binary = {"llama_server": pending.own_binary} if pending.own_binary else {}
                _save(pending.outcome, pending.values(pending.converted) | own_binary, path, dry_run, force)
            except UsageError as error:
                message = re.sub(rf"^{re.escape(str(path))}, line \d+: ", "", error.message)
                pending.outcome.detail, pending.outcome.can_serve = f"{message} {error.hint}", False
    return Report(
        contents.format, outcomes, contents.changes, _serve_command(outcomes, all_pending, contents)
    )
