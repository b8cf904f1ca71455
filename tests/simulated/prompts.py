from contextlib import ExitStack, contextmanager
from itertools import count

from kvhome_workers.simulated.blocks import Prompt


def related_prompts(rng, number, block_size):
    """Prompts that extend, cut and fork one another, in two scopes that use the same ids."""
    fresh, paths = count(), [[]]
    for _ in range(number):
        parent = rng.choice(paths)
        kept = parent[: rng.choice([rng.randint(0, len(parent)), len(parent)])]
        paths.append((kept + [next(fresh) for _ in range(rng.randint(0, 8))])[:18])
    return [
        Prompt(len(path) * block_size + rng.randrange(block_size), path, rng.choice("aab"))
        for path in paths
        if path
    ]


@contextmanager
def full(engine):
    """Fills an engine's queue with the longest prompts that it takes, and aborts them after."""
    rank, settings = engine.ranks[0], engine.settings
    # The first one is being prefilled, and SGLang counts only those that wait.
    requests = settings.max_queued_requests + (settings.dialect == "sglang")
    tokens = settings.context_tokens - 1
    with ExitStack() as stack:
        for number in range(requests):
            blocks = range(tokens // settings.block_size)
            stack.enter_context(rank.run(Prompt(tokens, blocks, f"filler {number}"), 1))
        yield
