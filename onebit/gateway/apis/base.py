"""What differs between the APIs that clients speak."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from onebit import wire
from onebit.engines.base import EngineRequest
from onebit.engines.capabilities import Template
from onebit.gateway.apis import template_fitting
from onebit.gateway.apis.editor import RequestEditor
from onebit.gateway.apis.fields import EXTRA, Fields, apply
from onebit.gateway.apis.turns import Turns
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine

if TYPE_CHECKING:
    from onebit.gateway.call import Call

_UNKNOWN = Template()


@dataclass
class _Knowledge:
    template: Template | None = None
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)


_KNOWN: WeakKeyDictionary[Engine, _Knowledge] = WeakKeyDictionary()


async def learned(engine: Engine) -> Template:
    """The first request that needs it asks the engine. Raises NoAnswerError."""
    if (ability := engine.kind.templates) is None:
        return _UNKNOWN
    known = _KNOWN.get(engine) or _KNOWN.setdefault(engine, _Knowledge())
    if known.template is None:
        async with known.asking:
            known.template = known.template or await ability.learn(engine)
    return known.template


class AnswerRewriter:
    """One successful answer on its way to the client. This class changes nothing."""

    def must_see(self, data: bytes) -> bool:
        """Whether `events` needs these events, which hold no error and no usage. If not, they take the fast path."""
        return False

    def events(self, data: bytes) -> bytes:
        """Takes one or more whole events of a stream, and gives what to send for them, which may be nothing."""
        return data

    def whole(self, body: bytes) -> bytes:
        """Takes an answer that is not streamed."""
        return body

    def explained(self, error: ApiError) -> ApiError:
        """Adds what the client needs to an error that is about to end the stream."""
        return error


UNCHANGED = AnswerRewriter()


class Dialect(ABC):
    default_output: int | None = None
    """The limit that the engine puts on an answer in this API when the request states none."""
    passes_engine_errors = True
    """Whether the engine's error bodies are already in this API's shape."""
    stream_type = wire.EVENT_STREAM
    fields: Fields | None = None
    """Where the API keeps sampling and limits. None on a route that generates no text."""
    turns: Turns | None = None
    """How the API writes a conversation. None on a route that takes none."""

    def engine_path(self, call: "Call") -> str:
        return call.request.rel_url.raw_path_qs

    def editor(self, call: "Call") -> RequestEditor:
        return RequestEditor(call.document)

    async def adapt(self, call: "Call", engine: Engine) -> EngineRequest:
        """Makes the request that the engine will get. It is called again if the engine is replaced meanwhile."""
        editor, plan = self.editor(call), engine.plan
        adapts = plan.settings.adapt and (call.route.uses_slot or self.turns is not None)
        if adapts:
            editor.remove_nulls()
            self.translate_options(editor)
        if self.fields:
            # Even with --no-adapt: a limit that the scheduler does not see could fail other requests.
            if adapts or plan.limits.shares_a_pool:
                self.fields.lift_limits(editor)
            apply(editor, self.fields, plan, call.model)
        if adapts and self.turns:
            self.repair(editor)
            if template_fitting.depends_on_template(editor, self.turns):
                template_fitting.fit(editor, self.turns, await learned(engine))
        has_extra = self.fields and self.fields.has_extra and EXTRA in editor.document
        if adapts and has_extra and not (await learned(engine)).extra_params:
            editor.note("extra-params-ignored")
        call.record.adaptations = editor.adaptations
        as_sent = editor.document is call.document and (call.body or not call.document)
        return EngineRequest(self.engine_path(call), editor.document, call.body if as_sent else None)

    def translate_options(self, editor: RequestEditor) -> None:  # noqa: B027 (an API may need nothing)
        """Puts options that the engine would skip where it reads them. Presets then see them as the client's."""

    def repair(self, editor: RequestEditor) -> None:  # noqa: B027 (an API may need nothing)
        """Changes what the engine would fail on or drop, whatever its template."""

    def answer(self, call: "Call", request: EngineRequest, engine: Engine) -> AnswerRewriter:
        return UNCHANGED

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def comment(self, text: str) -> bytes:
        """Words a line of text so that a stream's reader skips it. Empty where the API has no such thing."""
        return f": {text}\n\n".encode()

    def error_status(self, error: ApiError) -> int:
        return error.status

    @abstractmethod
    def error_document(self, error: ApiError) -> dict[str, Any]: ...

    @abstractmethod
    def error_event(self, error: ApiError) -> bytes:
        """The end of a stream that fails after it has begun."""
