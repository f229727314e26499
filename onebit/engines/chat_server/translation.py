"""Fitting one request to a chat server, and translating its answer into the form that the gateway reads."""

import re
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass

from onebit.engines.chat_server import chunks
from onebit.engines.chat_server.chunks import Document
from onebit.engines.running import LIMIT_KEYS, EngineAnswer, EngineRequest, Exchange, NoAnswerError
from onebit.plan.values import Plan
from onebit.wire import (
    DONE,
    Event,
    EventReader,
    EventTooLongError,
    dumps,
    error_fields,
    json_object,
    json_or_text,
)

CHAT = "/v1/chat/completions"
_GENERATING_ROUTES = (CHAT, "/v1/completions")
_LONGEST_ANSWER = 256 << 20
_LONGEST_TOOL_CALL = 8192
_MOST_HELD = 64
_JSON = [("Content-Type", "application/json; charset=utf-8")]
_EVENTS = [("Content-Type", "text/event-stream")]
_PROMPT_SIZE = re.compile(r"(?<!at least )\b(\d{1,9}) (?:in the messages|input tokens)")
_CONTEXT_SIZE = re.compile(r"maximum context length is (\d{1,9})")
_OVER_CONTEXT = re.compile(r"max_tokens exceeds context window|at least \d+ input tokens")
"""Wordings that do not give the prompt's size."""
_MOST_TRIES = 24


@dataclass(frozen=True)
class Habits:
    """Where a kind of server departs from OpenAI's API."""

    needs_a_limit: bool = False
    """It gives a request without a limit one that may not fit the context, and then refuses it."""
    says_stop_at_the_limit: bool = False
    longest_unstreamed: int = 0
    """An answer of up to this many tokens is asked for unstreamed if the client asked so. Longer ones are
    streamed and put together again, since only a stream shows that the engine is making progress."""


async def _read_all(answer: EngineAnswer) -> bytes:
    body = bytearray()
    async for piece in answer.body:
        body += piece
        if len(body) > _LONGEST_ANSWER:
            raise NoAnswerError
    return bytes(body)


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _whole(status: int, document: Document) -> EngineAnswer:
    body = dumps(document)
    return EngineAnswer(status, [*_JSON, ("Content-Length", str(len(body)))], _once(body))


async def read_events(body: AsyncIterator[bytes]) -> AsyncIterator[Event]:
    reader = EventReader()
    try:
        async for piece in body:
            for event in reader.feed(piece):
                yield event
    except EventTooLongError:
        raise NoAnswerError from None


def _has_type(answer: EngineAnswer, media_type: str) -> bool:
    return any(name.lower() == "content-type" and media_type in value for name, value in answer.headers)


def _error_in(body: bytes, status: int) -> Document:
    """Gives OpenAI's error object, with a code and a type even where the server gave none."""
    error = error_fields(answer := json_or_text(body))
    message = error["message"] or str(answer or f"The engine answered with status {status}.")
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"code": status, "type": kind} | error | {"message": message[:2000]}


