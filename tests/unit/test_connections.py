"""The deadlines and the limit on clients' connections, with the times shortened."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from onebit.engines.llama.kind import Llama
from onebit.engines.running import EngineRequest, UnservableError
from onebit.gateway import body as bodies
from onebit.gateway import connections
from onebit.gateway.errors import ApiError

LARGE = 2 << 20


class Rig:
    """A server whose connections are socket pairs, on a clock that the test moves."""

    def __init__(self):
        self.now, self.warnings, self.release = 0.0, [], asyncio.Event()
        self.bodies, self._writers = bodies.BodyReader(), []
        self.server = connections.Connections(
            self._handle, SimpleNamespace(warning=self.warnings.append), False
        )

    async def _handle(self, request):
        if request.path == "/slow":
            await self.release.wait()
        try:
            await self.bodies.read(request, LARGE)
        except ApiError as error:
            return web.Response(status=error.status)
        return web.Response(body=b"x" * (LARGE if request.path == "/large" else 1))

    async def connect(self, sent=b""):
        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(self.server, theirs)
        reader, writer = await asyncio.open_connection(sock=ours)
        self._writers.append(writer)
        writer.write(sent)
        await self.after(0)
        return reader, writer

    async def after(self, seconds):
        self.now += seconds
        self.server.close_overdue()
        for _ in range(100):
            await asyncio.sleep(0)


@pytest.fixture
def rig(monkeypatch):
    @asynccontextmanager
    async def made():
        rig = Rig()
        monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: rig.now))
        async with asyncio.timeout(30):
            yield rig
        for writer in rig._writers:
            writer.transport.abort()
        await rig.after(0)

    def run(scenario):
        async def main():
            async with made() as rig:
                await scenario(rig)

        asyncio.run(main())

    return run


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def post(length):
    return f"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [(b"", 30), (b"GET / HTTP/1.1\r\nHo", 30), (get("/"), 120), (get("/") + b"GET / HT", 120)],
)
def test_a_quiet_connection_is_closed_after_its_stated_time(rig, sent, seconds):
    async def scenario(rig):
        await rig.connect(sent)
        await rig.after(seconds - 1)
        assert len(rig.server.connections) == 1
        await rig.after(2)
        assert rig.server.connections == []

    rig(scenario)


def test_a_request_that_is_being_served_has_no_such_deadline(rig):
    async def scenario(rig):
        reader, _ = await rig.connect(get("/slow"))
        await rig.after(9999)
        rig.release.set()
        assert b"200" in await reader.readline()

    rig(scenario)


def test_a_whole_answer_is_kept_for_a_slow_reader_and_not_for_one_that_stops(rig):
    async def scenario(rig):
        reader, _ = await rig.connect(get("/large"))
        await rig.after(1)
        for _ in range(2):
            await reader.readexactly(LARGE // 4)
            await rig.after(0)
            await rig.after(100)
            assert rig.server.sending
        await rig.after(121)
        assert not rig.server.sending
        with suppress(ConnectionError):
            assert len(await reader.read()) < LARGE // 2

    rig(scenario)


def test_at_the_limit_an_idle_connection_makes_room_and_a_busy_one_does_not(rig):
    async def scenario(rig):
        rig.server.limit = 2
        idle, _ = await rig.connect()
        await rig.connect(get("/slow"))
        await rig.after(5)
        await rig.connect(get("/slow"))
        assert await idle.read() == b""
        await rig.after(5)
        for _ in range(2):
            refused, _ = await rig.connect(get("/"))
            assert b"no room for more than 2 connections" in await refused.readuntil(b"}}")
        assert len(rig.warnings) == 1

    rig(scenario)


@given(st.integers(128, 1 << 20))
def test_every_connection_can_reach_the_engine_and_descriptors_are_left(descriptors):
    both = connections.connection_limit(descriptors) + connections.connection_limit(descriptors, private=True)
    assert 2 * both + 96 <= descriptors


def test_a_body_that_trickles_is_refused(rig, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SILENCE_SECONDS", 0.1)

    async def scenario(rig):
        reader, writer = await rig.connect(post(LARGE))
        answer = asyncio.ensure_future(reader.readline())
        while not answer.done():
            writer.write(b" ")
            rig.bodies.end_overdue()
            await asyncio.sleep(0.01)
        assert b"408" in answer.result()

    rig(scenario)


def test_only_so_many_large_bodies_arrive_at_once(rig):
    async def scenario(rig):
        answers = []
        for _ in range(bodies.BODIES_AT_ONCE + 1):
            reader, writer = await rig.connect(post(LARGE) + b" " * (LARGE - 1))
            await writer.drain()
            answers.append(asyncio.ensure_future(reader.readline()))
        assert b"429" in await next(asyncio.as_completed(answers))
        assert b"200" in await (await rig.connect(post(1) + b" "))[0].readline()

    rig(scenario)


def test_a_body_that_llama_server_would_not_take_is_refused_before_it_is_counted_or_queued():
    Llama().fit_request(None, EngineRequest("/", {}, bytes(100 << 20)))
    with pytest.raises(UnservableError, match="limit of 100 MiB") as refused:
        Llama().fit_request(None, EngineRequest("/", {}, bytes((100 << 20) + 1)))
    assert refused.value.status == 413
