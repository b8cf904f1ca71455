"""NVIDIA's own Python bindings, over a stand-in for the driver's library."""

from pathlib import Path

import pytest

from kvhome.engines.dialect import EngineMetrics, RankLoad
from kvhome.engines.metrics import parse_metrics
from kvhome.errors import UserError
from kvhome_workers.agent.energy import EnergyShares, computed_tokens, open_meter


@pytest.mark.parametrize(
    ("gpus", "joules"), [("all", 7.5), ("1", 6), ("0, 1,", 7.5), ("GPU-0", 1.5), ("0,GPU-0", 1.5)]
)
def test_meter_adds_up_the_named_gpus_once_each(driver, gpus, joules):
    driver.millijoules = [1500, 6000]
    with open_meter(gpus) as meter:
        assert meter.joules() == joules


@pytest.mark.parametrize(
    ("millijoules", "gpus", "cause"),
    [([None], "all", "Not Supported"), ([1], "3", "Invalid Argument"), ([], "all", "finds no GPU")],
)
def test_gpu_that_cannot_be_read_is_refused_at_the_start(driver, millijoules, gpus, cause):
    driver.millijoules = millijoules
    with pytest.raises(UserError, match=cause), open_meter(gpus):
        pass


def test_gpu_that_stops_answering_shows_no_energy(driver):
    shares = EnergyShares()
    with open_meter("all") as meter:
        for driver.millijoules[0] in (0, 1000):
            shares.add(meter.joules(), EngineMetrics(prompt_tokens=driver.millijoules[0]))
        assert shares.joules_per_prefill_token == 0.001
        driver.millijoules[0] = None
        shares.add(meter.joules(), EngineMetrics(prompt_tokens=2000))
    assert shares.joules_per_prefill_token == shares.joules_per_output_token == 0


def test_shares_add_up_to_the_energy_spent_at_work_and_leave_idle_time_out():
    shares = EnergyShares()
    shares.add(1000, EngineMetrics())
    shares.add(1100, EngineMetrics())
    shares.add(
        1500, EngineMetrics(ranks={0: RankLoad(1)})
    )  # a long prefill is counted when it ends
    shares.add(1700, EngineMetrics(prompt_tokens=1000, output_tokens=40))
    shares.add(1800, EngineMetrics(prompt_tokens=1000, output_tokens=40))
    shares.add(1900, EngineMetrics(ranks={0: RankLoad(1)}))  # a restart
    assert (shares.joules_per_prefill_token, shares.joules_per_output_token) == (0.5, 2.5)


def test_vllms_recorded_metrics_give_the_tokens_that_it_computed():
    reading = parse_metrics(Path(__file__).with_name("recorded_metrics.txt").read_bytes())
    assert computed_tokens(reading) == 9465  # which is also its own `local_compute`
    assert (reading.output_tokens, reading.ranks) == (221, {0: RankLoad(0)})
    assert reading.started_at > 1e9


def test_sglangs_metrics_are_summed_over_their_labels():
    metrics = b"""\
sglang:prompt_tokens_total{is_streaming="true",model_name="m"} 1e+06
sglang:prompt_tokens_total{is_streaming="false",model_name="m"} 500.0
sglang:cached_tokens_total{cache_source="device",model_name="m"} 900000.0
sglang:cached_tokens_total{cache_source="host",model_name="m"} 400.0
sglang:generation_tokens_total{is_streaming="true",model_name="m"} 70.0
sglang:num_running_reqs{model_name="m",tp_rank="0"} 2.0
"""
    reading = parse_metrics(metrics)
    assert (computed_tokens(reading), reading.output_tokens) == (100_100, 70)
    assert (reading.started_at, reading.ranks) == (0, {0: RankLoad(2)})
