"""Serves a simulated engine's LMCache API from another process, which can then fail by itself."""

import asyncio
import sys
from contextlib import suppress


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def serve(port, engine_port):
    async def connect(reader, writer):
        try:
            engine_reader, engine_writer = await asyncio.open_connection("127.0.0.1", engine_port)
        except OSError:
            writer.close()
        else:
            await asyncio.gather(copy(reader, engine_writer), copy(engine_reader, writer))

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*map(int, sys.argv[1:])))
