"""Knowing before downloading: plans for models that are still on the hub, made from their headers."""

from functools import partial

from onebit.config.layers import Stack
from onebit.engines.registry import kind_for, make_plan
from onebit.errors import OnebitError, UsageError
from onebit.models import names
from onebit.models.chosen import Chosen, choose_models
from onebit.models.library import NoModelError, NotDownloadedError
from onebit.plan.values import Plan


def preview_plan(stack: Stack) -> Plan:
    """The plan that `onebit plan` shows, for a model that is here or on the hub."""
    try:
        return make_plan(stack, strict=False)
    except NoModelError:
        raise
    except NotDownloadedError:
        if plan := kind_for(stack).preview(
            stack, partial(choose_models, read_absent=partial(_from_hub, stack))
        ):
            return plan
        raise


def _from_hub(stack: Stack, wanted: str, wants_projector: bool) -> Chosen:
    # The hub's client is slow to import, and most plans need none.
    from onebit.manage.offers import reference_for
    from onebit.manage.quants import read_from
    from onebit.models.hub import HubRepository

    reference = reference_for(wanted, stack)
    try:
        with HubRepository(reference.repo) as repository:
            return read_from(repository, names.choose(reference, repository.files), wants_projector)
    except OnebitError as error:
        # Whatever the cause, a model that is not here is a usage error.
        raise UsageError(f"{reference} is not on this machine. {error.message}", error.hint) from None
