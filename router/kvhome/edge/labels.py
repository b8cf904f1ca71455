"""What a reply says about its routing, as HTTP headers or gRPC metadata."""

import re
import secrets
from collections.abc import Mapping

from kvhome.placement.decision import Decision

REQUEST_ID = "x-request-id"
_USABLE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get(REQUEST_ID, "")
    return given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)


def labels(decision: Decision) -> dict[str, str]:
    return {
        "x-kvhome-node": decision.node.name,
        "x-kvhome-reason": decision.reason.value,
        "x-kvhome-session": decision.session,
    }
