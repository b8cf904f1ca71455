"""NVIDIA's own Python bindings, over a stand-in for the driver's library."""

from pathlib import Path

import pytest

from kvhome.errors import UserError
from kvhome_workers.agent.energy import EnergyShares, open_meter
from kvhome_workers.agent.engine import Reading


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
            shares.add(meter.joules(), Reading(prefill_tokens=driver.millijoules[0]))
        assert shares.joules_per_prefill_token == 0.001
        driver.millijoules[0] = None
        shares.add(meter.joules(), Reading(prefill_tokens=2000))
    assert shares.joules_per_prefill_token == shares.joules_per_output_token == 0


def test_shares_add_up_to_the_energy_spent_at_work_and_leave_idle_time_out():
    shares = EnergyShares()
    shares.add(1000, Reading())
    shares.add(1100, Reading())
    shares.add(1500, Reading(running_requests=1))  # a long prefill is counted when it ends
    shares.add(1700, Reading(prefill_tokens=1000, output_tokens=40))
    shares.add(1800, Reading(prefill_tokens=1000, output_tokens=40))
    shares.add(1900, Reading(running_requests=1))  # a restart
    assert (shares.joules_per_prefill_token, shares.joules_per_output_token) == (0.5, 2.5)


def test_vllms_recorded_metrics_give_the_tokens_that_it_computed():
    reading = Reading.parse(Path(__file__).with_name("recorded_metrics.txt").read_bytes())
    assert reading[1:] == (9465, 221, 0)  # 9465 is also its own `local_compute`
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
    assert Reading.parse(metrics) == (0, 100_100, 70, 2)
