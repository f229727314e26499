"""The engines on this machine: a record for each, and which one is current for each device."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onebit.config import folders
from onebit.config.files import (
    PRIVATE,
    DamagedRecordError,
    check_name,
    locked,
    read_record,
    replace_link,
    validate_record,
    write_record,
)
from onebit.errors import EngineError, UsageError, did_you_mean
from onebit.host.machine import read_machine

SERVER = "llama-server"
LLAMA = "llama"
"""The kind of a record that names none."""
BY_PREFERENCE = ("vulkan", "hip", "hrx", "cpu")
_LONGEST_HISTORY = 50


@dataclass(frozen=True)
class EngineRecord:
    name: str
    binary: Path
    family: str | None = None
    pin: str | None = None
    commit: str | None = None
    devices: tuple[str, ...] = ("cpu",)
    """What it can serve. The first is the device that it was made for."""
    patches: tuple[Mapping[str, str], ...] = ()
    """The `name` and `sha256` of each, in the order applied."""
    hashes: Mapping[str, str] = field(default_factory=dict)
    """SHA-256 of the binary and its libraries, by path from the binary's folder."""
    rocm_path: str | None = None
    rpc_protocol: tuple[int, int, int] | None = None
    source: str | None = None
    runtime_commit: str | None = None
    gfx: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    cmake: Mapping[str, str] = field(default_factory=dict)
    """The options given with `--cmake`. They are among `options` too."""
    compiler: str | None = None
    version: str | None = None
    created: str | None = None
    recipe: str | None = None
    """A digest of all that went into the build. None for an engine that onebit did not build."""
    follows_pin: bool | None = None
    """Whether `onebit upgrade` may replace it: it was its device's default build. None in a record of 0.2."""
    kind: str = LLAMA
    command: tuple[str, ...] = ()
    """For an engine that is started from a command line: its words, with their placeholders."""

    @property
    def can_be_current(self) -> bool:
        """Only a llama-server can, since profiles and other programs expect its flags. Others go by name."""
        return self.kind == LLAMA

    def to_json(self) -> dict[str, Any]:
        plain = {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }
        return plain | {"binary": str(self.binary)}


@dataclass
class _Selection:
    current: dict[str, str]
    """The engine's name, by device."""
    history: list[dict[str, str]]
    """For each switch, oldest first, the engine that each of its devices had before."""


def root() -> Path:
    return folders.data_dir() / "engines"


def _record_path(name: str) -> Path:
    return root() / "records" / f"{name}.json"


def _read(name: str) -> EngineRecord:
    path = _record_path(name)
    stored = read_record(path)
    engine = validate_record(EngineRecord, stored | {"name": name}, path)
    if not ({"devices", "hashes"} <= stored.keys() and (engine.devices or engine.command)):
        raise DamagedRecordError(path)
    return replace(engine, binary=root() / engine.binary)


def names() -> list[str]:
    return sorted(path.stem for path in (root() / "records").glob("*.json"))


def list_engines() -> list[EngineRecord]:
    """Those whose records can be read. `get_engine` says what is wrong with any other of `names`."""
    engines = []
    for name in names():
        with suppress(UsageError, FileNotFoundError):
            engines.append(_read(name))
    return engines


def get_engine(name: str) -> EngineRecord:
    known = names()
    if name not in known:
        others = f"There are {', '.join(known)}." if known else "Make one with `onebit build`."
        raise UsageError(f"There is no engine named {name!r}.", did_you_mean(name, known) + others)
    return _read(name)


def engine_with_binary(path: Path) -> EngineRecord | None:
    """Of several records of one binary, one that knows its family."""
    real = os.path.realpath(path)
    found = [engine for engine in list_engines() if os.path.realpath(engine.binary) == real]
    return min(found, key=lambda engine: engine.family is None, default=None)


def _read_selection() -> _Selection:
    path = root() / "current.json"
    try:
        stored = validate_record(_Selection, read_record(path), path)
    except FileNotFoundError:
        return _Selection({}, [])
    known = names()
    current, *history = (
        {device: name for device, name in each.items() if name in known and device in BY_PREFERENCE}
        for each in (stored.current, *stored.history)
    )
    return _Selection(current, history)


def current_names() -> dict[str, str]:
    """The current engine's name, by device."""
    return _read_selection().current


def current_for(name: str) -> list[str]:
    return [device for device, current in current_names().items() if current == name]


def current_engine(device: str) -> EngineRecord | None:
    name = current_names().get(device)
    return _read(name) if name else None


def best_device(current: Mapping[str, str]) -> str | None:
    """Of the devices that have an engine, the one that this machine would rather use."""
    order = BY_PREFERENCE if read_machine().gpus else ("cpu", *BY_PREFERENCE)
    return next((device for device in order if device in current), None)


def stable_folder(device: str | None = None) -> Path:
    """Its `llama-server` links to the device's current engine; with no device, to the best device's."""
    return root() / "current" / (device or "auto")


@contextmanager
def _editing_selection() -> Iterator[_Selection]:
    with locked(root() / "store.lock"):
        selection = _read_selection()
        yield selection
        history = [
            kept
            for switch in selection.history[-_LONGEST_HISTORY:]
            if (kept := {device: name for device, name in switch.items() if _record_path(name).exists()})
        ]
        write_record(root() / "current.json", {"current": selection.current, "history": history})
        best = best_device(selection.current)
        _link(stable_folder() / SERVER, selection.current[best] if best else None)
        for device in BY_PREFERENCE:
            _link(stable_folder(device) / SERVER, selection.current.get(device))


