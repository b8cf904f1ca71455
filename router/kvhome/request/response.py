"""An engine's reply on its way to the client."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from kvhome.engines.connections import ConnectionLost, EngineError, Reply
from kvhome.request.attempts import Attempts
from kvhome.request.flight import Flight
from kvhome.request.watchdog import Watch

# Writes a chunk to the client at once, or returns False if it would have to wait.
Shortcut = Callable[[bytes], bool]


@dataclass(slots=True)
class Answer:
    watch: Watch[Reply]
    attempts: Attempts[Any]
    # None for a request with no prompt to remember.
    flight: Flight | None = None

    @property
    def reply(self) -> Reply:
        return self.watch.reply

    async def chunks(self, shortcut: Shortcut | None = None) -> AsyncIterator[bytes]:
        """The engine's bytes as they arrive, less those that went by the shortcut.

        Raises `EngineError` if they are not the whole answer.
        """
        reply, flight = self.reply, self.flight
        streamed = flight is not None and reply.status == 200 and reply.streamed
        try:
            while chunk := await reply.read():
                if flight:
                    flight.feed(chunk)
                if not self.watch.has_output and (not streamed or (flight and flight.has_output)):
                    self._flowing(shortcut if streamed else None)
                yield chunk
        except EngineError:
            if not (streamed and flight and flight.finish(cut=True)):
                raise
        if flight and not flight.finish() and streamed:
            raise ConnectionLost("the stream ended before the answer did")
        if flight and flight.failed and reply.status == 200:
            self.attempts.blame(self.watch.node)

    def _flowing(self, shortcut: Shortcut | None) -> None:
        self.watch.has_output = True
        if self.reply.status == 200:
            self.attempts.acquit(self.watch.node)
        if shortcut and self.flight and self.flight.reader:
            keep = self.flight.reader.keep

            def pass_on(chunk: bytes) -> bool:
                if sent := shortcut(chunk):
                    keep(chunk)
                return sent

            self.reply.shortcut = pass_on
