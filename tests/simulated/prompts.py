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
