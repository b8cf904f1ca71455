"""Lets web pages from the origins that the operator names call the traffic port."""

from collections.abc import Collection, Mapping

from yarl import URL

from kvhome.errors import UserError

# Browsers keep a preflight's answer for two hours at most.
PREFLIGHT_SECONDS = 7200


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = {_origin(text) for text in origins}

    def headers(self, asked: Mapping[str, str]) -> dict[str, str]:
        """For the reply to a request with these headers."""
        if not self._origins:
            return {}
        origin = asked.get("origin", "")
        if not origin or self._origins.isdisjoint((origin, "*")):
            return {"vary": "origin"}
        allowed = {"vary": "origin", "access-control-allow-origin": origin}
        if not is_preflight(asked):
            return allowed | {"access-control-expose-headers": "*"}
        return allowed | {
            "access-control-allow-methods": "GET, HEAD, POST",
            "access-control-allow-headers": asked.get("access-control-request-headers", ""),
            "access-control-max-age": str(PREFLIGHT_SECONDS),
        }


def is_preflight(asked: Mapping[str, str]) -> bool:
    return "access-control-request-method" in asked


def _origin(text: str) -> str:
    """As a browser writes it: in lower case, with no path and no default port."""
    if (text := text.strip()) == "*":
        return text
    try:
        url = URL(text)
        if url.scheme and url.raw_host and url.path in ("", "/") and "*" not in text:
            return str(url.origin())
    except ValueError:
        pass
    raise UserError(f"--allow-origin {text!r} is not * or an origin such as https://chat.example")
