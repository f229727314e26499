"""A link whose answer passes its kind's translator before the relay sees it."""

import re
import time
from collections.abc import AsyncIterator, Callable

from onebit.engines.running import EngineAnswer, NoAnswerError, Translator
from onebit.runtime.links import Connection, Link, LinkBrokenError, Links

# The body is always JSON, and the translator must be able to read the answer.
_REPLACED_HEADERS = re.compile(rb"(?im)^(content-length|content-type|accept-encoding):.*\n")


async def _body_of(link: Link) -> AsyncIterator[bytes]:
    while data := await link.read():
        yield data


class TranslatedLink(Link):
    """Carries one request. It is also its translator's `Exchange`."""

    def __init__(
        self, links: Links, link: Connection, translator: Translator, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` is given the seconds since the token before, and 0 for the first."""
        super().__init__()
        self._progressed_at: float | None = None
        self._links, self._link, self.translator, self._on_progress = links, link, translator, on_progress
        self._request_head = b""
        self._body: AsyncIterator[bytes] | None = None

    def send(self, head: bytes, body: bytes) -> None:
        self._request_head = _REPLACED_HEADERS.sub(b"", head).removesuffix(b"\r\n")
        self._send(body)

    def _send(self, body: bytes) -> None:
        framing = b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
        self._link.reset_on_close()
        self._link.send(self._request_head + framing, body)

    async def _answer(self) -> EngineAnswer:
        await self._link.head()
        return EngineAnswer(self._link.status, self._link.headers, _body_of(self._link))

    def note_progress(self) -> None:
        now = time.monotonic()
        self._on_progress(now - (self._progressed_at or now))
        self._progressed_at = now

    async def send_again(self, body: bytes) -> EngineAnswer:
        self._link.close()
        try:
            self._link = await self._links.connect()
        except OSError:
            raise LinkBrokenError from None
        self._send(body)
        return await self._answer()

    async def head(self) -> None:
        try:
            answer = await self.translator.translate(await self._answer(), self)
        except NoAnswerError:
            raise LinkBrokenError from None
        self.status, self.headers, self._body = answer.status, answer.headers, answer.body

    async def read(self) -> bytes:
        assert self._body
        try:
            async for data in self._body:
                if data:
                    return data
        except NoAnswerError:
            raise LinkBrokenError from None
        return b""

    def close(self) -> None:
        self.closed, self._body = True, None
        self._link.close()
