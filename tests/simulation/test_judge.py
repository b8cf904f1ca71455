"""The judge counts what it says that it counts, and gives every contender the same sessions."""

import math
import re
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
from msgspec.structs import replace as changed

from benchmarks.judge.ablations import ABLATIONS
from benchmarks.judge.crowds import Chats, CodingAgents, Jobs
from benchmarks.judge.load import Load
from benchmarks.judge.loads import FLEET, LOADS
from benchmarks.judge.outcome import Figures, Outcome, median_of
from benchmarks.judge.overrides import Override
from benchmarks.judge.play import measure, play, size_fleet
from benchmarks.judge.runs import RELEASED, ROOT, STICKY, TODAY, Runs
from benchmarks.judge.targets import checks
from kvhome_loadtest.simulation.run import Simulation

SMALL_FLEET = replace(FLEET, nodes=2, duration=200.0)
LIGHT = Load(SMALL_FLEET, (CodingAgents(6, ramp_seconds=10),), warmup_seconds=50)
WARM = "agent, warm turn"


def sent_under(rule, load):
    seats = [seat for crowd in load.crowds for seat in crowd.seats(1, load.fleet.adapters)]
    return Simulation(load.fleet, rule).play_and_stop(seats, load.warmup_seconds)


def test_contenders_meet_the_same_sessions_and_no_ids():
    load = replace(LIGHT, crowds=(*LIGHT.crowds, Chats(0.1)))

    def prompts(rule):
        sessions = {}
        for turn, result in sent_under(rule, load):
            assert not turn.has_id
            sessions.setdefault(result.session, []).append(turn.fingerprint.hashes[-1])
        return sessions

    ours, theirs = prompts("kvhome"), prompts("round-robin")
    assert len(ours.keys() & theirs.keys()) > 20
    for name in ours.keys() & theirs.keys():
        assert all(a == b for a, b in zip(ours[name], theirs[name], strict=False))


def test_a_refusal_is_an_endless_wait_even_if_the_next_try_is_served():
    sent = sent_under("sticky", LIGHT)
    calm = measure(LIGHT, sent).kinds[WARM]
    for turn, _ in sent[::4]:
        turn.refusals = 1
    refused = measure(LIGHT, sent).kinds[WARM]
    assert calm.p95_seconds < refused.p95_seconds == math.inf
    assert refused.turns == calm.turns and refused.refused > calm.refused == 0


def test_a_request_that_waits_through_the_whole_run_counts_by_its_time_so_far():
    flood = Load(SMALL_FLEET, (Jobs(400, ramp_seconds=0),), warmup_seconds=50)
    figures = play(flood, "sticky", 1).kinds["job"]
    assert figures.p50_seconds == figures.longest_seconds == 250
    assert 0 < figures.turns < 200


def test_the_gate_keeps_its_hits_where_sticky_routing_loses_them():
    burst = replace(LOADS["burst"], fleet=replace(FLEET, duration=400.0))
    gate, sticky = (play(burst, rule, 1).kinds for rule in ("gate", "sticky"))
    assert gate[WARM].hit_rate > 0.9 and sticky[WARM].hit_rate < 0.3
    assert gate["agent, first turn"].waited_for_room > 50


@pytest.mark.parametrize("template", ["system-first", "drop-reasoning"])
def test_a_template_spoils_the_engines_prefix_but_not_the_routers(template):
    def breaks(template):
        crowd = CodingAgents(4, endless=True, max_pause_seconds=1, template=template)
        sent = sent_under("sticky", replace(LIGHT, crowds=(replace(crowd, ramp_seconds=0),)))
        return sum(
            result.ideal_tokens - (turn.job.cached_tokens) > 256 for turn, result in sent[:80]
        )

    assert breaks(template) > breaks(None)


def test_adapters_and_tenants_reach_the_router_and_share_no_prefixes():
    crowd = CodingAgents(4, name="a", weight=3, batch=True)
    seats = list(crowd.seats(1, ("x", "y", "z")))
    heads = [next(seat.sessions).turns[0].prompt for seat in seats]
    assert heads[0].links[0] == heads[2].links[0] and heads[0].scope != heads[2].scope

    simulation = Simulation(replace(SMALL_FLEET, adapters=("x", "y", "z"), duration=0.001))
    simulation.play_and_stop(islice(crowd.seats(1, ("x",)), 1), 0)
    [replica] = simulation.router.all
    [request] = replica.scheduler.admission.open
    assert (request.tenant.name, request.tenant.weight, request.batch) == ("a", 3, True)
    assert request.model == "x" and replica.state.model_names.parents["x"] == "sim"


def test_the_true_count_of_nodes_follows_the_load():
    few, many = (replace(LIGHT, crowds=(CodingAgents(n, ramp_seconds=10),)) for n in (2, 24))
    assert size_fleet(few, 1).nodes_needed == 1 < size_fleet(many, 1).nodes_needed


