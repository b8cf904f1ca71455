"""When to look for garbage that is in cycles.

A full collection visits the objects of every open stream, and at thousands of them stalls them all.
A request that ends well leaves no cycles behind, so a full one can wait for a quiet moment.
"""

import asyncio
import gc
from collections.abc import Sized

# Young objects are looked at after so many allocations, the older ones every fifth time, and the
# oldest only as below.
THRESHOLDS = 5000, 5, 2**31 - 1
# With no more requests open than this, a full collection takes some tens of milliseconds.
QUIET_REQUESTS = 300
# It is tried this often, and done anyway after so many tries, which is an hour.
TRY_SECONDS, MAX_TRIES = 10, 360


async def collect_when_quiet(open_requests: Sized) -> None:
    while True:
        for _ in range(MAX_TRIES):
            await asyncio.sleep(TRY_SECONDS)
            if len(open_requests) <= QUIET_REQUESTS and gc.get_count()[2]:
                break
        gc.collect()
