"""A pool that engines in separate processes share through a directory. It holds only hashes."""

import sqlite3
from array import array
from pathlib import Path

from kvhome.errors import UserError
from kvhome_workers.simulated.blocks import Prompt
from kvhome_workers.simulated.pool import SharedPool

JOURNAL_PROMPTS = 10_000  # bounds the file: about 130 MB when prompts have 100k tokens


class DirectoryPool(SharedPool):
    """Every process appends to one journal, and replays it into a pool of its own.

    It is for the server's prompts, which have their scope inside their ids.
    """

    def __init__(self, directory: Path, capacity_tokens: int) -> None:
        super().__init__(capacity_tokens)
        self._replayed = 0
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._journal = sqlite3.connect(directory / "pool.db", timeout=30, isolation_level=None)
            self._journal.executescript(
                "PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS prompts (n INTEGER PRIMARY KEY, ids, block_size)"
            )
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"cannot keep a pool in {directory}: {error}") from None

    def match(self, prompt: Prompt, end: int) -> int:
        news = self._journal.execute("SELECT * FROM prompts WHERE n > ?", [self._replayed])
        for number, packed, block_size in news.fetchall():
            ids = array("Q", packed)
            super().store(Prompt(len(ids) * block_size, ids), len(ids), block_size)
            self._replayed = number
        return super().match(prompt, end)

    def store(self, prompt: Prompt, end: int, block_size: int) -> None:
        if end:
            row = [array("Q", prompt.blocks[:end]).tobytes(), block_size]
            last = self._journal.execute("INSERT INTO prompts VALUES (NULL, ?, ?)", row).lastrowid
            self._journal.execute("DELETE FROM prompts WHERE n <= ? - ?", [last, JOURNAL_PROMPTS])

    def close(self) -> None:
        self._journal.close()
