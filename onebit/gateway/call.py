"""A client's request, as handlers get it."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from email.parser import BytesHeaderParser
from typing import Any

from aiohttp import web

from onebit.engines.running import EngineRequest
from onebit.gateway.apis.base import Api
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.records import Record
from onebit.gateway.reply import Reply
from onebit.runtime.engine import Engine
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.request import Caller, Task

_MOST_FORM_PARTS, _FORM_HEAD_BYTES = 64, 1024


@dataclass(slots=True)
class Call:
    """A request on its way through the gateway. `api`, `task` and `loads_model` are its route's."""

    request: web.BaseRequest
    reply: Reply
    record: Record
    api: Api
    task: Task | None
    loads_model: bool
    body: bytes = b""
    document: dict[str, Any] = field(default_factory=dict)
    held_bytes: int = 0
    """The most memory that it takes while it waits."""

    @property
    def caller(self) -> Caller:
        return self.record.caller

    @property
    def streams(self) -> bool:
        return self.task is not None and self.document.get("stream") is True

    @property
    def model(self) -> str | None:
        named = self.document.get("model") or self.request.query.get("model")
        if not (named or self.document) and self.request.content_type == "multipart/form-data":
            return _form_field(self.request.headers["Content-Type"], self.body, "model")
        return None if named is None else str(named)

    async def adapted_for(self, engine: Engine) -> EngineRequest:
        editor = RequestEditor(self.document)
        await self.api.adapt(editor, engine, self.model if self.api.fields else None, self.task is not None)
        self.record.adaptations = editor.adaptations
        is_unchanged = editor.document is self.document and (self.body or not self.document)
        path = self.api.engine_path or self.request.rel_url.raw_path_qs
        return EngineRequest(path, editor.document, self.body if is_unchanged else None)

    async def wait_for_load(self, load: Callable[[ServedModel], Awaitable[None]], model: ServedModel) -> None:
        assert self.loads_model
        began = time.monotonic()
        try:
            await load(model)
        finally:
            self.record.load_seconds = time.monotonic() - began


def _form_field(content_type: str, body: bytes, name: str) -> str | None:
    """Only the heads are parsed, since the other parts are recordings of many megabytes."""
    parse = BytesHeaderParser().parsebytes
    with suppress(TypeError):  # The parser's answer to some malformed parameters.
        boundary = parse(
            f"Content-Type: {content_type[:_FORM_HEAD_BYTES]}".encode(errors="replace")
        ).get_boundary("")
        for part in body.split(f"--{boundary}".encode(errors="replace"), _MOST_FORM_PARTS)[1:]:
            head, _, value = part[:_FORM_HEAD_BYTES].lstrip().partition(b"\r\n\r\n")
            if parse(head).get_param("name", header="Content-Disposition") == name:
                return value.removesuffix(b"\r\n").decode(errors="replace")
    return None
