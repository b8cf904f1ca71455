"""The HTTP client, against servers that write raw bytes."""

import asyncio
import ssl

import pytest

from harness.processes import free_port, until
from kvhome.engines import connections as relay
from kvhome.engines.client import Engines
from kvhome.engines.connections import ConnectionLost, ConnectionPool, EngineError, Unreachable

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


@pytest.fixture
async def serve():
    """Each connection plays the next script: a reply for each request, and then it closes."""
    servers, writers = [], []

    async def start(*scripts, bytewise=False):
        scripts = list(scripts)

        async def play(reader, writer):
            writers.append(writer)
            for reply in scripts.pop(0):
                await reader.readuntil(b"\r\n\r\n")
                for start in range(0, len(reply), step := 1 if bytewise else 2**30):
                    writer.write(reply[start : start + step])
                    await asyncio.sleep(0.001 if bytewise else 0)
            writer.close()

        servers.append(await asyncio.start_server(play, "127.0.0.1", 0))
        return f"http://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}/", writers

    yield start
    for each in servers + writers:
        each.close()


@pytest.mark.parametrize("bytewise", [False, True])
@pytest.mark.parametrize(
    "reply",
    [
        OK,
        CHUNKED + b"1;ext\r\no\r\n1\r\nk\r\n0\r\ntrailer: a\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK,
    ],
)
async def test_every_framing_gives_the_body(serve, reply, bytewise):
    url, _ = await serve([reply], bytewise=bytewise)
    assert await Engines().read(url) == b"ok"


@pytest.mark.parametrize("reply", [b"", OK[:20], OK[:-1], CHUNKED + b"2\r\nok\r\n"])
async def test_a_reply_cut_anywhere_is_an_error(serve, reply):
    url, _ = await serve([reply])
    with pytest.raises(ConnectionLost):
        await Engines().read(url)


async def test_what_is_not_http_is_an_error_that_quotes_none_of_it(serve):
    url, _ = await serve([b"secret words\r\n\r\n"])
    with pytest.raises(EngineError, match=r"^the reply is not HTTP$"):
        await Engines().read(url)


async def test_a_closed_port_is_unreachable():
    with pytest.raises(Unreachable):
        await Engines().read(f"http://127.0.0.1:{free_port()}/")


async def test_a_connection_is_reused_and_replaced_if_it_closes_as_we_send(serve, monkeypatch):
    monkeypatch.setattr(relay, "STALE_SECONDS", 30)
    (url, connections), engines = await serve([OK, OK, b""], [OK]), Engines()
    for expected in (1, 1, 2):
        assert (await engines.read(url), len(connections)) == (b"ok", expected)


async def test_bytes_after_a_reply_never_reach_the_next_request(serve):
    (url, _), engines = await serve([OK + OK.replace(b"ok", b"no"), OK], [OK]), Engines()
    assert [await engines.read(url) for _ in range(2)] == [b"ok", b"ok"]


async def test_a_line_break_in_a_header_is_not_sent(serve):
    url, connections = await serve([OK])
    with pytest.raises(EngineError, match="line break"):
        await ConnectionPool(ssl.create_default_context()).send("GET", url, {"a": "b\r\nc: d"}, b"")
    assert not connections


async def test_an_unread_reply_makes_the_engine_wait(serve):
    size = 32 * 2**20
    url, connections = await serve(
        [b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % size + b"a" * size]
    )
    with await Engines().send("GET", url, {}, b"") as reply:
        await until(lambda: reply._paused)
        assert connections[0].transport.get_write_buffer_size() > size / 2
        while chunk := await reply.read():
            size -= len(chunk)
    assert size == 0
