"""What is known of a turn once it has ended."""

from typing import NamedTuple

from kvhome.placement.decision import Decision
from kvhome.placement.usage import Usage


class Settled(NamedTuple):
    decision: Decision
    usage: Usage
    request_id: str
    user_agent: str
    # Empty when no tenants are set.
    tenant: str
    started_at: float
    # None unless the reply was streamed and got that far.
    first_token_at: float | None
    ended_at: float
    failed: bool
