"""The quick isolation check that `serve` runs before it reports ready."""

import httpx

from onebit.checks import markers
from onebit.checks.client import Client, ServerError, together
from onebit.errors import OnebitError, RefusedError

_MOST_PROMPTS = 4
_TOKENS_NEEDED = 96
_SECONDS = 300.0


def self_check(socket: str, slots: int, ctx_per_slot: int) -> None:
    """Raises RefusedError on a leak. A model that repeats no marker proves nothing, and is let through."""
    if slots < 2 or ctx_per_slot < _TOKENS_NEEDED:
        return
    own = markers.new_markers(min(slots, _MOST_PROMPTS))
    transport = httpx.HTTPTransport(uds=socket, verify=False)
    with httpx.Client(transport=transport, base_url="http://localhost", trust_env=False) as http:
        client = Client(http, patience=_SECONDS)
        try:
            replies = together(lambda marker: markers.ask_marker(client, markers.recall_prompt(marker)), own)
        except ServerError as error:
            if error.unsupported:  # It generates no text, as with an embedding model.
                return
            raise OnebitError(
                f"The engine failed the self-check's {len(own)} concurrent requests: {error.message}",
                "Try --parallel 1 or another --device. --no-self-check skips this check.",
            ) from None
    if found := markers.leaks(own, replies, own):
        raise RefusedError(
            f"The self-check found a leak between slots in {len(found)} of {len(own)} answers: {found[0]}.",
            "Use --parallel 1 or another --device, and see `onebit verify`. "
            "--no-self-check serves anyway, with one client's text in another's answers.",
        )
