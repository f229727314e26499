"""The folders that engines are built in and run from. One that is in use is never touched."""

import itertools
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from onebit.builds import store
from onebit.config.files import locked, sha256_file
from onebit.errors import NotNowError

FINISHED = "finished"
"""The name of a file that marks a build as whole."""
_RESUMABLE_SECONDS = 14 * 24 * 3600


def _builds() -> Path:
    return store.root().resolve() / "builds"


def tree_of(binary: Path) -> Path | None:
    """None for a binary that onebit did not build."""
    return next((folder for folder in binary.resolve().parents if folder.parent == _builds()), None)


def lock(digest: str) -> AbstractContextManager[None]:
    busy = NotNowError("The same build is already running.", "Wait for it to finish.")
    return locked(store.root() / "locks" / digest, busy)


def processes_in(tree: Path) -> list[int]:
    """The processes that run a program from this folder, as far as this user may see."""
    found = []
    for link in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(link / "exe").startswith(f"{tree}/"):
                found.append(int(link.name))
    return found


def _recorded() -> set[Path | None]:
    return {tree_of(engine.binary) for engine in store.list_engines()}


def folder_for(device: str, digest: str) -> Path:
    """The same for the same recipe, so that a build resumes, but never a finished one."""
    recorded = _recorded()
    names = (f"{device}-{digest}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    folders = (_builds() / name for name in names)
    return next(each for each in folders if each not in recorded and not (each / FINISHED).exists())


def all_trees() -> list[Path]:
    return sorted(each for each in _builds().glob("*-*") if each.is_dir() and not each.is_symlink())


def _digest_of(tree: Path) -> str:
    return tree.name.split("-")[1]


def is_being_built(tree: Path) -> bool:
    with suppress(NotNowError), lock(_digest_of(tree)):
        return False
    return True


def sweep() -> None:
    """Delete the finished builds that no engine uses any more, and unfinished ones after two weeks."""
    for tree in all_trees():
        with suppress(NotNowError, OSError):
            if (tree / FINISHED).exists() or time.time() - tree.stat().st_mtime > _RESUMABLE_SECONDS:
                discard_if_unused(tree)


def discard_if_unused(tree: Path) -> None:
    """Deletes a folder that no record names and no process runs from."""
    # A damaged record may mean any folder.
    if tree in _recorded() or len(store.list_engines()) != len(store.names()):
        return
    with lock(_digest_of(tree)):
        if tree.exists() and tree not in _recorded() and not processes_in(tree):
            # Renamed first, so that half a tree is never resumed.
            doomed = tree.with_name(f"{tree.name}-{os.urandom(4).hex()}")
            tree.rename(doomed)
            (doomed / FINISHED).touch()
            shutil.rmtree(doomed, ignore_errors=True)


def hash_files(binary: Path, others: Iterable[Path]) -> dict[str, str]:
    files = {binary, *(path for path in others if path.is_file() and not path.is_symlink())}
    return {os.path.relpath(path, binary.parent): sha256_file(path) for path in sorted(files)}


def changed_files(engine: store.EngineRecord) -> list[str]:
    """The files that are gone, or no longer as they were recorded."""
    changed = []
    for name, recorded in engine.hashes.items():
        try:
            if sha256_file(engine.binary.parent / name) != recorded:
                changed.append(name)
        except OSError:
            changed.append(name)
    return changed