class Translation:
    """Making one changes the request. It then translates that request's answer."""

    def __init__(self, plan: Plan, request: EngineRequest, habits: Habits) -> None:
        self._plan, self._habits = plan, habits
        # The request holds its translator. A cycle would keep the prompt in memory after the request has ended.
        self._request: EngineRequest = weakref.proxy(request)
        document = request.document
        self._hides_cache = request.key_id is not None
        self._client_streams = document.get("stream") is True
        options = document.get("stream_options")
        self._options = options if isinstance(options, dict) else {}
        self._generates = request.route in _GENERATING_ROUTES
        if self._generates:
            self._state_one_limit()
            if request.key_id:  # vLLM and SGLang keep apart what has different salts.
                request.update({"cache_salt": request.key_id})
        is_short = self._limit is not None and self._limit <= habits.longest_unstreamed
        if self._generates and (self._client_streams or not is_short):
            request.update({"stream": True, "stream_options": self._options | {"include_usage": True}})

    def _state_one_limit(self) -> None:
        """Servers differ in which of the fields they know, and none takes a negative limit for no limit."""
        document, context = self._request.document, self._plan.limits.longest_context
        limit = next((document[each] for each in LIMIT_KEYS if document.get(each) is not None), None)
        if isinstance(limit, int | float) and limit < 0:
            limit = None
        if self._habits.needs_a_limit and (limit is None or isinstance(limit, int | float)):
            limit = context if limit is None else min(int(limit), context)
        rest = {name: value for name, value in document.items() if name not in LIMIT_KEYS}
        self._request.replace(rest if limit is None else rest | {"max_tokens": limit})

    @property
    def _limit(self) -> int | None:
        limit = self._request.document.get("max_tokens") if self._generates else None
        return limit if isinstance(limit, int) else None

    @property
    def silent_tokens(self) -> int:
        document, context = self._request.document, self._plan.limits.longest_context
        if not self._generates:
            return 0
        most = min(self._limit or context, context)
        if document.get("stream") is not True:
            return most
        # Many servers hold a tool call back until it is whole.
        return min(most, _LONGEST_TOOL_CALL) if document.get("tools") else 0

    async def translate(self, answer: EngineAnswer, exchange: Exchange) -> EngineAnswer:
        tries = 1
        while answer.status >= 400:
            error = _error_in(await _read_all(answer), answer.status)
            if answer.status not in (400, 422) or tries == _MOST_TRIES or not self._mend(error["message"]):
                return self._refusal(answer.status, error)
            answer, tries = await exchange.send_again(self._request.body), tries + 1
        if self._generates and _has_type(answer, "text/event-stream"):
            events = read_events(answer.body)
            if self._client_streams:
                return EngineAnswer(answer.status, _EVENTS, _encoded(self._chunks(events, exchange)))
            return await _assembled(self._chunks(events, exchange))
        if not _has_type(answer, "json"):
            return answer
        return self._unstreamed(answer.status, await _read_all(answer))

    def _mend(self, message: str) -> bool:
        """Changes a request that the server refused for a reason that onebit can remove."""
        document, limit = self._request.document, self._limit
        prompt, context = self._sizes_in(message)
        if limit and prompt is not None and 0 < context - prompt < limit:
            self._request.update({"max_tokens": context - prompt})
        elif limit and limit > 1 and _OVER_CONTEXT.search(message):
            self._request.update({"max_tokens": limit // 2})
        elif refused := [
            name for name in ("stream_options", "cache_salt") if name in message and name in document
        ]:
            self._leave_out(*refused)
        elif "stream" in message.lower() and document.get("stream") is True and not self._client_streams:
            self._leave_out("stream", "stream_options")
        else:
            return False
        return True

    def _leave_out(self, *names: str) -> None:
        self._request.replace({key: each for key, each in self._request.document.items() if key not in names})

    def _sizes_in(self, message: str) -> tuple[int | None, int]:
        """The prompt's size, if the message states it, and the context's."""
        prompt, context = _PROMPT_SIZE.search(message), _CONTEXT_SIZE.search(message)
        planned = self._plan.limits.longest_context
        return (int(prompt[1]) if prompt else None), (int(context[1]) if context else planned)

    def _refusal(self, status: int, error: Document) -> EngineAnswer:
        prompt, context = self._sizes_in(error["message"])
        if prompt is not None and prompt >= context:
            error |= {"type": "exceed_context_size_error", "n_prompt_tokens": prompt, "n_ctx": context}
        elif _OVER_CONTEXT.search(error["message"]):
            error |= {"type": "exceed_context_size_error", "n_ctx": context}
        elif status in (404, 405, 501) and self._request.route != CHAT:
            said = f"{self._plan.name}'s engine does not serve {self._request.route}, and said: {error['message']}"
            status, error = 404, {"code": 404, "type": "not_supported_error", "message": said}
        return _whole(status, {"error": error})

    def _unstreamed(self, status: int, body: bytes) -> EngineAnswer:
        document = json_object(body)
        if document is None:
            return _whole(502, {"error": _error_in(b"The engine's answer is not a JSON object.", 502)})
        if document.get("error"):
            return _whole(500, {"error": _error_in(body, 500)})
        self._rename(document)
        self._finish([document], document.get("usage"))
        if self._client_streams and self._generates:
            return EngineAnswer(
                status,
                _EVENTS,
                _once(Event.of(chunks.as_one_chunk(document)).encode() + Event(DONE).encode()),
            )
        return _whole(status, document)

    def _rename(self, document: Document) -> None:
        """Answers carry the public name, and not the path that the server knows the model by.

        Nor do they tell a key what was cached, since a server may ignore the salt.
        """
        if self._hides_cache:
            chunks.hide_cache(document)
        if "model" in document:
            document["model"] = self._plan.name

    def _finish(self, last: list[Document], usage: object) -> None:
        """Gives the last chunks of a stream, or a whole answer, their true reason to end and their cost."""
        written = chunks.number_at(usage, "completion_tokens")
        if self._habits.says_stop_at_the_limit and written and self._limit and written >= self._limit:
            for choice in (each for document in last for each in chunks.choices_of(document)):
                if choice.get("finish_reason") == "stop":
                    choice["finish_reason"] = "length"
        if self._generates and (timings := chunks.timings_from(usage)):
            last[-1].setdefault("timings", timings)

    async def _chunks(self, events: AsyncIterator[Event], exchange: Exchange) -> AsyncIterator[Document]:
        """Ends after an error. A chunk without output waits for the next, and the last ones for the usage."""
        held: list[Document] = []
        usage, finished = None, False
        async for event in events:
            if event.data == DONE:
                finished = True
                break
            if (chunk := json_object(event.data)) is None:
                continue
            if chunk.get("error") or chunk.get("object") == "error":
                yield {"error": _error_in(event.data, 500)}
                return
            self._rename(chunk)
            has_output, is_finishing = chunks.has_output(chunk), chunks.is_finishing(chunk)
            usage, finished = chunk.get("usage") or usage, finished or is_finishing
            if chunks.choices_of(chunk) or self._options.get("include_usage") or not self._client_streams:
                held.append(chunk)
            if has_output:
                exchange.note_progress()
            if (has_output and not is_finishing) or len(held) > _MOST_HELD:
                for each in held:
                    yield each
                held = []
        if not finished:
            raise NoAnswerError
        if held:
            self._finish(held, usage)
        for each in held:
            yield each


async def _encoded(stream: AsyncIterator[Document]) -> AsyncIterator[bytes]:
    async for chunk in stream:
        yield Event.of(chunk).encode()
        if chunk.get("error"):
            return
    yield Event(DONE).encode()


async def _assembled(stream: AsyncIterator[Document]) -> EngineAnswer:
    assembly, began = chunks.Assembly(), None
    async for chunk in stream:
        if error := chunk.get("error"):
            return _whole(error["code"] if error["code"] in range(400, 600) else 500, chunk)
        assembly.add(chunk)
        if began is None and chunks.has_output(chunk) and not chunks.is_finishing(chunk):
            began = time.monotonic()
    whole = assembly.whole()
    # The gateway cannot time a stream that it does not see.
    if began is not None and isinstance(whole.get("timings"), dict):
        whole["timings"].setdefault("predicted_ms", round((time.monotonic() - began) * 1000, 3))
    return _whole(200, whole)
