import itertools
import math
import random
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.throughput import Throughput, ThroughputMonitor


def updates(steps):
    """Cumulative updates from each step's (seconds, batches, samples a batch, items a sample, flops)."""
    time = batches = samples = lengths = 0
    for seconds, count, size, items, flops in steps:
        time, batches = time + seconds, batches + count
        samples, lengths = samples + count * size, lengths + count * size * items
        yield {"time": time, "batches": batches, "samples": samples, "lengths": lengths, "flops": flops}


def test_a_worked_example():
    throughput = Throughput(available_flops=100, world_size=2, window_size=3, separator="|")
    assert throughput.compute() == {"time": 0, "batches": 0, "samples": 0}
    for update in updates([(9, 1, 4, 2, 999), (1, 1, 4, 2, 10), (3, 1, 4, 2, 30)]):
        assert not any("per_sec" in key for key in throughput.compute())
        throughput.update(**update)
    rates = {"batches_per_sec": 0.5, "samples_per_sec": 2, "items_per_sec": 4, "flops_per_sec": 10}
    assert throughput.compute() == {
        "time": 13,
        "batches": 3,
        "samples": 12,
        "lengths": 24,
        "device|mfu": 0.1,
        **{f"device|{name}": rate for name, rate in rates.items()},
        **{name: 2 * rate for name, rate in rates.items()},
    }
    throughput.reset()
    throughput.update(time=1, batches=1, samples=1)
    assert throughput.compute() == {"time": 1, "batches": 1, "samples": 1}


@pytest.mark.slow
def test_numbers_equal_lightning_fabrics():
    fabric = pytest.importorskip("lightning.fabric.utilities.throughput")
    rng = random.Random(0)
    for peak, world, window, left_out in itertools.product((None, 1e9), (1, 3), (2, 5), (None, "lengths", "flops")):
        ours, theirs = Throughput(peak, world, window), fabric.Throughput(peak, world, window)
        for update in updates((rng.random(), *(rng.randint(1, 99) for _ in range(4))) for _ in range(9)):
            update.pop(left_out, None)
            ours.update(**update)
            theirs.update(**update)
            assert ours.compute() == pytest.approx(theirs.compute(), rel=1e-14)


counts = st.integers(1, 1000)
histories = st.lists(st.tuples(st.floats(0.001, 100), counts, counts, counts, counts), min_size=5, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(steps=histories, world=st.integers(2, 64), window=st.integers(2, 5))
def test_properties(steps, world, window):
    history = list(updates(steps))
    whole, recent = Throughput(1e6, world, window), Throughput(1e6, world, window)
    for update in history:
        whole.update(**update)
        with pytest.raises(ValueError, match=r"lengths to increase|greater or equal than samples"):
            whole.update(**{**update, **{name: update[name] + 1 for name in ("time", "batches", "samples")}})
    for update in history[-window:]:
        recent.update(**update)

    metrics = whole.compute()
    assert metrics == recent.compute()  # only the window counts, and refusals leave no trace
    per_step = [count / seconds for seconds, count, *_ in steps[1 - window :]]
    assert min(per_step) * (1 - 1e-9) <= metrics["device/batches_per_sec"] <= max(per_step) * (1 + 1e-9)
    assert metrics["batches_per_sec"] <= metrics["samples_per_sec"] <= metrics["items_per_sec"]
    assert metrics["device/mfu"] == metrics["device/flops_per_sec"] / 1e6
    for name in ("batches", "samples", "items", "flops"):
        assert metrics[f"{name}_per_sec"] == world * metrics[f"device/{name}_per_sec"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"time": 1}, ValueError, "time to increase"),
        ({"batches": 1}, ValueError, "batches to increase"),
        ({"samples": 4}, ValueError, "samples to increase"),
        ({"lengths": 8}, ValueError, "lengths to increase"),
        ({"batches": 9}, ValueError, r"samples \(8\) to be greater or equal than batches \(9\)"),
        ({"samples": 17}, ValueError, r"lengths \(16\) to be greater or equal than samples \(17\)"),
        ({"time": math.nan}, ValueError, "time to be finite"),
        ({"flops": -1}, ValueError, "0 or more"),
        ({"samples": "8"}, TypeError, "samples to be a number"),
        ({"lengths": None}, RuntimeError, "only some updates"),
    ],
)
def test_a_refused_update_changes_nothing(change, error, message):
    first, second = updates([(1, 1, 4, 2, 10)] * 2)
    throughput = Throughput(window_size=2)
    throughput.update(**first)
    with pytest.raises(error, match=message):
        throughput.update(**{**second, **change})
    throughput.update(**second)
    assert throughput.compute()["device/items_per_sec"] == 8


def test_a_counter_may_be_a_tensor_that_grows_in_place():
    throughput, samples = Throughput(window_size=2), torch.tensor(0)
    for step in (1, 2):
        samples += 4
        throughput.update(time=step, batches=step, samples=samples)
    assert throughput.compute()["device/samples_per_sec"] == 4


def test_flops_missing_from_the_window_give_no_rate():
    throughput = Throughput(window_size=2)
    for update in updates([(1, 1, 1, 1, flops) for flops in (5, 5, None)]):
        throughput.update(**update)
    assert "device/flops_per_sec" not in throughput.compute()


@pytest.mark.parametrize("options", [{"window_size": 1}, {"world_size": 0}, {"available_flops": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Throughput(**options)


def test_the_monitor_counts_steps_and_logs():
    logger = mock.Mock(spec=["log_metrics"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        monitor = ThroughputMonitor(logger, device="cpu")
    monitor.update(time=1, batches=1, samples=2)
    metrics = {"time": 1, "batches": 1, "samples": 2}
    assert [monitor.compute_and_log(step) for step in (None, None, 10, None)] == [metrics] * 4
    assert logger.log_metrics.mock_calls == [mock.call(metrics=metrics, step=step) for step in (0, 1, 10, 11)]
    assert monitor.step == 11
    with pytest.raises(TypeError, match="log_metrics"):
        ThroughputMonitor([print])


def test_the_monitor_finds_its_peak():
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_name=lambda _: "Tesla T4"):
        assert ThroughputMonitor().available_flops == 8.1e12
        assert ThroughputMonitor(dtype=torch.float16).available_flops == 65e12
        assert ThroughputMonitor(available_flops=5).available_flops == 5


def test_the_monitor_finds_its_world_and_logs_on_rank_zero(ranks):
    assert ranks("monitoring") == [{"total": 32, "logged": logged} for logged in (1, 0, 0, 0)]
