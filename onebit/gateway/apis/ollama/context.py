"""The `context` of /api/generate: numbers that a client gets with an answer, and sends back to go on from it.

Ollama's are token ids. These hold the messages, four bytes to a number, so that the chat template sees them as turns.
"""

import struct
from contextlib import suppress
from typing import Any

from onebit.gateway.apis.request_editor import objects_at
from onebit.gateway.errors import ApiError
from onebit.wire import Json, dumps, json_object


def pack(messages: list[Json]) -> list[int]:
    data = dumps({"messages": messages})
    data += b" " * (-len(data) % 4)
    return list(struct.unpack(f"<{len(data) // 4}i", data))


def unpack(numbers: list[Any]) -> list[Json]:
    with suppress(struct.error):
        if found := json_object(struct.pack(f"<{len(numbers)}i", *numbers)):
            return objects_at(found, "messages")
    raise ApiError(
        400, "This `context` did not come from onebit. Leave it out, or send the turns to /api/chat."
    )
