"""What the replies of the four APIs have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from kvhome_workers.simulated.job import Job
from kvhome_workers.simulated.settings import EngineSettings
from kvhome_workers.simulated.wire.bodies import Body
from kvhome_workers.simulated.wire.errors import Json

VLLM_VERSION = "0.32.0"  # the release whose formats these are

B = TypeVar("B", bound=Body)


@dataclass
class Reply(ABC, Generic[B]):
    """A stream is `accepted`, then after prefill `opening`, each `token`, and `closing`."""

    id_prefix: ClassVar[str]

    settings: EngineSettings
    body: B
    model: str
    job: Job
    words: list[str]
    serial: str = field(default_factory=lambda: secrets.token_hex(8))
    created: int = field(default_factory=lambda: int(time.time()))

    @abstractmethod
    def whole(self) -> Json: ...

    def accepted(self) -> bytes:
        return b""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def token(self, index: int) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @property
    def id(self) -> str:
        return self.id_prefix + self.serial

    @property
    def text(self) -> str:
        return "".join(self.words)

    @property
    def cut_short(self) -> bool:
        return len(self.words) == self.body.output_limit()

    @property
    def written_tokens(self) -> int:
        """The whole blocks that this prompt added to the cache."""
        tokens = self.job.prompt.tokens
        return tokens - tokens % self.settings.block_size - self.job.cached_tokens


# The shapes of one API's requests and replies.
Api = tuple[type[Body], type[Reply[Any]]]


def data_event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


def nulls(names: str) -> Json:
    return dict.fromkeys(names.split())
