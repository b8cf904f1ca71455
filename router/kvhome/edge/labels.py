"""What a reply says about its routing, as HTTP headers or gRPC metadata."""

import random
import re
from collections.abc import Mapping

from kvhome.scheduling.request import Attempt, Choice, Request

REQUEST_ID = "x-request-id"
_USABLE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get(REQUEST_ID, "")
    return given if _USABLE_ID.fullmatch(given) else f"{random.getrandbits(96):024x}"


def labels(request: Request, choice: Attempt | Choice) -> dict[str, str]:
    said = {"x-kvhome-node": choice.node.name, "x-kvhome-reason": str(choice.reason)}
    if choice.decision:
        said["x-kvhome-session"] = choice.decision.session
    said[REQUEST_ID] = request.id
    return said
