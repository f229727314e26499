"""Asking any server for text: llama-server's own route where it has one, else OpenAI's chat route."""

import json
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from onebit.config.values import is_loopback
from onebit.engines.generation import (
    CHAT,
    NATIVE,
    Generation,
    Prompt,
    first_count,
    generation_from,
    is_completion,
    is_unparsed,
    text_of,
)
from onebit.errors import OnebitError, UsageError
from onebit.wire import DONE, EventReader, EventTooLongError, Json, dig, error_message, json_or_text

T = TypeVar("T")
R = TypeVar("R")

ANSWER_SECONDS = 1800.0
"""Seconds for one answer: a large model on a CPU needs many minutes for a deep prompt."""
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_LOOKUP_SECONDS = 20.0


class ServerError(OnebitError):
    """The server gave no usable answer. `status` is None when HTTP itself failed."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message, "See the server's log. For onebit that is `onebit logs`.")
        self.status = status

    @property
    def unsupported(self) -> bool:
        return self.status in (404, 405, 501)

    @property
    def unparsed(self) -> bool:
        return is_unparsed(self.message)

    @property
    def refused(self) -> bool:
        """The server found fault with the request."""
        return self.status in (400, 413, 422)


def connect(url: str, key: str | None = None) -> httpx.Client:
    """Makes a client for a server's root. A pasted `/v1` base, or a bare HOST:PORT, will do."""
    hint = "Give the server's address, such as http://127.0.0.1:8000."
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        root = httpx.URL(f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}")
        usable = parts.scheme in ("http", "https") and parts.port != 0 and " " not in parts.netloc
    except (ValueError, httpx.InvalidURL):
        raise UsageError("--url is not a URL.", hint) from None
    if not usable or not parts.hostname:
        raise UsageError("--url is not an HTTP address.", hint)
    if "@" in parts.netloc:
        raise UsageError("Any user can read a password in --url.", "Use --api-key-file or ONEBIT_API_KEY.")
    return httpx.Client(
        base_url=root,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        trust_env=not (is_loopback(parts.hostname) or parts.hostname == "0.0.0.0"),
        # Some engines close a connection right after a stream, which fails the next request on it.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )


def concurrently(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Runs the work on all items, starting at one instant.

    The threads are daemons, so Ctrl-C does not wait for a server.
    """
    start = threading.Barrier(max(len(items), 1))
    results: dict[int, R] = {}
    errors: list[Exception] = []

    def run(index: int) -> None:
        try:
            start.wait(60)
            results[index] = work(items[index])
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(items))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


def _parse(data: bytes, path: str) -> Any:
    try:  # Not orjson, which refuses the NaN and the broken UTF-8 that the probes have to see.
        parsed = json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        raise ServerError(f"{path} answered with something other than JSON: {data[:80]!r}") from None
    if error := dig(parsed, "error"):
        raise ServerError(f"{path} failed: {error_message(parsed)}", first_count(dig(error, "code")))
    return parsed


def _status_error(path: str, response: httpx.Response) -> ServerError:
    answer = json_or_text(next(response.iter_bytes(4096), b""))
    said = error_message(answer[:120] if isinstance(answer, str) else answer)
    return ServerError(f"{path} answered {response.status_code}: {said}", response.status_code)


@dataclass(frozen=True)
class Client:
    http: httpx.Client
    model: str | None = None
    native: bool = True
    """Whether to use llama-server's own routes."""
    timeout: float = ANSWER_SECONDS
    refused_fields: frozenset[str] = frozenset()
    """Optional fields of a request that this server answers with an error. They are left out."""

    def _chunks(self, path: str, body: Mapping[str, Any] | None = None) -> Iterator[bytes]:
        """Posts the body, or without one looks the path up, and yields the answer as it arrives."""
        seconds = min(self.timeout, _LOOKUP_SECONDS) if body is None else self.timeout
        deadline = time.monotonic() + seconds  # Keep-alive frames defeat a read timeout.
        named = {"model": self.model} if self.model else {}
        if body is not None:
            body = {field: value for field, value in body.items() if field not in self.refused_fields}
        try:
            with self.http.stream(
                "GET" if body is None else "POST",
                path,
                params=named if body is None and path in ("/props", "/slots") else None,
                json=None if body is None else {**named, **body},
                timeout=httpx.Timeout(seconds, connect=min(seconds, 10)),
            ) as response:
                if response.status_code != 200:
                    raise _status_error(path, response)
                for chunk in response.iter_bytes():
                    if time.monotonic() > deadline:
                        raise ServerError(f"{path} did not finish in {seconds:.0f} s.")
                    yield chunk
        except httpx.TimeoutException:
            raise ServerError(f"{path} gave no answer in {seconds:.0f} s.") from None
        except httpx.HTTPError as error:
            raise ServerError(f"{path} failed: {error or type(error).__name__}") from None

    def get(self, path: str) -> Any:
        return _parse(b"".join(self._chunks(path)), path)

    def get_text(self, path: str) -> str:
        return b"".join(self._chunks(path)).decode(errors="replace")

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        return _parse(b"".join(self._chunks(path, body)), path)

    def events(self, path: str, body: Mapping[str, Any]) -> Generator[Json, None, None]:
        reader = EventReader()
        # The newline at the end completes a last event that the server left without its empty line.
        chunks = chain(self._chunks(path, {**body, "stream": True}), [b"\n"])
        try:
            for event in chain.from_iterable(map(reader.feed, chunks)):
                data = event.data.strip()
                if data not in (b"", DONE) and isinstance(document := _parse(data, path), dict):
                    yield document
        except EventTooLongError:
            raise ServerError(f"{path} sent an event that is too long to read.") from None

    def render(self, body: Mapping[str, Any]) -> str:
        """Gives the prompt that the model's chat template makes of a chat request."""
        prompt = dig(self.post("/apply-template", body), "prompt")
        if not isinstance(prompt, str):
            raise ServerError("/apply-template answered without a prompt.", 501)
        return prompt

    def tokenize(self, text: str, *, add_special: bool = True) -> list[int]:
        tokens = dig(self.post("/tokenize", {"content": text, "add_special": add_special}), "tokens")
        if not isinstance(tokens, list):
            raise ServerError("/tokenize answered without tokens.", 501)
        return tokens

    def request(self, prompt: Prompt | Sequence[int], tokens: int, **options: Any) -> tuple[str, Json]:
        """Gives a path and a body. Whatever the server's defaults, it is greedy and uncached but for the options."""
        common = {"temperature": 0, "cache_prompt": False, "presence_penalty": 0, "frequency_penalty": 0}
        if self.native or not isinstance(prompt, Prompt):
            text = prompt.body + prompt.cue if isinstance(prompt, Prompt) else list(prompt)
            plain = {"repeat_penalty": 1.0, "dry_multiplier": 0.0, "ignore_eos": True}
            return NATIVE, {"prompt": text, "n_predict": tokens, **common, **plain, **options}
        messages = [{"role": "user", "content": prompt.body + prompt.question}]
        return CHAT, {"messages": messages, "max_tokens": tokens, **common, **NO_THINKING, **options}

    def ask(self, prompt: Prompt | Sequence[int], tokens: int, **options: Any) -> Generation:
        path, body = self.request(prompt, tokens, **options)
        try:
            answer = self.post(path, body)
        except ServerError as error:
            if error.unparsed:
                return Generation()
            raise
        if not is_completion(answer):
            raise ServerError(f"{path} answered without a completion: {str(answer)[:80]}")
        return generation_from(answer, text_of(answer))

    def stream(self, prompt: Prompt, tokens: int, **options: Any) -> Generation:
        """Streams an answer and times it here. It has exactly `tokens` if the server honours ignore_eos."""
        return self._timed(*self.request(prompt, tokens, ignore_eos=True, **options), tokens)

    def chat(self, messages: Sequence[Json], tokens: int, **options: Any) -> Generation:
        """Streams a conversation's next answer, and leaves caching to the server, as a chat client does."""
        body = {"messages": list(messages), "max_tokens": tokens, "temperature": 0, **NO_THINKING, **options}
        started = time.perf_counter()
        try:
            return self._timed(CHAT, body, tokens)
        except ServerError as error:
            if error.unparsed:
                return Generation(started=started, ended=time.perf_counter())
            raise

    def _timed(self, path: str, body: Json, tokens: int) -> Generation:
        if path == CHAT:
            body["stream_options"] = {"include_usage": True}
        final: Json = {}
        parts: list[str] = []
        first, finish, started = None, None, time.perf_counter()
        last, longest_pause = started, 0.0
        for event in self.events(path, body):
            now = time.perf_counter()
            parts.append(text_of(event))
            if first is not None:
                longest_pause = max(longest_pause, now - last)
            elif parts[-1] or event.get("tokens"):
                first = now
            last = now
            finish = dig(event, "choices", 0, "finish_reason") or event.get("stop") or finish
            if finish or event.get("usage"):
                final |= {key: value for key, value in event.items() if value}
        ended = time.perf_counter()
        if not finish:
            raise ServerError(f"{path} ended its stream before the answer was complete.")
        reply = replace(
            generation_from(final, "".join(parts)),
            started=started,
            first_token=first,
            ended=ended,
            longest_pause=longest_pause,
        )
        if reply.completion_tokens is None and finish == "length":
            return replace(reply, completion_tokens=tokens)
        return reply
