"""One life of an engine: its process, the connections to it, and the requests that it is working on."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from onebit.planning.facts import Plan
from onebit.runtime.child import Child
from onebit.runtime.failures import Failure
from onebit.runtime.links import Links

ORIGIN = "http://localhost"
LINK_ERRORS = (aiohttp.ClientError, TimeoutError, OSError)


@dataclass(eq=False, slots=True)
class Work:
    """A request that occupies a slot."""

    unread_tokens: int
    """An upper bound on the prompt; 0 once the answer has begun."""
    slots: int = 1
    waits_on_client: bool = False


class Engine:
    def __init__(self, plan: Plan, child: Child, socket: Path) -> None:
        self.plan, self.child, self.socket = plan, child, socket
        self.links = Links(socket)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(socket), limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding",),
        )
        """For onebit's own requests, and for WebSockets."""
        self._answers: set[aiohttp.StreamReader] = set()
        """Bodies that `call` is reading. Closing the session would leave it waiting for its whole timeout."""
        self.work: set[Work] = set()
        self.abandoned: set[Work] = set()
        """Work whose client has left, while the engine may still be at it."""
        self.counting = asyncio.Semaphore(2)
        """Counting tokens takes the engine's HTTP threads, which /health needs too."""
        self.open_requests = 0
        self.answered = 0
        self.progressed_at = time.monotonic()
        self.prefill_speeds: deque[float] = deque(maxlen=64)
        self.template_tokens: int | None = None
        self.suspect = asyncio.Event()
        """Set when a request met a server error, so that the watchdog tries one of its own."""
        self.ended: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()

    async def call(self, path: str, body: Any = None, *, timeout: float) -> tuple[int, Any]:
        """onebit's own request: the status, and the JSON or text. Status 0 means that no answer came."""
        if self.ended.done():
            return 0, None
        data = body if body is None or isinstance(body, bytes) else orjson.dumps(body)
        method, headers = ("GET", {}) if data is None else ("POST", {"Content-Type": "application/json"})
        try:
            async with (
                asyncio.timeout(timeout),
                self.session.request(method, ORIGIN + path, data=data, headers=headers) as response,
            ):
                self._answers.add(response.content)
                try:
                    answer = await response.read()
                finally:
                    self._answers.discard(response.content)
        except LINK_ERRORS:
            return 0, None
        with suppress(orjson.JSONDecodeError):
            return response.status, orjson.loads(answer)
        return response.status, answer.decode(errors="replace")

    async def busy_slots(self, timeout: float) -> list[dict[str, Any]] | None:
        status, slots = await self.call("/slots", timeout=timeout)
        if status != 200 or not isinstance(slots, list):
            return None
        return [slot for slot in slots if isinstance(slot, dict) and slot.get("is_processing")]

    async def try_request(self, timeout: float) -> tuple[int, Any]:
        """The smallest request that makes the model compute."""
        if self.plan.mode == "embedding":
            return await self.call("/embeddings", {"input": "Hello"}, timeout=timeout)
        if self.plan.mode == "reranking":
            return await self.call("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}, timeout=timeout)
        body = {"prompt": "One, two, three,", "n_predict": 2, "temperature": 0, "cache_prompt": False}
        return await self.call("/completion", body, timeout=timeout)

    def saw_prefill(self, tokens: float, seconds: float) -> None:
        if tokens >= 4 and seconds > 0:
            self.prefill_speeds.append(tokens / seconds)

    async def why_broken(self) -> Failure:
        """For a request whose connection broke: the cause is known a moment later."""
        await asyncio.wait([self.ended], timeout=2)
        return (
            self.ended.result() if self.ended.done() else Failure("broken", "The engine broke off its answer")
        )

    async def end(self, failure: Failure) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
        for answer in self._answers:
            if not answer.is_eof():
                answer.set_exception(aiohttp.ServerDisconnectedError())
        self.links.close()
        await self.session.close()


def error_text(answer: Any) -> str:
    error = answer.get("error", answer) if isinstance(answer, dict) else answer
    return str(error.get("message", error) if isinstance(error, dict) else error)[:400]
