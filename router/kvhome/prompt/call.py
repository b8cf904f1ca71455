"""A client's request, whichever edge it came in by."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvhome.prompt.api import Api


@dataclass(frozen=True, slots=True)
class Call:
    api: Api
    body: bytes = field(repr=False)
    # With lower-case names, or ignoring case.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # As it was sent, without the question mark.
    query: str = field(default="", repr=False)

    @property
    def target(self) -> str:
        return f"{self.api.path}?{self.query}" if self.query else self.api.path
