"""Knowing before downloading: plans for models that are still on the hub, made from their headers."""

from functools import partial
from typing import TYPE_CHECKING

from onebit.config.layers import Stack
from onebit.config.values import show_bytes
from onebit.engines.registry import kind_for, make_plan
from onebit.errors import OnebitError, UsageError
from onebit.models import names
from onebit.models.chosen import Chosen, choose_models
from onebit.models.facts import TAKES_A_PROJECTOR
from onebit.models.library import NoModelError, NotDownloadedError
from onebit.plan.values import Plan

if TYPE_CHECKING:
    from onebit.models.hub import HubRepository


def preview_plan(stack: Stack) -> Plan:
    """The plan that `onebit plan` shows, for a model that is here or on the hub."""
    try:
        return make_plan(stack, strict=False)
    except NoModelError:
        raise
    except NotDownloadedError:
        if plan := kind_for(stack).preview(stack, partial(choose_models, read_absent=_read_from_hub)):
            return plan
        raise


def read_from(repository: "HubRepository", first: str, wants_projector: bool) -> Chosen:
    """One model of a repository, with the projector that a pull would bring."""
    model = repository.read_model(first)
    takes_projector = wants_projector and model.role in TAKES_A_PROJECTOR
    beside = names.projector_for(first, repository.files) if takes_projector else None
    projector = repository.read_model(beside) if beside else None
    name = names.library_name(repository.name, first, repository.files)
    size = show_bytes(model.size + (projector.size if projector else 0))
    caution = (
        "not-downloaded",
        f"{name} is not on this machine. It was planned from its headers on the hub.",
        f"`onebit pull {name}` downloads its {size}.",
    )
    return Chosen(name, model, None, projector, (caution,))


def _read_from_hub(reference: names.HubReference, wants_projector: bool) -> Chosen:
    # The hub's client is slow to import, and most plans need none.
    from onebit.models.hub import HubRepository

    try:
        with HubRepository(reference.repo) as repository:
            return read_from(repository, names.choose(reference, repository.files), wants_projector)
    except OnebitError as error:
        # Whatever the cause, a model that is not here is a usage error.
        raise UsageError(f"{reference} is not on this machine. {error.message}", error.hint) from None
