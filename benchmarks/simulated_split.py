"""The simulated tables of fleets that split prefill from decode."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from benchmarks.page import table
from benchmarks.simulated_runs import Outcome, Runs
from kvhome_loadtest.simulation.run import KVHOME
from kvhome_loadtest.simulation.scenario import Scenario

WARMUP_SECONDS = 900
# The search for a peer's threshold starts at the middle one, and goes on while p95 falls.
THRESHOLDS = (2048, 4000, 8000, 12_000, 16_000, 24_000, 32_000, 64_000, 128_000)
# Dynamo's choice of nodes, with the weight that suits agents.
BLOCKS = "blocks:w=64"
OSS = "gpt-oss-120b-h200"
CELLS = "Each cell is first token p95 / p99 / token gap p99 in ms / turns a second."


class Case(NamedTuple):
    fleet: Scenario
    generated: bool = False


def fleet(prefills: int, decodes: int, sessions: int, **settings: Any) -> Scenario:
    split = Scenario(nodes=prefills + decodes, prefill_nodes=prefills, handoff="nixl")
    return replace(split, sessions_per_node=sessions, **settings)


CASES = {
    "10 sessions a node, 1P 3D": Case(fleet(1, 3, 10)),
    "The same, with a tenth of the link": Case(fleet(1, 3, 10, load_tokens_per_second=10_000)),
    "28, 1P 3D": Case(fleet(1, 3, 28, duration=1200.0)),
    "28, 2P 2D": Case(fleet(2, 2, 28, duration=1200.0)),
    "DeepSeek, 8, 1P 4D": Case(fleet(1, 4, 8, profile="deepseek-v3-8xh800")),
    "gpt-oss, generated agents, 7, 1P 5D": Case(fleet(1, 5, 7, profile=OSS), generated=True),
    "gpt-oss, overloaded, 22, 1P 3D": Case(fleet(1, 3, 22, profile=OSS, duration=900.0)),
    "Qwen, small caches, 2, 2P 4D": Case(
        fleet(2, 4, 2, profile="qwen3-32b-2xh100", duration=3600.0)
    ),
}


def split_rules(runs: Runs) -> str:
    rows = []
    for name, case in CASES.items():
        play = _player(runs, case)
        always, never = (
            min((play(f"{nodes}+{how}") for nodes in ("sticky", BLOCKS)), key=lambda o: o.p95)
            for how in ("always", "never")
        )
        rule, ours = _tuned(play), play(KVHOME)
        best = min(always.p95, never.p95, play(rule).p95)
        peers = _cell(always), _cell(never), f"`{rule}`", _cell(play(rule))
        rows.append([name, *peers, _cell(ours), f"{ours.p95 / best - 1:+z.0%}"])
    header = ["Fleet", "Always", "Never", "Tuned rule", "Its figures", "kvhome"]
    return f"{table([*header, 'p95 against the best'], rows)}\n\n{CELLS}"


def split_or_not(runs: Runs) -> str:
    rows = []
    for name, case in CASES.items():
        whole = replace(case.fleet, prefill_nodes=0, handoff=None, load_tokens_per_second=None)
        fleets = case.fleet, whole, replace(whole, scheduling="interleaved")
        outcomes = [_player(runs, case._replace(fleet=each))(KVHOME) for each in fleets]
        rows.append([name, f"{outcomes[0].split_share:.1%}", *map(_cell, outcomes)])
    return table(["Fleet", "Turns split", "Split", "Unsplit", "Unsplit, interleaving"], rows)


SPLIT_SECTIONS = split_rules, split_or_not


def _player(runs: Runs, case: Case) -> Callable[[str], Outcome]:
    return partial(runs.mean, case.fleet, generated=case.generated, warmup_seconds=WARMUP_SECONDS)


def _tuned(play: Callable[[str], Outcome]) -> str:
    """The best threshold with sticky nodes, and then the best of the peers' rules at that one."""

    def p95(at: int) -> float:
        return play(f"sticky+uncached:tokens={THRESHOLDS[at]}").p95

    at = len(THRESHOLDS) // 2
    while (best := min(range(len(THRESHOLDS))[max(0, at - 1) : at + 2], key=p95)) != at:
        at = best
    rules = "sticky+uncached", "weighted+uncached", f"{BLOCKS}+conditional"
    return min((f"{rule}:tokens={THRESHOLDS[at]}" for rule in rules), key=lambda r: play(r).p95)


def _cell(o: Outcome) -> str:
    return f"{o.p95:.2f} / {o.p99:.0f} / {o.gap_p99 * 1000:.0f} / {o.requests_per_second:.2f}"
