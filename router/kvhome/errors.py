"""The two ways of saying no. Neither message may hold prompt text or a key."""

from collections.abc import Iterator
from contextlib import contextmanager

# What a tenant is told of an engine's failure, since the details may name the fleet's hosts.
ENGINE_FAILED = "The engine could not serve the request."
# What a client is told of an error in the router itself, whose own text may quote a prompt.
INTERNAL_ERROR = "Internal error."


class UserError(Exception):
    """Something the operator can fix. The command line prints it as one line, with no traceback."""


class Refusal(Exception):
    """A request that the router answers itself, in the error shape of the client's API."""

    def __init__(self, status: int, message: str, retry_seconds: int = 1) -> None:
        super().__init__(status, message, retry_seconds)
        self.status = status
        self.message = message
        self.retry_seconds = retry_seconds if status in (429, 503) else None
        self.headers = {"retry-after": str(retry_seconds)} if self.retry_seconds else {}

    @property
    def loggable(self) -> str:
        return self.message

    def __str__(self) -> str:
        return self.message


class Full(Refusal):
    """There is no room now."""


class NoNode(Refusal):
    """No node can take the request, as far as the last checks of the engines showed."""


class EngineRefusal(Refusal):
    """An engine's own error. It alone may quote the prompt, and so is only for the client."""

    @property
    def loggable(self) -> str:
        return f"The engine answered {self.status}."


@contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        advice = f"run `pip install '.[{extra}]'` in kvhome's checkout"
        raise UserError(f"{feature} needs an extra: {advice}") from None
