"""Judgements of a healthy script's saved evidence, altered in one way each."""

import math

import pytest

from harness.evidence.run import Run
from harness.instruments.gradients import Gradients
from harness.instruments.replay import Difference, Replayed
from harness.instruments.samples import Samples
from harness.instruments.weights import Weights
from harness.judging.base import HEADLINE_WIDTH


@pytest.fixture
def runs(healthy):
    return healthy.load()


def replayed(runs, copy, step):
    return runs["copies"].ranks[copy].steps[step - 1][Replayed]


def test_every_check_passes_on_the_evidence_as_it_was_saved(runs):
    statuses = {name: runs.judge(name).status for name in runs.job.checks}
    with_nothing_to_judge = dict.fromkeys(("randomness", "evaluation", "files", "resume"), "skip")
    assert statuses == dict.fromkeys(runs.job.checks, "pass") | with_nothing_to_judge


def test_headlines_of_passes_fit_a_terminal(runs):
    headlines = [runs.judge(name).message.partition("\n")[0] for name in runs.job.checks]
    assert [headline for headline in headlines if not 0 < len(headline) <= HEADLINE_WIDTH] == []


def test_evidence_survives_saving_whole(runs, tmp_path):
    run = runs["training"]
    run.ranks[0].steps[0][Gradients].norms["0.bias"] = math.inf
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run


@pytest.mark.parametrize(("check", "kind"), [("replicas", Weights), ("finite", Gradients), ("data", Samples)])
def test_a_record_that_is_missing_is_no_pass(runs, check, kind):
    del runs["training"].ranks[1].steps[3].records[kind.filed_as()]
    assert runs.judge(check).reason == "not_recorded"


def test_one_weight_that_differs_names_its_rank_and_step(runs):
    runs["training"].ranks[2].steps[4][Weights].parameters["2.bias"] ^= 1
    finding = runs.judge("replicas").findings[0]
    assert (finding.rank, finding.step, finding.tensor) == (2, 5, "2.bias")


def test_gradient_that_differs_fails_only_if_the_copies_reproduced_their_ranks(runs):
    replayed(runs, 1, 3).ranks[1].gradients["0.weight"] = Difference(error=1e-4, reference=1, own=1)
    finding = runs.judge("parity").findings[0]
    assert (finding.code, finding.rank, finding.step) == ("gradient_differs", 1, 3)
    replayed(runs, 2, 3).passes[0].residual = 0.01
    assert runs.judge("parity").status == "unverified"


def test_gradient_that_one_rank_could_not_compare_is_no_pass(runs):
    comparison = replayed(runs, 1, 2).ranks[1]
    del comparison.gradients["0.bias"]
    comparison.uncompared.append("0.bias")
    assert runs.judge("parity").reason == "other_tensors"


def test_copies_that_stopped_early_are_no_pass_and_the_rerun_stops_there(runs):
    del runs["copies"].ranks[1].steps[5:]
    runs["copies"].ranks[0].ended.how = "stopped"
    judgement = runs.judge("parity")
    assert (judgement.reason, judgement.retry) == ("no_reference", ("--set", "workload.steps=5"))
