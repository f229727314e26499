"""Reading what an engine sends, which may be anything."""

from typing import Any

import orjson


def json_object(data: bytes) -> dict[str, Any] | None:
    try:
        found = orjson.loads(data)
    except orjson.JSONDecodeError:
        return None
    return found if isinstance(found, dict) else None
