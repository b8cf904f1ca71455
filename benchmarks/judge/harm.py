"""What is lost when a constant's mechanism is switched off."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from benchmarks.judge.ablations import Ablation
from benchmarks.judge.load import Load
from benchmarks.judge.outcome import Figures, Outcome
from benchmarks.judge.report import Table
from benchmarks.judge.runs import BASELINES, TODAY, Contender, Runs
from benchmarks.judge.targets import checks, seconds

# A wait's rise is taken as a share of at least this long, since nobody feels one that is shorter.
FELT_SECONDS = 1.0

# How much worse a measure became, as a share of what it was, and the words for that.
Harm = tuple[float, str]


def ablate(
    runs: Runs, loads: Mapping[str, Load], today: Contender, ablations: Sequence[Ablation]
) -> Table:
    rows = []
    for constant, off, patterns in ablations:
        tried = {n: load for n, load in loads.items() if any(fnmatchcase(n, p) for p in patterns)}
        without = Contender(f"{constant}={off}", today.rule)
        without = without._replace(constants=(*today.constants, without.name))
        turns, p95s, longests, missed = [], list[Harm](), list[Harm](), []
        for name, outcomes in runs.outcomes(tried, [today, without, *BASELINES]).items():
            before, after = outcomes[TODAY.name], outcomes[without.name]
            loss = 1 - after.turns / before.turns
            turns.append((loss, f"{name}: {-loss:+.1%}"))
            p95s += _rises(name, before, after, lambda figures: figures.p95_seconds)
            longests += _rises(name, before, after, lambda figures: figures.longest_seconds)
            met = {check[:2] for check in checks(loads[name], before, outcomes) if check.met}
            missed += [
                f"{name}: {check.measure}"
                for check in checks(loads[name], after, outcomes)
                if check[:2] in met and not check.met
            ]
        if tried:
            worst = _worst(turns), _worst(p95s), _worst(longests)
            rows.append([f"`{constant}`", off, *worst, "; ".join(missed) or "none"])
    header = ["Constant", "Off", "Most turns lost", "Worst p95", "Worst longest wait"]
    return Table([*header, "Checks that then fail"], rows)


def _rises(
    load: str, before: Outcome, after: Outcome, measure: Callable[[Figures], float]
) -> Iterator[Harm]:
    for kind in before.kinds.keys() & after.kinds.keys():
        was, became = measure(before.kinds[kind]), measure(after.kinds[kind])
        if was < math.inf:
            rise = (became - was) / max(was, FELT_SECONDS)
            yield rise, f"{load}, {kind}: {seconds(was)} to {seconds(became)}"


def _worst(harms: Sequence[Harm]) -> str:
    share, words = max(harms, default=(0.0, ""))
    return words if share > 0 else "none"
