"""What a reply says about its routing, as HTTP headers or gRPC metadata."""

import re
import secrets
from collections.abc import Mapping

from kvhome.placement.decision import Decision, Reason
from kvhome.placement.node import Node

REQUEST_ID = "x-request-id"
_USABLE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get(REQUEST_ID, "")
    return given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)


def node_labels(node: Node, reason: Reason) -> dict[str, str]:
    return {"x-kvhome-node": node.name, "x-kvhome-reason": reason.value}


def labels(decision: Decision) -> dict[str, str]:
    return node_labels(decision.node, decision.reason) | {"x-kvhome-session": decision.session}
