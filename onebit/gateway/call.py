"""A client's request, as handlers get it."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from email.parser import BytesHeaderParser
from typing import Any

from aiohttp import web

from onebit.engines.running import EngineRequest
from onebit.gateway.apis.answers import AnswerRewriter
from onebit.gateway.apis.base import ANY_API, Api, EngineApi
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.records import Record
from onebit.gateway.reply import Reply
from onebit.plan.values import Plan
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
    engine_api: EngineApi = ANY_API
    translated: RequestEditor = field(init=False)
    """The request in that API. Both are set by `translate`."""
    rewriters: tuple[AnswerRewriter, ...] = ()
    """What the answer passes through. `adapted_for` sets them."""

    @property
    def caller(self) -> Caller:
        return self.record.caller

    @property
    def streams(self) -> bool:
        return self.task is not None and self.api.streams(self.document)

    @property
    def model(self) -> str | None:
        named = self.document.get("model") or self.request.query.get("model")
        if not (named or self.document) and self.request.content_type == "multipart/form-data":
            return _form_field(self.request.headers["Content-Type"], self.body, "model")
        return None if named is None else str(named)

    @property
    def is_translated(self) -> bool:
        return self.engine_api is not self.api

    def translate(self, plan: Plan) -> None:
        """Does the part of adapting that needs no running engine, so that a bad request loads none."""
        editor = self.translated = RequestEditor(
            self.document, self.model if self.document else None, self.record.adaptations
        )
        self.engine_api = self.api.translate(editor, self.record, plan)
        editor.is_translated = self.is_translated
        editor.repairs = plan.settings.adapt or self.is_translated
        if plan.settings.adapt and not self.is_translated and (self.task or self.api.conversation_key):
            editor.remove_nulls()

    async def adapted_for(self, engine: Engine) -> EngineRequest:
        editor = replace(self.translated)
        await self.engine_api.adapt(editor, engine)
        self.record.adaptations, self.rewriters = editor.adaptations, editor.rewriters
        is_unchanged = editor.document is self.document and (self.body or not self.document)
        path = self.engine_api.path if self.is_translated else self.request.rel_url.raw_path_qs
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
