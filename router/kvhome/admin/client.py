"""How commands reach a router's admin port."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from cyclopts import Parameter

from kvhome.errors import UserError
from kvhome.plumbing.tls import trusting

ANSWER_SECONDS = 10

T = TypeVar("T")


class _Message(msgspec.Struct):
    message: str


class _Refused(msgspec.Struct):
    error: _Message


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Admin:
    admin: Annotated[str, Parameter(env_var="KVHOME_ADMIN")] = "http://127.0.0.1:9090"
    """The admin port of any replica."""
    admin_token: Annotated[str | None, Parameter(env_var="KVHOME_ADMIN_TOKEN")] = field(
        default=None, repr=False
    )
    """Its token, if it has one."""
    admin_ca: Annotated[Path | None, Parameter(env_var="KVHOME_ADMIN_CA")] = None
    """The authority that signed its certificate, if not a public one."""

    async def call(self, method: str, path: str, shape: type[T]) -> T:
        import aiohttp  # it is slow to load, and a command that reads files has no use for it

        base = (self.admin if "://" in self.admin else f"http://{self.admin}").rstrip("/")
        timeout = aiohttp.ClientTimeout(ANSWER_SECONDS)
        token, url = (self.admin_token or "").strip(), f"{base}/api/v1/{path}"
        headers = {"authorization": f"Bearer {token}"} if token else None
        try:
            async with aiohttp.request(
                method, url, headers=headers, ssl=trusting(self.admin_ca), timeout=timeout
            ) as reply:
                body = await reply.read()
            if reply.ok:
                return msgspec.json.decode(body, type=shape)
            message = msgspec.json.decode(body, type=_Refused).error.message
        except aiohttp.ClientConnectorCertificateError:
            raise UserError(f"the certificate of {base} is not trusted: see --admin-ca") from None
        except (aiohttp.ClientError, TimeoutError):
            raise UserError(f"no router answers at {base}; --admin names another") from None
        except msgspec.DecodeError:
            message = None
        if message is None or message.startswith("404"):
            raise UserError(f"{base} is not the admin port of a kvhome router of this version")
        raise UserError(message)


LOCAL = Admin()
