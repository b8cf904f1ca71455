"""Server-sent events, out of chunks that may end anywhere."""


class EventSplitter:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes. Engines put it on one line."""
        self._unfinished += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [bytes(line[5:].strip()) for line in lines if line.startswith(b"data:")]
