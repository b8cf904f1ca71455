"""Addresses to listen on."""

import os
from typing import NamedTuple, Self

from aiohttp import web

from kvhome.errors import UserError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.strip().rpartition(":")
        if not (host and port.isdecimal() and int(port) < 65536) or "/" in host:
            raise UserError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8080")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


async def listen(runner: web.AppRunner, address: Address) -> Address:
    """Starts serving, and returns where: port 0 picks a free one."""
    await runner.setup()
    try:
        await web.TCPSite(runner, *address, backlog=4096).start()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(f"cannot listen on {address}: {cause}") from None
    return Address(address.host, runner.addresses[0][1])
