"""A client's request, read within the stated limits."""

import asyncio
import codecs
import re
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web

from onebit.gateway.apis import ApiError, Route

MAX_HEADER_BYTES = 16384
MAX_HEADERS = 128
MAX_JSON_DEPTH = 1024  # The parser's own limit.
_BODY_SILENCE_SECONDS = 60
_FORM_MODEL = re.compile(rb'name="model"\r\n(?:[^\r\n]+\r\n)*\r\n([^\r]{1,500})\r\n--')


@dataclass(slots=True)
class Call:
    request: web.BaseRequest
    route: Route
    body: bytes
    document: dict[str, Any]

    @property
    def streams(self) -> bool:
        return self.route.uses_slot and self.document.get("stream") is True

    @property
    def model(self) -> str | None:
        named = self.document.get("model") or self.request.query.get("model")
        if not named and not self.document and (field := _FORM_MODEL.search(self.body)):
            return field[1].decode(errors="replace")
        return None if named is None else str(named)


async def read_body(request: web.BaseRequest, limit: int) -> bytes:
    if not request.body_exists:
        return b""
    chunks, size = [], 0
    if (request.content_length or 0) <= limit:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        content = request.content
        try:
            while not content.at_eof() and size <= limit:
                if not (chunk := content.read_nowait()):
                    async with asyncio.timeout(_BODY_SILENCE_SECONDS):
                        chunk = await content.readany()
                chunks.append(chunk)
                size += len(chunk)
        except TimeoutError:
            raise ApiError(
                408, f"The request's body stopped arriving for {_BODY_SILENCE_SECONDS} s."
            ) from None
        except web.RequestPayloadError:
            raise ApiError(400, "The request's body is not encoded as its headers say.") from None
        if size <= limit:
            return b"".join(chunks)
    raise ApiError(413, f"The request's body is over the limit of {limit >> 20} MiB. See --max-body.")


def parse_object(body: bytes, required: bool) -> dict[str, Any]:
    """What is not a JSON object is left to the engine, unless onebit must understand it to admit it."""
    try:
        document = orjson.loads(body.removeprefix(codecs.BOM_UTF8)) if body or required else None
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise ApiError(400, f"The JSON is nested deeper than the limit of {MAX_JSON_DEPTH}.") from None
        if required:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        document = None
    if isinstance(document, dict):
        return document
    if required:
        raise ApiError(400, "The body must be a JSON object.")
    return {}
