"""Where an engine's answer ends, in each framing that HTTP allows."""

import asyncio
import gc
import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.engines.faults import Failure
from onebit.runtime.engine import Engine
from onebit.runtime.links import Connection, LinkBrokenError, Links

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
        return sum(type(each) is Connection for each in gc.get_objects())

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
            engine = Engine(None, None, socket, "")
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


def fed(answer, cuts):
    """The status and body that a link reads from these bytes, cut at these places and followed by a close."""

    async def run():
        link, places = Connection(set()), [0, *sorted(cut % (len(answer) + 1) for cut in cuts), len(answer)]
        link.connection_made(Mock())
        for start, end in pairwise(places):
            if not link.closed:
                link.data_received(answer[start:end])
        if not link.closed:
            link.eof_received()
            link.connection_lost(None)
        await link.head()
        body = b""
        while piece := await link.read():
            body += piece
        return link.status, body

    return asyncio.run(run())


def framed(framing, pieces):
    body = b"".join(pieces)
    if framing == "chunks":
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in [*pieces, b""])
        return b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n" + chunks
    length = b"Content-Length: %d\r\n" % len(body) if framing == "length" else b""
    return b"HTTP/1.1 200 OK\r\n" + length + b"\r\n" + body


PIECES = st.lists(st.binary(min_size=1, max_size=20), max_size=4)
CUTS = st.lists(st.integers(0, 200), max_size=6)


@given(st.sampled_from(["chunks", "length", "close"]), PIECES, CUTS)
def test_an_answer_is_the_same_however_its_bytes_arrive(framing, pieces, cuts):
    assert fed(framed(framing, pieces), cuts) == (200, b"".join(pieces))


@given(st.sampled_from(["chunks", "length"]), PIECES, CUTS, st.integers(0, 200))
def test_no_part_of_an_answer_passes_for_all_of_it(framing, pieces, cuts, length):
    answer = framed(framing, pieces)
    with pytest.raises(LinkBrokenError):
        fed(answer[: length % len(answer)], cuts)


@given(PIECES, CUTS, st.integers(0, 200), st.binary(min_size=1, max_size=4))
def test_damaged_bytes_give_an_answer_or_a_broken_link(pieces, cuts, at, noise):
    answer = framed("chunks", pieces)
    with suppress(LinkBrokenError):
        status, body = fed(answer[: at % len(answer)] + noise + answer[at % len(answer) :], cuts)
        assert status and len(body) <= len(answer)


def test_a_head_without_an_end_is_given_up():
    link = Connection(set())
    link.connection_made(Mock())
    link.data_received(b"HTTP/1.1 200 OK\r\nLong: " + LARGE)
    assert link.closed
