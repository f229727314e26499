"""What uses a model, for the moment before it is removed."""

import os
from collections.abc import Iterator
from contextlib import suppress

from onebit.config import profiles
from onebit.config.layers import read_value
from onebit.config.listings import shared_listings
from onebit.errors import NotNowError, OnebitError
from onebit.host import instances
from onebit.models import library
from onebit.models.removal import Removal, find_removal


def removal_of(typed: str) -> tuple[Removal, list[str]]:
    """What would be deleted, and the settings that name it. A model that is being served is refused."""
    base = profiles.stack()
    with shared_listings():
        removal = find_removal(read_value("model", typed, "MODEL", os.getcwd()), base.settings.model_dirs)
        _check_not_served(removal)
        return removal, list(dict.fromkeys(_settings_that_name(removal)))


def _check_not_served(removal: Removal) -> None:
    doomed = {os.path.realpath(each) for each in (*removal.files, *removal.blobs) if not each.is_symlink()}
    doomed.update(map(str, removal.files))
    for instance in instances.running():
        for served in instance.status()["models"]:
            plan = served["plan"]
            used = filter(None, [*plan["model"]["files"], plan["draft"], plan["mmproj"]])
            if any(each in doomed or os.path.realpath(each) in doomed for each in used):
                raise NotNowError(
                    f"{removal.name} is in use by the server on port {instance.port}.",
                    f"Stop it first, with `onebit stop --port {instance.port}`.",
                )


def _settings_that_name(removal: Removal) -> Iterator[str]:
    for stack in profiles.readable_stacks():
        for key in ("model", "default_model", "draft", "mmproj"):
            if reference := getattr(stack.settings, key):
                with suppress(OnebitError):
                    if library.locate(reference, stack.settings.model_dirs, True)[1] in removal.files:
                        yield f"{key} in {stack.source(key)}"
