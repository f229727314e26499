"""Reading one of a running server's reports over its private socket."""

from typing import Any

import httpx

from onebit.errors import NotNowError, OnebitError
from onebit.host.instances import Instance


def ask(instance: Instance, path: str, key: str | None = None) -> dict[str, Any]:
    try:
        with instance.client() as client:
            response = client.get(path, headers={"X-Api-Key": key} if key else {})
    except httpx.TransportError:
        raise NotNowError(
            f"onebit on port {instance.port} (pid {instance.pid}) does not answer.",
            f"See `onebit logs --port {instance.port}`.",
        ) from None
    if response.status_code == 404:
        raise OnebitError(
            f"The server on port {instance.port} is an older onebit than this one.",
            "Stop it and start it again.",
        )
    answer: dict[str, Any] = response.json()
    if response.is_error:
        raise OnebitError(answer["error"]["message"], "See `onebit logs`.")
    return answer
