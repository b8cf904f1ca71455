"""Runs coroutines in virtual time, with no event loop."""

from collections.abc import Coroutine, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Pending(Generic[T]):
    """A result that a coroutine is waiting for. It must be awaited before it is given."""

    coroutine: Coroutine[Any, Any, None]

    def __await__(self) -> Generator["Pending[T]", T, T]:
        return (yield self)

    def give(self, result: T) -> None:
        """The coroutine goes on at once."""
        run(self.coroutine, result)


def run(coroutine: Coroutine[Any, Any, None], result: object = None) -> None:
    """Until it ends, or awaits a `Pending`."""
    try:
        pending = coroutine.send(result)
    except StopIteration:
        return
    pending.coroutine = coroutine
