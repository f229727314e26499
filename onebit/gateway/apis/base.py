"""What differs between the APIs that clients speak, and the steps by which any request is adapted."""

import re
from abc import ABC, abstractmethod
from typing import Any

from onebit import wire
from onebit.engines.running import EngineRequest
from onebit.gateway.apis import template_fitting
from onebit.gateway.apis.fields import EXTRA, Fields, apply_preset
from onebit.gateway.apis.request_editor import Json, RequestEditor
from onebit.gateway.apis.turns import Turns
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine
from onebit.scheduler.request import RequestForm


class AnswerRewriter:
    """One successful answer on its way to the client. This class changes nothing."""

    def must_see(self, data: bytes) -> bool:
        """Whether `rewrite_events` needs these events, which hold no error and no usage. If not, they pass as bytes."""
        return False

    def rewrite_events(self, data: bytes) -> bytes:
        """Takes one or more whole events of a stream, and gives what to send for them, which may be nothing."""
        return data

    def rewrite_body(self, body: bytes) -> bytes:
        """Takes an answer that is not streamed."""
        return body

    def explained(self, error: ApiError) -> ApiError:
        """Adds what the client needs to an error that is about to end the stream."""
        return error


UNCHANGED = AnswerRewriter()


class Api(ABC):
    form = RequestForm()
    last_event: re.Pattern[bytes] | None = None
    """Matches in the last event of a whole stream. A model's text cannot, since quotes and line ends are escaped."""
    engine_path: str | None = None
    """The engine's route for the request, where that is not the one that the client called."""
    passes_engine_errors = True
    """Whether the engine's error bodies are already in this API's shape."""
    stream_type = wire.EVENT_STREAM
    fields: Fields | None = None
    """Where the API keeps sampling and limits. None on a route that generates no text."""
    turns: Turns | None = None
    """How the API writes a conversation. None on a route that takes none."""

    async def adapt(self, editor: RequestEditor, engine: Engine, model: str | None, uses_slot: bool) -> None:
        """Makes the request that the engine will get. It starts over if the engine is replaced meanwhile."""
        plan, able = engine.plan, engine.capabilities
        adapts = plan.settings.adapt and (uses_slot or self.turns is not None)
        if adapts:
            editor.remove_nulls()
            self.translate_options(editor)
        if self.fields:
            # Even with --no-adapt: a limit that the scheduler does not see could fail other requests.
            if adapts or plan.limits.shares_a_pool:
                self.fields.lift_limits(editor)
            apply_preset(editor, self.fields, plan, model)
        if adapts and self.turns:
            self.repair(editor)
            if template_fitting.depends_on_template(editor, self.turns):
                template_fitting.fit(editor, self.turns, await engine.template(), able.media)
        has_extra = self.fields and self.fields.has_extra and EXTRA in editor.document
        if adapts and has_extra and able.ignores_extra_params:
            editor.note("extra-params-ignored")

    def translate_options(self, editor: RequestEditor) -> None:  # noqa: B027 (an API may need nothing)
        """Moves options to the fields that the engine reads. Presets then see them as the client's."""

    def repair(self, editor: RequestEditor) -> None:  # noqa: B027 (an API may need nothing)
        """Changes what the engine would fail on or drop, whatever its template."""

    def answer(self, sent: Json, request: EngineRequest, engine: Engine) -> AnswerRewriter:
        """`sent` is the request as the client wrote it."""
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
