"""`onebit pull`."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output, progress
from onebit.cli.options import Given, with_settings
from onebit.cli.served_models import serves_everything
from onebit.config.values import show_bytes
from onebit.errors import OnebitError, RefusedError, UsageError
from onebit.host import instances

if TYPE_CHECKING:
    from onebit.config.layers import Stack
    from onebit.manage.offers import Offer
    from onebit.models.hub import HubRepository
    from onebit.models.names import HubReference
    from onebit.models.pulling import FilesToPull, Pulled

_PURPOSE_TITLES = {
    "agent": "Coding agent",
    "chat": "Chat",
    "editor": "Completion in an editor",
    "embedding": "Embeddings",
    "transcription": "Speech to text",
    "speech": "Text to speech",
}
_OFFER_LINE = "{:25}  {:10}  {:>8}  {:>7}  {:11}  {}"


@with_settings(only=("device", "gpu", "parallel", "ctx_size", "ctx_per_slot", "cache_type"))
def pull(
    given: Given,
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A short name such as qwen3:8b, or OWNER/REPO[:QUANT]. With none: what suits this machine.",
        ),
    ] = None,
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
    from onebit.manage.offers import reference_for

    if len(given.profiles) > 1:
        raise UsageError("A model can be judged for one profile at a time.", "Give --profile once.")
    stack = given.stack()
    if name is None:
        _show_offers(stack, as_json)
        return
    reference = reference_for(name, stack)
    if list_only:
        _list(reference, stack, as_json)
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
    draft = ["--draft", str(pulled.draft_name)] if pulled.draft else []
    serve = ["serve", str(pulled.reference) if "/" in name else name, *draft]
    output.note(f"{state} Serve it with `onebit {shlex.join(serve)}`.")
    for each in filter(serves_everything, instances.running()):
        output.note(f"`onebit reload --port {each.port}` adds it to the server that is running.")
    if pulled.draft_name and not pulled.draft:
        output.note("The repository also has a draft, which can speed up answers. --draft fetches it.")


def _pull(reference: "HubReference", stack: "Stack", with_draft: bool, may_ask: bool) -> "Pulled":
    from onebit.models import pulling
    from onebit.models.hub import HubRepository

    with HubRepository(reference.repo) as repository:
        wanted = pulling.select(repository, reference, with_draft)
        # Only a person at a terminal can stop the download: the model may be meant for another machine.
        if (
            warn_of_misfit(stack, repository, wanted)
            and may_ask
            and not output.confirm("Download it anyway?", default=False)
        ):
            raise RefusedError("Nothing has been downloaded.", _other_quants(repository))
        with progress.resumable(progress.of_download()) as display:
            return pulling.pull(repository, wanted, display)


def _other_quants(repository: "HubRepository") -> str:
    return f"`onebit pull {shlex.quote(repository.name)} --list` shows which quants fit."


def warn_of_misfit(stack: "Stack", repository: "HubRepository", wanted: "FilesToPull") -> bool:
    """True if the model, which is yet to be downloaded, cannot be served here."""
    from onebit.manage.quants import misfit
    from onebit.models.hub import UnavailableError

    if repository.has_downloaded(first := wanted.shards[0]):
        return False
    try:
        refusal = misfit(stack, repository, first)
    except UnavailableError:
        raise
    except OnebitError as error:
        output.warn(f"onebit cannot tell whether this model fits. {error.message}")
        return False
    if refusal:
        output.warn(refusal.message, f"{refusal.hint}\n{_other_quants(repository)}")
    return bool(refusal)


def _offer_line(offer: "Offer") -> str:
    quant, sampling = offer.quant, offer.entry.sampling
    shown = "/".join(f"{sampling[key]:g}" for key in ("temp", "top-p", "top-k") if key in sampling)
    notes = {"MTP draft": quant.speculation, offer.drawback: offer.drawback, "downloaded": quant.downloaded}
    remark = ", ".join(str(note) for note, holds in notes.items() if holds)
    size = show_bytes(quant.size_bytes or 0)
    return _OFFER_LINE.format(f"  {offer.entry.name}", quant.label, size, quant.ctx_per_slot, shown, remark)


def _show_offers(stack: "Stack", as_json: bool) -> None:
    """A table that folds its cells would break the names, which are to be copied."""
    from onebit.manage.offers import offers

    by_purpose = offers(stack)
    everything = [each for listed in by_purpose.values() for each in listed]
    if as_json:
        output.print_json([each.to_json() for each in everything])
        return
    output.say(_OFFER_LINE.format("", "Quant", "Size", "Context", "Sampling", "").rstrip())
    for purpose, listed in by_purpose.items():
        lines = [_offer_line(each).rstrip() for each in listed if each.quant.fits]
        output.say("\n".join([_PURPOSE_TITLES[purpose], *(lines or ["  none fits"])]))
    if too_large := [each.entry.name for each in everything if not each.quant.fits]:
        output.say(f"\nToo large for this machine: {', '.join(too_large)}.")
    output.say("\nSampling is the publisher's temperature/top-p/top-k, which serving then uses.")
    if (first := by_purpose["chat"][0]).quant.fits:
        output.say(
            f"Take the first for your purpose: `onebit pull {shlex.quote(first.entry.name)}` downloads it,"
            f"\nand `onebit run {shlex.quote(first.entry.name)}` also chats with it."
        )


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
        output.say(f"\nGet it with `onebit pull {shlex.quote(best.reference)}`.{also}")
    elif quants[0].fits is False:
        output.say(
            f"\nNone fits. `onebit plan {shlex.quote(quants[0].reference)}` says what the smallest would need."
        )
