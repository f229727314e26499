"""`onebit pull`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output, progress
from onebit.cli.options import Given, with_settings
from onebit.config.values import show_bytes
from onebit.errors import OnebitError, RefusedError, UsageError

if TYPE_CHECKING:
    from onebit.config.layers import Stack
    from onebit.models.hub import HubRepository
    from onebit.models.names import HubReference
    from onebit.models.pulling import Pulled


@with_settings(only=("device", "gpu", "parallel", "ctx_size", "ctx_per_slot", "cache_type"))
def pull(
    given: Given,
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REPO[:QUANT]",
            help="Such as Qwen/Qwen3-4B-GGUF:Q4_K_M. With no quant: Q4_K_M, Q8_0, or the only model.",
        ),
    ],
    list_only: Annotated[
        bool, typer.Option("--list", help="Download nothing: show how each quant would run on this machine.")
    ] = False,
    with_draft: Annotated[bool, typer.Option("--draft", help="Also fetch the repository's draft.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask about a model that cannot fit.")
    ] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Download a model, with its shards and projector, into the Hugging Face cache. It resumes.

    The options for the device and the context only say what the model has to fit.
    """
    if len(given.profiles) > 1:
        raise UsageError("A model can be judged for one profile at a time.", "Give --profile once.")
    stack = given.stack()
    if list_only:
        _list(_parse(reference), stack, as_json)
        return
    pulled = _pull(reference, stack, with_draft, may_ask=not yes and output.is_interactive())
    if as_json:
        output.print_json(
            {
                "repo": pulled.reference.repo,
                "revision": pulled.revision,
                "path": pulled.files[0],
                "files": pulled.files,
                "mmproj": pulled.projector,
                "draft": pulled.draft,
                "downloaded_bytes": pulled.downloaded_bytes,
            }
        )
        return
    output.say(str(pulled.files[0]))
    state = "Done." if pulled.downloaded_bytes else "It was already here."
    draft = f" --draft {pulled.draft_name}" if pulled.draft else ""
    output.note(f"{state} Serve it with `onebit serve {pulled.reference}{draft}`.")
    if pulled.draft_name and not pulled.draft:
        output.note("The repository also has a draft, which can speed up answers. --draft fetches it.")


def pull_with_progress(reference: str) -> None:
    """Prints to stderr alone."""
    _pull(reference)


def _parse(text: str) -> "HubReference":
    from onebit.models.names import hub_reference

    if reference := hub_reference(text.strip().rstrip("/")):
        return reference
    raise UsageError(
        f"{text!r} does not name a repository.", "Give owner/repo[:quant], as in Qwen/Qwen3-4B-GGUF:Q4_K_M."
    )


def _pull(
    text: str, stack: "Stack | None" = None, with_draft: bool = False, may_ask: bool = False
) -> "Pulled":
    from onebit.config import profiles
    from onebit.models import pulling
    from onebit.models.hub import HubRepository

    reference = _parse(text)
    with HubRepository(reference.repo) as repository:
        wanted = pulling.select(repository, reference, with_draft)
        if not repository.has_downloaded(first := wanted.shards[0]):
            _warn_of_misfit(stack or profiles.stack(), repository, first, may_ask)
        with progress.resumable(in_bytes=True) as display:
            return pulling.pull(repository, wanted, display)


def _warn_of_misfit(stack: "Stack", repository: "HubRepository", first: str, may_ask: bool) -> None:
    """Only a person at a terminal can stop the download: the model may be meant for another machine."""
    from onebit.manage.quants import misfit
    from onebit.models.hub import UnavailableError

    try:
        refusal = misfit(stack, repository, first)
    except UnavailableError:
        raise
    except OnebitError as error:
        output.warn(f"onebit cannot tell whether this model fits. {error.message}")
        return
    if refusal:
        others = f"`onebit pull {repository.name} --list` shows which quants fit."
        output.warn(refusal.message, f"{refusal.hint}\n{others}")
        if may_ask and not output.confirm("Download it anyway?", default=False):
            raise RefusedError("Nothing has been downloaded.", others)


def _list(reference: "HubReference", stack: "Stack", as_json: bool) -> None:
    from onebit.manage.quants import survey
    from onebit.models import names
    from onebit.models.hub import HubRepository

    with HubRepository(reference.repo) as repository:
        output.note(f"Reading the headers of {repository.name}")
        quants = survey(stack, repository)
    best = next((each for each in quants if each.recommended), None)
    draft = names.draft_for((best or quants[0]).file, repository.files)
    if as_json:
        output.print_json(
            {
                "repo": repository.name,
                "revision": repository.revision,
                "quants": [{"quant": each.label, **asdict(each)} for each in quants],
                "recommended": best and best.reference,
                "draft": draft,
            }
        )
        return
    rows = []
    for each in quants:
        notes = {"take this one": each.recommended, "downloaded": each.downloaded}
        remark = each.problem if each.fits is None else ", ".join(note for note in notes if notes[note])
        size = each.size_bytes and show_bytes(each.size_bytes)
        rows.append(
            (each.label, size, output.yes_or_no(each.fits), each.placement, each.ctx_per_slot, remark)
        )
    output.table(("Quant", "Size", "Fits", "Runs on", "Context", ""), rows)
    if best:
        also = " Add --draft for the repository's draft." if draft else ""
        output.say(f"\nGet it with `onebit pull {best.reference}`.{also}")
    elif quants[0].fits is False:
        output.say(f"\nNone fits. `onebit plan {quants[0].reference}` says what the smallest would need.")
