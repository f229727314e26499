"""One life of an engine: its process, the connections to it, and the requests that it is working on."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

import aiohttp

from onebit.engines.capabilities import Capabilities, Template
from onebit.engines.faults import Failure
from onebit.engines.kind import Kind
from onebit.engines.registry import kind_of
from onebit.engines.running import NO_ANSWER, NOT_ASKED, Address, EngineRequest, Port, UnservableError, Upload
from onebit.errors import NotNowError, from_os_error, is_own_shortage
from onebit.plan.values import Notice, Plan
from onebit.runtime.child import Child
from onebit.runtime.links import Link, LinkBrokenError, Links
from onebit.runtime.traffic import Traffic
from onebit.runtime.translated_link import TranslatedLink
from onebit.runtime.worker_links import Peer
from onebit.wire import dumps, json_or_text

LINK_ERRORS = (aiohttp.ClientError, TimeoutError, OSError)
_ANY_CONVERSATION = Template()
_CANCEL_SECONDS = 0.2
_FOLLOW_UP_SECONDS = 24 * 3600
"""The watchdog ends an engine that stays silent long before this."""


@dataclass(eq=False, slots=True)
class ActiveRequest:
    """A request, as far as the runtime knows it. Its ticket puts it into the sets of its model and its engine."""

    slots: int
    """How many it occupies. 0 for a request that computes nothing, such as /tokenize or a WebSocket."""
    unread_tokens: int = 0
    """An upper bound on the prompt; 0 once the answer has begun."""
    sound_seconds: float = 0.0
    """An upper bound on the sound that it transcribes or speaks."""
    at_engine: bool = False
    waits_on_client: bool = False


def _session(address: Address) -> aiohttp.ClientSession:
    connector = (
        aiohttp.TCPConnector(limit=0, force_close=True)
        if isinstance(address, Port)
        else aiohttp.UnixConnector(str(address), limit=0, force_close=True)
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding",),
    )


def _payload(body: Any) -> aiohttp.FormData | aiohttp.BytesPayload | None:
    if isinstance(body, Upload):
        form = aiohttp.FormData({name: str(value) for name, value in body.fields.items()})
        form.add_field("file", body.content, filename=body.file_name)
        return form
    data = body if body is None or isinstance(body, bytes) else dumps(body)
    return None if data is None else aiohttp.BytesPayload(data, content_type="application/json")


class Engine:
    def __init__(self, plan: Plan, child: Child, address: Address, cache_key: str) -> None:
        self.plan, self.child, self.cache_key = plan, child, cache_key
        self.capabilities = Capabilities()
        """Learned at warm-up."""
        self._template: Template | None = None
        self._learning_template = asyncio.Lock()
        self.park_slots: Callable[[int], Awaitable[None]] | None = None
        """Set by the scheduler, and awaited before a planned stop. Its argument: the bytes that may stay in memory."""
        self.links = Links(address)
        self.session = _session(address)
        """For onebit's own requests, and for WebSockets."""
        self._earlier_sessions: list[aiohttp.ClientSession] = []
        self._translated: WeakSet[TranslatedLink] = WeakSet()
        self.not_asked_at = 0.0
        """When onebit last lacked the means to reach the engine."""
        self._answers: set[aiohttp.StreamReader] = set()
        """Bodies that `call` is reading. Closing the session would leave it waiting for its whole timeout."""
        self.requests: set[ActiveRequest] = set()
        """Those that it is working on."""
        self.abandoned: set[ActiveRequest] = set()
        """Work whose client has left, while the engine may still be at it."""
        self.counting = asyncio.Semaphore(2)
        """Counting tokens takes the engine's HTTP threads, which /health needs too."""
        self.decodable_media: dict[bytes, bool] = {}
        """By its digest, whether it could read an image or a sound."""
        self.warnings: list[Notice] = []
        """What its start showed that it does otherwise than planned."""
        self.workers: dict[str, Peer] = {}
        """The RPC workers that hold a part of its model."""
        self.scale_changes = 0
        """Requests to scale its adapters that it took, or may yet. No slot's file records a scale."""
        self.answered = 0
        self.progressed_at = time.monotonic()
        self.prefill_speeds: deque[float] = deque(maxlen=64)
        self.traffic = Traffic()
        self.token_gaps: deque[float] = deque(maxlen=512)
        """Seconds between the latest tokens of a stream. Kept only for an engine that is judged by its streams."""
        self.unanswered_seconds = 0.0
        """How long such an engine has had work, in all, since its last output."""
        self.template_tokens: int | None = None
        self.suspect = asyncio.Event()
        """Set when a request met a server error, so that the watchdog tries one of its own."""
        self.stall_detail = ""
        """Says how long it has stood still, while the watchdog still gives it time."""
        self.condemned_for: Failure | None = None
        self.ended: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()

    @property
    def kind(self) -> Kind:
        return kind_of(self.plan)

    @property
    def address(self) -> Address:
        return self.links.address

    @property
    def socket(self) -> Path | None:
        return None if isinstance(self.address, Port) else self.address

    @property
    def origin(self) -> str:
        """The start of every URL that `session` is given."""
        return f"http://{self.address}" if isinstance(self.address, Port) else "http://localhost"

    @property
    def silent_tokens(self) -> int:
        """The most tokens that it may write for its open requests before it sends anything."""
        return max((link.translator.silent_tokens for link in self._translated if not link.closed), default=0)

    async def template(self) -> Template:
        """Learning it takes dozens of requests, so the first that needs it asks. Raises NoAnswerError."""
        if self._template is None and self.capabilities.renders_template:
            async with self._learning_template:
                self._template = self._template or await self.kind.learn_template(self)
        return self._template or _ANY_CONVERSATION

    async def count_tokens(self, request: EngineRequest) -> int | None:
        """The request's longest prompt, exactly. None if it cannot be counted. Raises NoAnswerError."""
        async with self.counting:
            return await self.kind.count_tokens(self, request)

    def relocate(self, socket: Path) -> None:
        """Makes new connections use another path to the same socket. Open ones go on."""
        if socket != self.address:
            self._earlier_sessions.append(self.session)
            self.links.address, self.session = socket, _session(socket)

    def note_shortage(self, error: OSError) -> NotNowError:
        """Keeps the watchdog from blaming the engine, and gives what to tell the client."""
        self.not_asked_at = time.monotonic()
        cause = from_os_error(error)
        return NotNowError(f"onebit could not reach its engine: {cause.message}", cause.hint)

    async def connect(self, request: EngineRequest, work: ActiveRequest) -> Link:
        """Raises OSError if the engine takes no connection, and NotNowError if onebit cannot make one."""

        def on_progress(gap: float) -> None:
            if gap:
                self.token_gaps.append(gap)
            self.progressed_at, work.unread_tokens = time.monotonic(), 0

        try:
            if not request.translator:
                return await self.links.take()
            link = TranslatedLink(self.links, await self.links.connect(), request.translator, on_progress)
            self._translated.add(link)
            return link
        except OSError as error:
            if is_own_shortage(error):
                raise self.note_shortage(error) from None
            raise

    async def call(self, path: str, body: Any = None, *, timeout: float) -> tuple[int, Any]:
        """Sends onebit's own request. Gives the status, and the JSON or text. See also NO_ANSWER and NOT_ASKED."""
        if self.ended.done():
            return NO_ANSWER, None
        method, url = "GET" if body is None else "POST", self.origin + path
        try:
            async with (
                asyncio.timeout(timeout),
                self.session.request(method, url, data=_payload(body), allow_redirects=False) as response,
            ):
                self._answers.add(response.content)
                try:
                    return response.status, json_or_text(await response.read())
                finally:
                    self._answers.discard(response.content)
        except LINK_ERRORS as error:
            if isinstance(error, OSError) and is_own_shortage(error):
                return NOT_ASKED, self.note_shortage(error).message
            return NO_ANSWER, None

    async def ask(self, path: str, document: dict[str, Any], *, timeout: float) -> tuple[int, Any]:
        """Like `call`, but fitted to the kind and translated, as a client's request would be."""
        request = EngineRequest(path, document, None)
        try:
            self.kind.fit_request(self.plan, request)
            if not request.translator:
                return await self.call(request.path, request.body, timeout=timeout)
            async with asyncio.timeout(timeout):
                with closing(await self.connect(request, ActiveRequest(slots=1))) as link:
                    return await _post(link, request)
        except UnservableError as error:
            return error.status, {"error": {"message": error.message}}
        except NotNowError as error:
            return NOT_ASKED, error.message
        except (*LINK_ERRORS, LinkBrokenError):
            return NO_ANSWER, None

    async def await_cancellation(self, work: ActiveRequest) -> None:
        """Waits until the engine has dropped a request whose client has left."""
        self.abandoned.add(work)
        try:
            await (self._await_idle_slot() if self.capabilities.reports_progress else self._follow_up())
        finally:
            self.abandoned.discard(work)

    async def _await_idle_slot(self) -> None:
        """Requests cannot be matched with slots, so it waits until open requests explain every busy slot."""
        confirmed = 0
        while confirmed < 2 and not self.ended.done():
            await asyncio.sleep(0.1)
            before = set(self.requests)
            busy = await self.kind.progress(self, timeout=5)
            explained = sum(each.slots for each in before & self.requests)
            confirmed = confirmed + 1 if busy is not None and len(busy) <= explained else 0

    async def _follow_up(self) -> None:
        """Gives the engine a moment to notice the closed connection, and a request if it has long been silent.

        Clients may give up sooner than the watchdog would. A hung engine would then never be found out.
        """
        await asyncio.sleep(_CANCEL_SECONDS)
        if self.unanswered_seconds > self.plan.settings.stall_timeout:
            status, _ = await self.kind.try_request(self, _FOLLOW_UP_SECONDS)
            if status not in (NO_ANSWER, NOT_ASKED):
                self.progressed_at = time.monotonic()

    def saw_prefill(self, tokens: float, seconds: float) -> None:
        if tokens >= 4 and seconds > 0:
            self.prefill_speeds.append(tokens / seconds)

    async def why_broken(self) -> Failure:
        """For a request whose connection broke: the cause is known a moment later."""
        await asyncio.wait([self.ended], timeout=2)
        return (
            self.ended.result() if self.ended.done() else Failure("broken", "The engine broke off its answer")
        )

    async def condemn(self, failure: Failure) -> None:
        """Kills an engine that must not compute another token, and waits until its supervisor knows."""
        self.condemned_for = failure
        self.child.send(signal.SIGKILL)
        await asyncio.wait([self.ended])

    async def end(self, failure: Failure) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
        for answer in self._answers:
            if not answer.is_eof():
                answer.set_exception(aiohttp.ServerDisconnectedError())
        self.links.close()
        for session in (*self._earlier_sessions, self.session):
            await session.close()


async def _post(link: Link, request: EngineRequest) -> tuple[int, Any]:
    head = f"POST {request.path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    link.send(f"{head}Content-Length: {len(request.body)}\r\n\r\n".encode(), request.body)
    await link.head()
    pieces = []
    while piece := await link.read():
        pieces.append(piece)
    return link.status, json_or_text(b"".join(pieces))
