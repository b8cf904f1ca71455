"""When to look for garbage that is in cycles.

A full collection visits the objects of every open stream and every remembered session, and stalls
all streams meanwhile. A request that ends well leaves no cycles behind, and none leaves its body in
one. So a full collection waits for a quiet moment, and what survives it is frozen: the next ones
pass it over.
"""

import asyncio
import gc
from collections.abc import Sized

# Young objects are looked at after so many allocations, the older ones every fifth time, and the
# oldest only as below.
THRESHOLDS = 5000, 5, 2**31 - 1
# With no more requests open than this, a full collection takes a few milliseconds.
QUIET_REQUESTS = 300
# It is tried this often. After so many tries, which is an hour, everything is looked at anyway.
TRY_SECONDS, MAX_TRIES = 10, 360


def collect_and_freeze() -> None:
    gc.collect()
    gc.freeze()


async def collect_when_quiet(open_requests: Sized) -> None:
    while True:
        collect_and_freeze()
        for _ in range(MAX_TRIES):
            await asyncio.sleep(TRY_SECONDS)
            if len(open_requests) <= QUIET_REQUESTS:
                collect_and_freeze()
        gc.unfreeze()
