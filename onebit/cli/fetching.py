"""Getting what a start lacks: one question, then the download and the build at the same time."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from onebit.builds.builder import check_tools
from onebit.builds.recipe import BuildOptions, recipe_for
from onebit.cli import output, progress
from onebit.cli.build import build_with_progress
from onebit.cli.pull import warn_of_misfit
from onebit.config.layers import Stack
from onebit.config.listings import forget_listings
from onebit.config.values import show_bytes
from onebit.errors import OnebitError
from onebit.manage.offers import reference_for
from onebit.models import pulling
from onebit.models.hub import HubRepository


def fetch(stack: Stack, device: str | None, models: Sequence[str], yes: bool) -> bool:
    """Builds for `device`, and pulls `models`. False if the user declines.

    What is sure to fail does so before the question, and so before the minutes that the rest would take.
    """
    jobs, downloads = [], []
    if device:
        recipe = recipe_for(BuildOptions(device), warn=lambda _: None)  # The build itself warns.
        check_tools(recipe)
        jobs.append(f"build the engine for {recipe.device} (some minutes, once)")
    with ExitStack() as repositories:
        for reference in (reference_for(each, stack) for each in models):
            repository = repositories.enter_context(HubRepository(reference.repo))
            wanted = pulling.select(repository, reference, with_draft=False)
            warn_of_misfit(stack, repository, wanted)
            downloads.append((repository, wanted))
            jobs.append(f"download {reference} ({show_bytes(pulling.size_left(repository, wanted))})")
        if jobs:
            output.note(f"onebit will {' and '.join(jobs)}.")
            if not output.confirm("Go on?", yes):
                return False
        display = progress.of_download()
        with closing(display):
            pulled = _in_background(lambda: [pulling.pull(*each, display) for each in downloads], display)
            if device:
                build_with_progress(device)
            with progress.resumable(display):
                pulled.result()
    forget_listings()
    return True


def _in_background(work: Callable[[], object], display: progress.Display) -> Future[object]:
    """An executor would make Ctrl-C wait for a connection that has stalled."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            if isinstance(error, OnebitError):
                display.step("The download has failed.")
            future.set_exception(error)
        finally:
            display.close()

    threading.Thread(target=run, daemon=True).start()
    return future
