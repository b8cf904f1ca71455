"""Refusals, to which each dialect gives its own shape, and JSON bodies."""

from typing import Any, TypeVar

import msgspec
from aiohttp import web

T = TypeVar("T")
Json = dict[str, Any]

INVALID = "Bad Request"  # the type of a schema error


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        kind: str = "BadRequestError",
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.kind = param, status, kind


def invalid(cause: object) -> ApiError:
    return ApiError(f"1 validation error:\n  {cause}", "body", kind=INVALID)


def out_of_range(message: str, param: str, value: int) -> ApiError:
    return ApiError(f"{message} (parameter={param}, value={value})", param)


def json_response(body: object, status: int = 200) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, content_type="application/json")


async def read_body(request: web.Request, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(error) from None
    except UnicodeDecodeError:
        raise invalid("the body is not UTF-8") from None
