"""The process in which runs are played, since each contender needs a router of its own."""

import os
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.judge import overrides, release

# The rule of the contender that finds how many nodes a load needs.
TRUTH = "truth"


class Order(NamedTuple):
    rule: str
    is_release: bool
    constants: tuple[str, ...]
    # A pickled `Load`. Reading it imports the router, which must wait for the constants.
    load: bytes
    # For each seed, the file that its outcome goes to.
    files: dict[int, Path]


def main() -> None:
    order: Order = pickle.load(sys.stdin.buffer)
    overrides.apply([overrides.Override.parse(text) for text in order.constants])
    if order.is_release:
        release.adapt()
    from benchmarks.judge.play import play, size_fleet

    load = pickle.loads(order.load)
    for seed, file in order.files.items():
        outcome = size_fleet(load, seed) if order.rule == TRUTH else play(load, order.rule, seed)
        unfinished = file.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(msgspec.msgpack.encode(outcome))
        unfinished.replace(file)


if __name__ == "__main__":
    main()