GOOD = Figures(100, 0.9, 0.1, 1.0, 0.5, 2.0, 0, 0)


def outcome(turns=100, nodes_needed=2.0, **figures):
    kinds = dict.fromkeys([WARM, "chat"], changed(GOOD, turns=turns, **figures))
    return Outcome(kinds, turns, turns / 2, nodes_needed)


@pytest.mark.parametrize(
    ("target", "standing", "ours", "missed"),
    [
        (None, None, outcome(turns=95, p95_seconds=21.9), []),
        (None, None, outcome(turns=94), ["turns"]),
        (None, None, outcome(p95_seconds=22.1), [f"{WARM} p95", "chat p95"]),
        (None, "yields", outcome(p95_seconds=math.inf), ["chat p95"]),
        (None, "protected", outcome(p95_prefills=3), [f"{WARM} p95"]),
        ("room to spare", None, outcome(nodes_needed=0.1), []),
        ("room to spare", None, outcome(nodes_needed=3.1), ["nodes needed"]),
        ("room to spare", None, outcome(waited_for_room=1), ["waits for room"]),
        ("small requests", None, outcome(p95_seconds=2.0), []),
        ("small requests", None, outcome(p95_seconds=2.1), ["chat p95"]),
        ("small requests", None, outcome(turns=94), ["turns", "agents' turns"]),
        ("burst", None, outcome(turns=160), []),
        ("burst", None, outcome(turns=159), ["turns in the first half", "turns"]),
    ],
)
def test_each_target_is_missed_just_past_its_limit(target, standing, ours, missed):
    load = Load(FLEET, (CodingAgents(1, standing=standing), Chats(1)), target=target)
    others = {
        STICKY.name: outcome(turns=50, p95_seconds=20),
        RELEASED.name: outcome(),
        "gate": outcome(turns=200),
        "truth": outcome(),
    }
    assert [check.measure for check in checks(load, ours, others) if not check.met] == missed


def test_one_seed_of_three_does_not_decide_a_figure():
    waits = (outcome(p95_seconds=seconds) for seconds in (1, math.inf, 3))
    assert median_of(list(waits)).kinds[WARM].p95_seconds == 3


def test_a_run_is_kept_until_its_load_changes(tmp_path):
    runs = Runs([1], 1, tmp_path)
    first = runs.outcomes({"light": LIGHT}, [STICKY])
    assert first["light"]["sticky"] == play(LIGHT, "sticky", 1)
    [file] = tmp_path.iterdir()
    inode = file.stat().st_ino
    assert runs.outcomes({"light": LIGHT}, [STICKY]) == first and file.stat().st_ino == inode
    assert runs.outcomes({"light": replace(LIGHT, warmup_seconds=0)}, [STICKY]) != first


def test_the_simulation_still_drives_the_releases_router(tmp_path):
    if subprocess.run(["git", "cat-file", "-e", RELEASED.name], cwd=ROOT).returncode:
        pytest.skip("this clone lacks the release's commit")
    released = Runs([1], 1, tmp_path).outcomes({"light": LIGHT}, [RELEASED])["light"]
    assert released[RELEASED.name].kinds[WARM].hit_rate > 0.9


def test_every_ablation_names_a_constant_that_the_router_has(tmp_path):
    constants = tuple(f"{each.constant}={each.off}" for each in ABLATIONS)
    code = "import sys; from benchmarks.judge.overrides import *; apply([*map(Override.parse, sys.argv[1:])])"  # noqa: E501
    subprocess.run([sys.executable, "-c", code, *constants], cwd=ROOT, check=True)
    wrong = TODAY._replace(constants=("kvhome.scheduling.scheduler.ABSENT=1",))
    with pytest.raises(SystemExit, match="defines no constant ABSENT"):
        Runs([1], 1, tmp_path).outcomes({"light": LIGHT}, [wrong])


def test_an_override_reaches_importers_defaults_and_derived_constants(tmp_path):
    (tmp_path / "low.py").write_text("A, B = 1, 2\nTWICE = 2 * A\ndef f(a=A): return a\n")
    (tmp_path / "high.py").write_text("from low import A\nC: int = 3\n")
    code = f"""
import sys; sys.path.append({str(tmp_path)!r})
from benchmarks.judge.overrides import Override, apply
apply([Override.parse("high.C=inf"), Override.parse("low.A = 5")])
import high, low; print(high.A, high.C, low.B, low.TWICE, low.f())
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"5 inf 2 10 5\n"
    with pytest.raises(SystemExit, match=r"MODULE\.NAME=VALUE"):
        Override.parse("A=1")


def test_only_the_drivers_in_the_simulation_know_the_scheduler():
    knowing = [
        file.name
        for file in Path(ROOT, "loadtest/kvhome_loadtest/simulation").glob("*.py")
        if re.search(r"^from kvhome\.(?!errors|prompt)", file.read_text(), re.MULTILINE)
    ]
    assert sorted(knowing) == ["delivery.py", "replicas.py"]
