"""Inspecting a llama-server that was built elsewhere, and removing any engine."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from onebit.builds import probe, store, trees
from onebit.builds.store import SERVER, EngineRecord
from onebit.config.devices import GPU_DEVICES, device_profile
from onebit.errors import EngineError, NotNowError, UsageError

_BINARY_FOLDERS = (".", "bin", "build/bin", "build", "server/build")


def locate_binary(given: str, names: tuple[str, ...]) -> Path:
    """Takes a path, a program on PATH, or a folder that holds a program of one of these names."""
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if not path.exists() and "/" not in given:
        path = Path(os.path.abspath(shutil.which(given) or path))
    if path.is_dir():
        inside = [path / folder / name for folder in _BINARY_FOLDERS for name in names]
        path = next((each for each in inside if each.exists()), inside[0])
    if not path.is_file() or not os.access(path, os.X_OK):
        raise UsageError(f"{path} is not an executable file.", f"Give --binary a {names[0]}, or its folder.")
    # A link would let the engine change under its record; the stable folder's would lead to itself.
    return path.resolve()


def _devices(binary: Path) -> tuple[str, ...]:
    """By its libraries, which show even without the GPU, and by `--list-devices` for a static build or a script."""
    beside, listed = probe.backends_beside(binary) or (), ""
    with suppress(EngineError):
        listed = " ".join(device.id for device in probe.list_devices(binary))
    gpus = [d for d in GPU_DEVICES if d in beside or re.search(rf"\b{device_profile(d).prefix}\d", listed)]
    return (*gpus, "cpu")


def inspect_llama_server(name: str, given: str, family: str | None) -> EngineRecord:
    binary = locate_binary(given, (SERVER,))
    if "--ctx-size" not in (text := probe.help_text(binary)) or "--host" not in text:
        raise UsageError(
            f"{binary} is not a {SERVER}: its --help lacks the options of one.",
            "Check the path, or give --kind.",
        )
    near = (binary.parent, binary.parent.parent / "lib")
    kinds = ("llama", "ggml", "mtmd", "hrx")
    libraries = [path for folder in near for kind in kinds for path in folder.glob(f"lib{kind}*.so*")]
    return EngineRecord(
        name=name,
        binary=binary,
        family=family,
        devices=_devices(binary),
        hashes=trees.hash_files(binary, libraries),
        version=probe.version(binary),
    )


def remove_engine(name: str) -> None:
    """Its files go too if onebit built them and no other engine shares them."""
    if name not in store.names():
        store.get_engine(name)  # Raises. A record that is only damaged can still be removed.
    folders = {engine.name: trees.tree_of(engine.binary) for engine in store.list_engines()}
    tree = folders.pop(name, None)
    if tree and tree not in folders.values() and (running := trees.processes_in(tree)):
        raise NotNowError(
            f"Engine {name} is running, as process {', '.join(map(str, running))}.",
            "Stop it with `onebit stop`, or switch engines and run `onebit reload`.",
        )
    store.forget_engine(name)
    trees.sweep()
