"""How many sessions a fleet can carry."""

from collections.abc import Callable

# Two runs of the same load differ by more than this, so a closer search would tell nothing.
PRECISION = 0.05
MAX_SESSIONS = 10_000


def most_sessions(meets: Callable[[int], bool], first_try: int) -> int:
    """The most that meet a limit, by doubling and then halving. 0 if even one does not."""
    good, bad = 0, first_try
    while meets(bad):
        if bad == MAX_SESSIONS:
            return bad
        good, bad = bad, min(2 * bad, MAX_SESSIONS)
    while bad - good > max(1, good * PRECISION):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if meets(middle) else (good, middle)
    return good
