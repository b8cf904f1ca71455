"""When to look for garbage that is in cycles.

A full collection visits the objects of every open stream and every remembered session, and stalls
all streams meanwhile. A request that ends well leaves no cycles behind, and none leaves its body in
one. So what has survived for some seconds is frozen, and collections pass it over.
"""

import asyncio
import gc
from collections.abc import Sized

# Young objects are looked at after so many allocations, the older ones every third time, and the
# oldest only as below.
THRESHOLDS = 5000, 2, 2**31 - 1
# With more requests open than this, the oldest objects are frozen without being looked at.
QUIET_REQUESTS = 300
# Objects are frozen this often. After so many times, which is an hour, all are looked at again.
FREEZE_SECONDS, MAX_FREEZES = 10, 360


def collect_and_freeze(generation: int = 2) -> None:
    gc.collect(generation)
    gc.freeze()


async def collect_when_quiet(open_requests: Sized) -> None:
    while True:
        collect_and_freeze()
        for _ in range(MAX_FREEZES):
            await asyncio.sleep(FREEZE_SECONDS)
            collect_and_freeze(2 if len(open_requests) <= QUIET_REQUESTS else 1)
        gc.unfreeze()