def _link(link: Path, name: str | None) -> None:
    if name is None:
        link.unlink(missing_ok=True)
        return
    with suppress(UsageError):  # One damaged record must not block the switch away from it.
        replace_link(link, _read(name).binary)


def _devices_to_switch(selection: _Selection, engine: EngineRecord) -> list[str]:
    """The device that it was made for, and its other devices that now share that one's engine or have none."""
    leaving = selection.current.get(engine.devices[0])
    return [device for device in engine.devices if selection.current.get(device) in (None, leaving)]


def _switch(selection: _Selection, engine: EngineRecord, devices: list[str]) -> None:
    replaced = [device for device in devices if selection.current.get(device) not in (None, engine.name)]
    selection.history.append({device: selection.current[device] for device in replaced})
    selection.current.update(dict.fromkeys(devices, engine.name))


def check_name_is_free(name: str, recipe: str | None) -> None:
    """A build may take over the name of an earlier build, unless that would change what is current."""
    if check_name(name, "an engine") not in names():
        return
    holder = _read(name)
    if recipe is None or holder.recipe is None:
        raise UsageError(
            f"There already is an engine named {name}.",
            f"Choose another name, or run `onebit engine remove {shlex.quote(name)}` first.",
        )
    if holder.recipe != recipe and (devices := current_for(name)):
        raise UsageError(
            f"{name} is the current engine for {', '.join(devices)}, and this build differs from it.",
            "Choose another --name, and switch with `onebit engine use NAME` once it has proved itself.",
        )


def save_engine(engine: EngineRecord, make_current: bool = False) -> None:
    """In any case it becomes current for those of its devices that have no engine yet."""
    inside = engine.binary.is_relative_to(root())
    binary = engine.binary.relative_to(root()) if inside else engine.binary
    mode = PRIVATE if engine.command else 0o644  # A command may set a token.
    with _editing_selection() as selection:
        check_name_is_free(engine.name, engine.recipe)
        write_record(_record_path(engine.name), engine.to_json() | {"binary": str(binary)}, mode)
        selection.history = [
            {
                device: name
                for device, name in switch.items()
                if name != engine.name or device in engine.devices
            }
            for switch in selection.history
        ]
        if make_current:
            _switch(selection, engine, _devices_to_switch(selection, engine))
        for device in engine.devices if engine.can_be_current else ():
            selection.current.setdefault(device, engine.name)


def _usable(name: str) -> EngineRecord:
    engine = get_engine(name)
    if not os.access(engine.binary, os.X_OK):
        raise EngineError(
            f"The binary of engine {name} is gone: {engine.binary}.",
            f"Build it again, or forget it with `onebit engine remove {shlex.quote(name)}`.",
        )
    return engine


def mend_links(name: str) -> None:
    """Make sure that an engine is still there, and the stable folders right, as after a move of the store."""
    with _editing_selection():
        _usable(name)


def check_can_be_current(engine: EngineRecord) -> None:
    if not engine.can_be_current:
        raise UsageError(
            f"Engine {engine.name} is not a {SERVER}, so it cannot be a device's current engine.",
            f"Serve with `--engine {engine.name}`, or put `engine: {engine.name}` in a profile.",
        )


def use_engine(name: str, device: str | None = None) -> EngineRecord:
    with _editing_selection() as selection:
        engine = _usable(name)
        check_can_be_current(engine)
        if device and device not in engine.devices:
            raise UsageError(
                f"Engine {name} serves {', '.join(engine.devices)}, not {device}.",
                f"Build one that does with `onebit build --device {device}`.",
            )
        # Where there is no GPU, a switch that left the CPU alone would change nothing that runs.
        cpu_too = ["cpu"] if "cpu" in engine.devices and not read_machine().gpus else []
        _switch(selection, engine, [device] if device else _devices_to_switch(selection, engine) + cpu_too)
    return engine


def use_engines(by_device: Mapping[str, str]) -> None:
    """Makes one switch of several, so that one rollback undoes it."""
    with _editing_selection() as selection:
        selection.history.append(
            {each: name for each, name in selection.current.items() if each in by_device}
        )
        selection.current.update(by_device)


def rollback_names() -> set[str]:
    """Names the engines that the next rollback would make current, with or without a device."""
    selection = _read_selection()
    previous = {
        device: name
        for switch in selection.history
        for device, name in switch.items()
        if selection.current.get(device) != name
    }
    return set(previous.values())


def rollback(device: str | None = None) -> dict[str, str]:
    """Undo the last switch, or the last that changed one device. Returns what is current again."""
    with _editing_selection() as selection:
        for switch in reversed(selection.history):
            undone = {
                each: name
                for each, name in switch.items()
                if device in (None, each) and selection.current.get(each) != name
            }
            if undone:
                for each, name in undone.items():
                    selection.current[each] = _usable(name).name
                    del switch[each]
                return undone
        raise UsageError(
            f"There is no earlier engine to go back to{f' for {device}' if device else ''}.",
            "`onebit engine list` shows the engines, and `onebit engine use NAME` picks one.",
        )


def forget_engine(name: str) -> None:
    """Drop the record. Its devices go back to the engine that they had before, or to any that serves them."""
    with _editing_selection() as selection:
        _record_path(name).unlink(missing_ok=True)
        others = [engine for engine in list_engines() if engine.can_be_current]
        for device in [device for device, current in selection.current.items() if current == name]:
            candidates = [engine.name for engine in others if device in engine.devices]
            earlier = [
                switch[device] for switch in reversed(selection.history) if switch.get(device) in candidates
            ]
            del selection.current[device]
            if candidates:
                selection.current[device] = (earlier or candidates)[0]
