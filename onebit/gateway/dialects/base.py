"""What differs between the APIs that clients speak."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from onebit.gateway.dialects import events, fitting, presets, templates
from onebit.gateway.dialects.draft import Draft
from onebit.gateway.dialects.fields import EXTRA, Fields
from onebit.gateway.dialects.turns import Turns
from onebit.gateway.errors import ApiError
from onebit.kinds.base import EngineRequest
from onebit.runtime.engine import Engine

if TYPE_CHECKING:
    from onebit.gateway.call import Call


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
    stream_type = events.CONTENT_TYPE
    fields: Fields | None = None
    """Where the API keeps sampling and limits. None on a route that generates no text."""
    turns: Turns | None = None
    """How the API writes a conversation. None on a route that takes none."""

    def engine_path(self, call: "Call") -> str:
        return call.request.rel_url.raw_path_qs

    def draft(self, call: "Call") -> Draft:
        return Draft(call.document)

    async def adapt(self, call: "Call", engine: Engine) -> EngineRequest:
        """Makes the request that the engine will get. It is called again if the engine is replaced meanwhile."""
        draft, plan = self.draft(call), engine.plan
        adapts = plan.settings.adapt and (call.route.uses_slot or self.turns is not None)
        if adapts:
            draft.remove_nulls()
            self.translate_options(draft)
        if self.fields:
            # Even with --no-adapt: a limit that the scheduler does not see could fail other requests.
            if adapts or plan.limits.shares_a_pool:
                self.fields.lift_limits(draft)
            presets.apply(draft, self.fields, plan, call.model)
        if adapts and self.turns:
            self.repair(draft)
            if fitting.depends_on_template(draft, self.turns):
                fitting.fit(draft, self.turns, await templates.learned(engine))
        has_extra = self.fields and self.fields.has_extra and EXTRA in draft.document
        if adapts and has_extra and not (await templates.learned(engine)).extra_params:
            draft.note("extra-params-ignored")
        call.record.adaptations = draft.adaptations
        as_sent = draft.document is call.document and (call.body or not call.document)
        return EngineRequest(self.engine_path(call), draft.document, call.body if as_sent else None)

    def translate_options(self, draft: Draft) -> None:  # noqa: B027 (an API may need nothing)
        """Puts options that the engine would skip where it reads them. Presets then see them as the client's."""

    def repair(self, draft: Draft) -> None:  # noqa: B027 (an API may need nothing)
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
