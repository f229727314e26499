"""Where an engine's answer ends, in each framing that HTTP allows."""

import asyncio
import gc
import os
from pathlib import Path

import pytest

from onebit.runtime.engine import Engine
from onebit.runtime.failures import Failure
from onebit.runtime.links import Link, LinkBrokenError, Links

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"
LARGE = b"x" * 2**20


def fetch(answer, step):
    """The body of `answer`, from a server that sends it `step` bytes at a time and then closes."""

    async def reply(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for at in range(0, len(answer), step):
            writer.write(answer[at : at + step])
            await asyncio.sleep(0)
        writer.close()

    async def run():
        socket = Path(os.environ["XDG_RUNTIME_DIR"], "engine")
        async with await asyncio.start_unix_server(reply, socket):
            links, body = Links(socket), b""
            try:
                link = await links.take()
                link.send(b"GET / HTTP/1.1\r\n\r\n", b"")
                await link.head()
                while piece := await link.read():
                    body += piece
                    await asyncio.sleep(0.001)
                return body
            finally:
                links.close()

    return asyncio.run(run())


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
        CHUNKED + b"0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nhello",
    ],
)
def test_a_whole_answer_is_read(answer, step):
    assert fetch(answer, step) == b"hello"


def test_a_slow_reader_gets_all_of_a_large_answer():
    assert fetch(b"HTTP/1.0 200 OK\r\n\r\n" + LARGE, len(LARGE)) == LARGE


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"HTTP/1.1 200 OK\r\nCont",
        b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello",
        CHUNKED,
        b"hello\n",
    ],
)
def test_an_answer_that_is_cut_or_not_http_is_an_error(answer):
    with pytest.raises(LinkBrokenError):
        fetch(answer, 1000)


def test_a_closed_link_is_freed_without_a_collection():
    def live():
        return sum(type(each) is Link for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = live()
        assert fetch(CHUNKED + b"0\r\n\r\n", 1000) == b"hello"
        assert live() == before
    finally:
        gc.enable()


def test_onebits_own_request_ends_with_the_engine_even_in_mid_answer():
    async def run():
        socket, accepted = Path(os.environ["XDG_RUNTIME_DIR"], "engine"), asyncio.Queue()
        async with await asyncio.start_unix_server(lambda *ends: accepted.put_nowait(ends), socket):
            engine = Engine(None, None, socket)
            asking = asyncio.create_task(engine.call("/slots", timeout=3600))
            reader, writer = await accepted.get()
            try:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(CHUNKED)
                await asyncio.sleep(0.1)
                await engine.end(Failure("frozen", "The engine froze"))
                return await asyncio.wait_for(asking, 30)
            finally:
                writer.close()

    assert asyncio.run(run()) == (0, None)
