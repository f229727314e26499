"""Deleting the engines, builds, sources and kept caches that can be done without."""

import shutil
from collections.abc import Iterable

from onebit.config.files import locked
from onebit.engines import store, trees
from onebit.errors import NotNowError
from onebit.resolve import disk
from onebit.resolve.disk import Item


def prunable(with_sources: bool, with_caches: bool) -> list[Item]:
    items = [each for each in disk.engines_and_builds() if not each.needed_for]
    if with_sources:
        items += disk.sources()
    if with_caches:
        items += disk.kept_caches()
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
    doomed = [each for each in prunable(True, True) if (each.kind, each.name, each.path) in wanted]
    for item in doomed:
        _delete(item)
    return doomed
