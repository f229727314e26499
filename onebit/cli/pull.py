"""`onebit pull`."""

from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output, progress
from onebit.errors import UsageError

if TYPE_CHECKING:
    from onebit.models.hub import Pulled


def pull(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REPO[:QUANT]",
            help="Such as Qwen/Qwen3-4B-GGUF:Q4_K_M. With no quant: Q4_K_M, Q8_0, or the only model.",
        ),
    ],
    as_json: output.JsonFlag = False,
) -> None:
    """Download a model, with its shards and projector, into the Hugging Face cache. It resumes."""
    pulled = _pull(reference)
    if as_json:
        output.print_json(
            {
                "repo": pulled.reference.repo,
                "revision": pulled.revision,
                "path": pulled.files[0],
                "files": pulled.files,
                "mmproj": pulled.projector,
                "downloaded_bytes": pulled.downloaded_bytes,
            }
        )
        return
    output.say(str(pulled.files[0]))
    state = "Done." if pulled.downloaded_bytes else "It was already here."
    output.note(f"{state} Serve it with `onebit serve {pulled.reference}`.")


def pull_with_progress(reference: str) -> None:
    """Prints to stderr alone."""
    _pull(reference)


def _pull(text: str) -> "Pulled":
    from onebit.models import hub
    from onebit.models.names import hub_reference

    reference = hub_reference(text.strip().rstrip("/"))
    if reference is None:
        raise UsageError(
            f"{text!r} does not name a repository.",
            "Give owner/repo[:quant], as in Qwen/Qwen3-4B-GGUF:Q4_K_M.",
        )
    with progress.resumable(in_bytes=True) as display:
        return hub.pull(reference, display)
