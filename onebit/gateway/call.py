"""A client's request, as handlers get it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import web

from onebit.config.keys import OWNER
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
from onebit.wire import find_form_field


@dataclass(slots=True)
class Call:
    """A request on its way through the gateway. `api`, `task`, `purpose` and `loads_model` are its route's."""

    request: web.BaseRequest
    reply: Reply
    record: Record
    api: Api
    task: Task | None
    purpose: str | None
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
    def is_poll(self) -> bool:
        """Whether it only reads."""
        return self.request.method in ("GET", "HEAD", "OPTIONS") and "Upgrade" not in self.request.headers

    @property
    def streams(self) -> bool:
        return self.task is not None and self.api.streams(self.document)

    @property
    def model(self) -> str | None:
        named = next(
            filter(None, map(self.document.get, self.api.model_keys)), None
        ) or self.request.query.get("model")
        if not (named or self.document) and self.request.content_type == "multipart/form-data":
            place = find_form_field(self.request.headers["Content-Type"], self.body, "model")
            return self.body[place].decode(errors="replace") if place else None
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
        key_id = None if self.caller.key_id == OWNER else self.caller.key_id
        body, content_type = self.body if is_unchanged else None, self.request.headers.get("Content-Type", "")
        return EngineRequest(path, editor.document, body, content_type=content_type, key_id=key_id)

    async def wait_for_load(self, load: Callable[[ServedModel], Awaitable[None]], model: ServedModel) -> None:
        assert self.loads_model
        began = time.monotonic()
        try:
            await load(model)
        finally:
            self.record.load_seconds = time.monotonic() - began
