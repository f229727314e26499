"""What onebit keeps on disk, how much room each part takes, and pruning what is not needed."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onebit.builds import store, trees
from onebit.config import folders, profiles
from onebit.config.files import locked
from onebit.errors import NotNowError, OnebitError
from onebit.host import instances
from onebit.models import folders as model_folders
from onebit.models import library, names

Kind = Literal["engine", "build", "source", "model", "download", "kept cache", "logs"]


@dataclass(frozen=True)
class Item:
    kind: Kind
    name: str
    path: Path
    size_bytes: int
    needed_for: tuple[str, ...] = ()
    """Why an engine or a build must stay."""
    ours: bool = True
    """False for what onebit only reads in place."""


def _size_of(paths: Iterable[Path]) -> int:
    """Adds up files and the contents of folders. A link inside a folder counts as nothing."""
    total = 0
    for path in paths:
        with suppress(OSError):
            if not path.is_dir():
                total += path.stat().st_size
                continue
            with os.scandir(path) as entries:
                total += _size_of(Path(each) for each in entries if not each.is_symlink())
    return total


def _unreadable_settings() -> str | None:
    """Names a file that cannot be read, and so could name any engine."""
    for name in (None, *profiles.available()):
        try:
            profiles.stack(name)
        except OnebitError:
            return f"profile {name}" if name else "config.yaml"
    return None


def _served_binaries() -> Iterator[tuple[Path, int]]:
    """An engine that is unloaded for now has no process, but its server will start it again."""
    for instance in instances.running():
        for model in instance.status()["models"]:
            yield Path(model["plan"]["engine"]["path"]), instance.port


def _uses_of_folders(engines: list[store.EngineRecord]) -> dict[Path | None, list[str]]:
    uses = defaultdict(list)
    for binary, port in _served_binaries():
        uses[trees.tree_of(binary)].append(f"serving on port {port}")
    has_damaged_record = len(engines) != len(store.names())
    for tree in trees.all_trees():
        if not uses[tree] and trees.processes_in(tree):
            uses[tree].append("running")
        if has_damaged_record:
            uses[tree].append("perhaps that of a damaged record")
    for engine in engines:
        if not engine.recipe:
            uses[trees.tree_of(engine.binary)].append(f"added as {engine.name}")
    for stack in profiles.readable_stacks():
        if path := stack.settings.llama_server:
            uses[trees.tree_of(Path(path, store.SERVER))].append(f"named in {stack.source('llama_server')}")
    return uses


def _uses_of_names(engines: list[store.EngineRecord]) -> dict[str, list[str]]:
    uses = defaultdict(list)
    for engine in engines:
        if devices := store.current_for(engine.name):
            uses[engine.name].append(f"current for {', '.join(devices)}")
    for name in store.rollback_names():
        uses[name].append("the next rollback")
    for stack in profiles.readable_stacks():
        if named := stack.settings.engine:
            uses[named].append(f"named in {stack.source('engine')}")
    if unreadable := _unreadable_settings():
        for engine in engines:
            uses[engine.name] = uses[engine.name] or [f"perhaps named in {unreadable}, which has a mistake"]
    return uses


def _profiles_of_family(family: str | None) -> list[str]:
    """A user's profile that asks for a family finds its engine without naming it."""
    own = set(profiles.own())
    asking = (each for each in profiles.readable_stacks() if each.profile in own and not each.settings.engine)
    return [f"of the family in profile {e.profile}" for e in asking if family and e.settings.family == family]


def _engines_and_builds() -> Iterator[Item]:
    """Engines that share a folder are counted once. A build is a folder that no engine has."""
    engines = store.list_engines()
    by_name, by_folder, counted = _uses_of_names(engines), _uses_of_folders(engines), set()
    # Those that stay come first, so that a shared folder's size is never promised as freed.
    for engine in sorted(engines, key=lambda each: not by_name[each.name]):
        if not engine.recipe or not (tree := trees.tree_of(engine.binary)):
            yield Item("engine", engine.name, engine.binary, 0, ("not built by onebit",), ours=False)
            continue
        uses = [*by_name[engine.name], *by_folder[tree]] or _profiles_of_family(engine.family)
        size = 0 if tree in counted else _size_of([tree])
        counted.add(tree)
        yield Item("engine", engine.name, tree, size, tuple(dict.fromkeys(uses)))
    for tree in trees.all_trees():
        if tree not in counted:
            uses = list(by_folder[tree])
            if trees.is_being_built(tree):
                uses.append("being built")
            yield Item("build", tree.name, tree, _size_of([tree]), tuple(dict.fromkeys(uses)))


def _sources() -> Iterator[Item]:
    for path in sorted((folders.cache_dir() / "sources").glob("*")):
        if path.suffix in (".gz", ".git"):
            yield Item("source", path.name, path, _size_of([path]))


def _kept_caches() -> Iterator[Item]:
    folder = folders.cache_dir() / "slots"
    if size := _size_of([folder]):
        yield Item("kept cache", "conversations", folder, size)


def _models() -> Iterator[Item]:
    for entry in library.scan(profiles.stack().settings.model_dirs):
        files = [entry.path.with_name(each) for each in names.shard_names(entry.path.name)]
        yield Item("model", entry.name, entry.path, _size_of(files), ours=entry.source != "ollama")
    for path in sorted(model_folders.hub_cache().glob("models--*/blobs/*.incomplete")):
        repository = path.parent.parent.name.removeprefix("models--").replace("--", "/")
        yield Item("download", repository, path, _size_of([path]))


def survey() -> list[Item]:
    items = [*_engines_and_builds(), *_sources(), *_models(), *_kept_caches()]
    state = folders.state_dir()
    if size := _size_of([state]):
        items.append(Item("logs", "logs and reports", state, size))
    return items


def prunable(with_sources: bool, with_caches: bool) -> list[Item]:
    items = [each for each in _engines_and_builds() if not each.needed_for]
    if with_sources:
        items += _sources()
    if with_caches:
        items += _kept_caches()
    return items


def _delete(item: Item) -> None:
    if item.kind == "engine":
        store.forget_engine(item.name)
    if item.kind in ("engine", "build"):
        trees.discard_if_unused(item.path)
    elif item.kind == "source":
        busy = NotNowError(f"A build is fetching {item.name}.", "Run this again when it has finished.")
        with locked(item.path.with_suffix(".lock"), busy):
            if item.path.is_dir():
                shutil.rmtree(item.path)
            else:
                item.path.unlink(missing_ok=True)
    else:
        # The folders stay, since a running engine saves into them.
        for path in item.path.rglob("*"):
            if not path.is_dir():
                path.unlink(missing_ok=True)


def prune(agreed: Iterable[Item]) -> list[Item]:
    """Deletes those of the agreed items that nothing has come to need meanwhile, and returns them."""
    wanted = {(each.kind, each.name, each.path) for each in agreed}
    unneeded = prunable(with_sources=True, with_caches=True)
    doomed = [each for each in unneeded if (each.kind, each.name, each.path) in wanted]
    for item in doomed:
        _delete(item)
    return doomed
