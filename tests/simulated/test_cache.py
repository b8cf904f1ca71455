import random
from collections import Counter

import pytest

from kvhome_workers.simulated.blocks import Prompt
from kvhome_workers.simulated.cache import BlockCache
from kvhome_workers.simulated.pool import SharedPool
from tests.simulated.prompts import related_prompts


def keys(prompt, end):
    return [(prompt.scope, block) for block in prompt.blocks[:end]]


class BlockByBlock:
    """The obvious cache: a count of users for each block, and a queue of those with none."""

    def __init__(self, capacity):
        self.capacity, self.users, self.idle, self.empty = capacity, Counter(), [], 0

    @property
    def pinned(self):
        return len(+self.users) + self.empty

    def match(self, prompt, end):
        held = [self.users[key] > 0 or key in self.idle for key in keys(prompt, end)]
        return [*held, False].index(False)

    def pin(self, blocks):
        self.users.update(blocks)
        self.idle = [key for key in self.idle if key not in blocks]

    def unpin(self, blocks):
        self.users.subtract(blocks)
        self.idle += [key for key in reversed(blocks) if not self.users[key]]

    def insert(self, prompt, end):
        self.pin(keys(prompt, end))
        self.unpin(keys(prompt, end))
        self.evict()

    def evict(self):
        del self.idle[: max(0, self.pinned + len(self.idle) - self.capacity)]


@pytest.mark.parametrize("seed", range(20))
def test_cache_of_runs_agrees_with_a_block_by_block_cache(seed):
    rng = random.Random(seed)
    prompts = related_prompts(rng, 25, block_size=1)
    capacity = rng.randint(20, 90)
    cache, naive, leases = BlockCache(capacity), BlockByBlock(capacity), []
    for _ in range(300):
        prompt, action = rng.choice(prompts), rng.random()
        end = len(prompt.blocks)
        if action < 0.3:
            size, hit = end + rng.randint(0, 2), naive.match(prompt, end)
            shared = sum(naive.users[key] > 0 for key in keys(prompt, hit))
            lease = cache.lease(prompt, end, size)
            assert bool(lease) == (naive.pinned + size - shared <= capacity)
            if lease:
                assert lease.filled == hit
                leases.append(lease)
                naive.pin(keys(prompt, hit))
                naive.empty += size - hit
                naive.evict()
        elif action < 0.6 and leases:
            lease = rng.choice(leases)
            filled = rng.randint(lease.filled, len(lease.prompt.blocks))
            naive.pin(keys(lease.prompt, filled)[lease.filled :])
            naive.empty -= filled - lease.filled
            cache.fill(lease, filled)
        elif action < 0.9 and leases:
            lease = leases.pop(rng.randrange(len(leases)))
            naive.unpin(keys(lease.prompt, lease.filled))
            naive.empty -= lease.size - lease.filled
            cache.release(lease)
        else:
            naive.insert(prompt, end)
            cache.insert(prompt, end)
        assert (cache.pinned_blocks, cache.idle_blocks) == (naive.pinned, len(naive.idle))
        for probe in rng.sample(prompts, 5):
            assert cache.match(probe, len(probe.blocks)) == naive.match(probe, len(probe.blocks))


def test_full_pool_drops_the_end_of_its_least_recently_used_prompt():
    pool = SharedPool(capacity_tokens=250)
    first, second, third = (Prompt(100, range(10), scope) for scope in "abc")
    for prompt in (first, second, first, third):
        pool.store(prompt, 10, block_size=10)
    assert [pool.match(prompt, 10) for prompt in (first, second, third)] == [10, 5, 10]
