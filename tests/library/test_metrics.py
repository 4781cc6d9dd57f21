import math
from statistics import fmean

import pytest
import torch

from harness.metrics import MetricLog, sync_reduce

REDUCED = {
    "numbers": [10, 2.5, 2.5, 1, 4],
    "huge": 2**72 + 6,
    "mixed_numbers": True,
    "mixed_tensors": [4, 4],
    "int8_sum": ["int64", [400, -400]],
    "int64_sum": ["int64", [2**62 + 6]],
    "int_mean": ["float64", [1.5, -1.5]],
    "bool_max": ["bool", [True, False]],
    "half_mean": ["float16", [60000, 60000]],
    "half_sum": ["float32", [240000, 240000]],
    "half_scalar_sum": ["float32", 240000],
    "strided": [[6, 14], [18, 26]],
    "transposed": [[0, 4], [8, 12]],
    "empty": ["float32", []],
    "nan": ["[nan, nan, nan, nan, 0.0]", "[nan, nan, nan, nan, 3.0]"],
    "nan_number": "nan",
    "detached": True,
    "inputs_kept": True,
    "inference": [4, 4],
}


def test_every_rank_gets_what_arithmetic_gives(ranks):
    assert ranks("reductions") == [REDUCED] * 4


def test_unlike_reductions_raise_and_leave_the_group_usable(ranks):
    results = ranks("unlike_reductions")
    for result in results:
        assert "ranks 0, 1, 3: sum of shape (2,); rank 2: sum of shape (3,)" in result["shape"]
        assert "rank 1: max" in result["op"]
    assert [result["outsider"] and result["outsider"][:13] for result in results[1:3]] == [None, "Rank 2 is not"]
    assert [result["afterwards"] for result in results] == [1, 1, 5, 5]


def test_without_a_group_the_value_comes_back_but_bad_input_does_not():
    value = torch.ones(2)
    assert sync_reduce(value, "mean") is value
    with pytest.raises(ValueError, match="op must be one of sum, mean, avg, min, max, not 'median'"):
        sync_reduce(1, "median")
    with pytest.raises(TypeError, match="not list"):
        sync_reduce([1])


@pytest.mark.parametrize("epoch", [0, 1])
def test_uneven_ranks_get_one_processes_results(ranks, epoch):
    results = [epochs[epoch] for epochs in ranks("uneven_epochs")]
    samples = [sample for result in results for sample in result["samples"]]
    for rank, result in enumerate(results):
        expected = {"epoch_loss": fmean(samples), "count": 30, "peak": max(samples), f"own_{rank}": rank}
        assert result["epoch"] == pytest.approx(expected, rel=1e-14)
        assert len(result["steps"]) == rank + 1
        for step, metrics in enumerate(result["steps"]):
            batches = [other["samples"][step * size :][:size] for size, other in enumerate(results, 1)]
            step_mean = fmean(sample for batch in batches for sample in batch)
            assert metrics == pytest.approx({"step_loss": step_mean}, rel=1e-14)


def test_subgroups_empty_ranks_and_graphs(ranks):
    shared = {"sparse": 2, "graph": 3, "gradient": 0.5}
    assert ranks("groups_and_graphs") == [
        {**shared, "pair": 0.5, "local": 5},
        {**shared, "pair": 0.5},
        {**shared, "pair": 2.5, "pair_alone": 2.5},
        {**shared, "pair": 2.5, "pair_alone": 2.5},
    ]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("typo", "'los' is synced by rank 3 but not by ranks 0, 1, 2"),
        ("nothing", "in this epoch: 'loss' is synced by rank 0 but not by ranks 1, 2, 3"),
        ("unsynced", "but not by rank 1."),
        ("options", "rank 2: on_step=False, on_epoch=True, reduce_fx=mean, op=sum"),
        ("step", "in this step: 'loss' is synced by rank 0 but not by ranks 1, 2, 3"),
        ("while_waiting", "in this step: 'loss' is synced by rank 0 but not by rank 1."),
    ],
)
def test_ranks_that_log_differently_all_get_an_error(ranks, fault, message):
    for result in ranks("disagreements"):
        assert message in result[fault]
        assert result["afterwards"] == 4


def test_keys_and_views():
    log = MetricLog()
    for value in (1, 3):
        log.log("both", value, on_step=True, prog_bar=True)
        log.log("step", value, on_step=True, on_epoch=False)
        log.log("epoch", value, prog_bar=True, logger=False)
        assert log.end_step() == {"step_both": value, "step": value}
    assert log.end_epoch() == {"epoch_both": 2, "epoch": 2}
    assert log.prog_bar_metrics == {"step_both": 3, "epoch_both": 2, "epoch": 2}
    assert log.logger_metrics == {"step_both": 3, "step": 3, "epoch_both": 2}
    assert log.end_step() == log.end_epoch() == {}


@pytest.mark.parametrize(
    ("reduce_fx", "expected"), [("avg", 5), (torch.sum, 12), (min, 1), ("max", 8), (torch.median, 3)]
)
def test_reduce_fx_and_weights(reduce_fx, expected):
    log = MetricLog()
    for value, weight in [(1, 1), (math.nan, 0), (8, torch.tensor(2)), (3, 1), (100, 0)]:
        log.log("x", value, reduce_fx=reduce_fx, weight=weight, sync=True)
    assert log.end_epoch() == {"x": expected}


def test_values_are_copied_widened_and_detached_unless_asked():
    log = MetricLog()
    leaf = torch.tensor(2.0, requires_grad=True)
    reused = torch.tensor([60000.0], dtype=torch.float64)
    for _ in range(2):
        log.log("detached", leaf * 3)
        log.log("kept", leaf * 3, keep_graph=True)
        log.log("half", torch.tensor(60000.0).half(), reduce_fx="sum")
        log.log("reused", reused, reduce_fx="max")
        reused.zero_()
    metrics = log.end_epoch()
    assert metrics == {"detached": 6, "kept": 6, "half": 120000, "reused": 60000}
    assert not metrics["detached"].requires_grad
    assert torch.autograd.grad(metrics["kept"], leaf) == (3,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": torch.ones(2)}, r"shape \(2,\)"),
        ({"value": "1"}, "must be a number or a tensor"),
        ({"name": 1}, "must be a string"),
        ({"weight": -1}, "at least 0"),
        ({"weight": math.nan}, "must be finite"),
        ({"on_step": False, "on_epoch": False}, "never be reported"),
        ({"reduce_fx": "median"}, "reduce_fx must be one of"),
        ({"reduce_fx": "max"}, "another reduce_fx earlier"),
        ({"name": "step_loss", "on_epoch": False}, "both be reported as 'step_loss'"),
        ({"sync": True}, "cannot be synced by a local log"),
    ],
)
def test_a_refused_value_changes_nothing(arguments, message):
    log = MetricLog(local=True)
    log.log("loss", 1, on_step=True)
    with pytest.raises((TypeError, ValueError), match=message):
        log.log(**{"name": "loss", "value": 9, "on_step": True, **arguments})
    assert (log.end_step(), log.end_epoch()) == ({"step_loss": 1}, {"epoch_loss": 1})
