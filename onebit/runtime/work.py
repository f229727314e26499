"""A request, as far as the runtime needs to know it."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Work:
    """The gateway's ticket puts it into the sets of its model and its engine. Every count derives from those."""

    slots: int
    """How many it occupies. 0 for a request that computes nothing, such as /tokenize or a WebSocket."""
    unread_tokens: int = 0
    """An upper bound on the prompt; 0 once the answer has begun."""
    at_engine: bool = False
    waits_on_client: bool = False
