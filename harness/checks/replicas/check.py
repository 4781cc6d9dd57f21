"""`replicas`: ranks that should hold the same parameters, and buffers that training reads, do so bit for bit."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, groupby

from pydantic import Field

from harness import wording
from harness.checks.replicas import parts, untrained
from harness.checks.replicas.records import RecordUntrainedModels
from harness.evidence.run import RankEvidence, Run
from harness.evidence.training import Step
from harness.instruments.gradients import Gradients
from harness.instruments.layout import Joins, Layout
from harness.instruments.weights import FinalWeights, Weights
from harness.judging.base import Definition, Judging, Runs, failed, passed, records, skipped, unverified
from harness.judging.ranks import (
    data_ranks,
    group_ranks_by,
    minority,
    model_signature,
    stages_of,
    tensors_of,
    undeclared_model_parallelism,
    unused_tensors,
)
from harness.judging.split import find_split
from harness.judging.training import ONE_PROCESS_HINT, get_training_run, require_training
from harness.results.verdict import ChartSpec, Finding
from harness.scenario.job import Job
from harness.scenario.options import OneOrMany, Options

ReplicaGroups = dict[tuple[int, ...], list[str]]  # ranks -> the tensors that they should agree on
Differences = dict[str, list[list[int]]]  # tensor -> its ranks, grouped by what they hold


class ReplicasOptions(Options):
    ignore: OneOrMany[str] = Field([], description="Names of tensors that may differ; * and ? are wildcards.")


def judge(job: Job, options: ReplicasOptions, runs: Runs) -> Judging:
    if job.world_size == 1:
        return skipped("one_rank", "a single rank has no replica to compare with")
    whole = get_training_run(runs, runs.main)
    by_hand = find_split(job, runs, whole)
    whole = parts.with_gathered_weights(by_hand.applied_to(whole))
    run = _in_step(whole)
    names = {name for rank in run.ranks for step in rank.steps for name in step[Weights].new}
    is_ignored = partial(_is_ignored, options.ignore)
    ignored = set(filter(is_ignored, names))
    unused = {name for rank in run.ranks for name in unused_tensors(rank)}  # those are for `updates` to report
    names -= unused
    replicas = _replica_groups(run, ignored | unused, job.model_parallel_size)
    last = sorted(len(rank.steps) for rank in run.ranks)[-2]
    differences = [_differences(run, replicas, number) for number in range(last + 1)]
    _drop_resynchronized(run, differences)
    averaged = run.ranks[0][Layout].averaged_after if run.ranks[0].steps else None
    if averaged is not None:
        differences = [found if number in (0, *averaged) else {} for number, found in enumerate(differences)]
    differs = {rank.rank: [False] * (min(len(rank.steps), last) + 1) for rank in run.ranks}
    for number, split in enumerate(differences):
        for rank in _suspects(split):
            differs[rank][number] = True
    series = {rank: {"differs": row} for rank, row in differs.items()}

    failures = _divergences(run, differences) or (
        [finding] if replicas and (finding := _uneven_steps(run, replicas)) else []
    )
    if (
        any(differences)
        and not by_hand
        and (model_parallel := undeclared_model_parallelism(job, run))
        and (differences[0] or _have_one_loss(run))
    ):
        raise model_parallel
    if any(differences) and not by_hand.is_confirmed and by_hand:
        message = (
            f"{wording.listing(next(filter(None, differences)))} started out equal and then differed, and without one "
            "process the harness cannot tell parts of the model from replicas"
        )
        return unverified("model_parallel", message, ONE_PROCESS_HINT)
    failures += filter(None, [parts.copies(run, by_hand) if by_hand.is_confirmed else None])
    for finding in failures:
        yield failed([finding], rank_series=series)
    for finding in untrained.examine(job, runs, run, is_ignored):
        failures.append(finding)
        yield failed([finding], rank_series=series)
    require_training(run)
    if failures:
        return failed(failures, rank_series=series)
    compared = {name for shared in replicas.values() for name in shared}
    infos = [tensors_of(rank) for rank in run.ranks]
    whole_tensors = {name for held in infos for name, info in held.items() if not info.sharded}
    is_split = by_hand.parts or job.model_parallel_size > 1 or len(data_ranks(run)) < job.world_size
    if (alone := sorted(whole_tensors - compared - ignored - unused)) and not is_split:
        if model_parallel := undeclared_model_parallelism(job, run):
            raise model_parallel
        message = f"the ranks hold different models, so {wording.listing(alone)} had no replica to be compared with"
        hint = (
            "If they are parts of one model, set model_parallel_size. If they are a rank's own, list them under"
            " `ignore`."
        )
        return unverified("other_models", message, hint)
    if not compared:
        if ignored:
            return unverified("all_ignored", "`ignore` matches every replicated parameter", "Narrow its patterns.")
        return skipped("sharded", "every parameter is sharded, so no rank holds a replica")
    if not any(step.collectives for rank in run.ranks for step in rank.steps):
        message = "the replicas agree, but no collective ran during training, so each rank computed the same by itself"
        return unverified(
            "no_communication", message, "Are the gradients reduced, and does each rank get its own data?"
        )
    sharded = names - compared - ignored
    return passed(
        f"{wording.count(len(compared), 'tensor')} stayed identical on {job.world_size} ranks for "
        f"{wording.count(last, 'step')}"
        if averaged is None
        else f"the ranks agreed at the start and after {wording.count(len(averaged), 'averaging')}",
        "The ranks were compared bit for bit after each step."
        if averaged is None
        else "Between the averagings of the weights, the ranks train apart on purpose and were not compared.",
        untrained.coverage(run, is_ignored),
        f"`ignore` left out {wording.count(len(ignored), 'tensor')}." if ignored else "",
        f"The check left out {wording.count(len(sharded), 'sharded tensor')}." if sharded else "",
        "Steps that only some ranks took under join() were left out." if run is not whole else "",
        metrics={"steps": last, "tensors": len(compared)},
        rank_series=series,
    )


def _have_one_loss(run: Run) -> bool:
    """Whether the first two ranks have the same loss in the first step, as the parts of one model do."""
    return len({rank.steps[0].loss for rank in run.ranks[:2]}) == 1


def _is_ignored(patterns: Sequence[str], name: str) -> bool:
    return any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)


def _replica_groups(run: Run, ignored: set[str], model_parallel_size: int) -> ReplicaGroups:
    """Returns each group of ranks that should hold equal tensors, with those tensors' names.

    Ranks hold replicas of a tensor if they have the same name, shard and pipeline stages for it. If its initial values
    differ, the name may stand for different parts of a model, as `layers.0.weight` does in a pipeline that is built by
    hand. Only ranks with the same process groups, model-parallel position and model are then compared.
    """
    holders: dict[tuple[str, str, tuple[int, ...]], list[int]] = defaultdict(list)
    infos = [tensors_of(rank) for rank in run.ranks]
    initial = [
        {name: digest for step in rank.steps for name, digest in step[Weights].initial.items()} for rank in run.ranks
    ]
    # DistributedDataParallel promises replicas, whatever else a rank holds.
    models = [0 if rank.steps and rank[Layout].ddp else model_signature(rank) for rank in run.ranks]
    for rank, held in enumerate(infos):
        for name, info in held.items():
            if name not in ignored:
                holders[name, info.shard, stages_of(run.ranks[rank])].append(rank)
    replicas: ReplicaGroups = defaultdict(list)
    for (name, *_), ranks in holders.items():
        groups = [ranks]
        # What never was the same may be one name for different parts of a model, as in pipeline stages.
        if len({initial[rank][name] for rank in ranks}) > 1:
            groups = group_ranks_by(
                (rank, (*(run.ranks[rank][Layout].groups.get(name, ())), rank % model_parallel_size, models[rank]))
                for rank in ranks
            )
        for group in groups:
            if len(group) > 1:
                replicas[tuple(group)].append(name)
    return replicas


def _in_step(run: Run) -> Run:
    """Returns the run with only the steps that all ranks took. Under DDP's join(), some go on after others end."""
    if not any(rank.steps and rank[Layout].ddp_join for rank in run.ranks):
        return run
    blocks = [[list(steps) for _, steps in groupby(rank.steps, lambda step: step[Joins].ended)] for rank in run.ranks]
    common = [steps for block in zip(*blocks, strict=False) for steps in zip(*block, strict=False)]
    return replace(run, ranks=[replace(rank, steps=[steps[rank.rank] for steps in common]) for rank in run.ranks])


def _differences(run: Run, replicas: ReplicaGroups, number: int) -> Differences:
    """Returns the tensors whose replicas differ after this step, where step 0 stands for the initial weights."""
    held = {
        rank.rank: rank.steps[number - 1][Weights].parameters if number else rank.steps[0][Weights].initial
        for rank in run.ranks
        if len(rank.steps) >= max(number, 1)
    }
    return _disagreements(replicas, held)


def _disagreements(replicas: ReplicaGroups, held: Mapping[int, Mapping[str, int]]) -> Differences:
    differences: Differences = {}
    for ranks, names in replicas.items():
        present = [rank for rank in ranks if rank in held]
        if all(held[rank] == held[present[0]] for rank in present):
            continue
        for name in names:
            groups = group_ranks_by((rank, held[rank][name]) for rank in present if name in held[rank])
            if len(groups) > 1:
                differences.setdefault(name, groups)
    return differences


def _drop_resynchronized(run: Run, differences: list[Differences]) -> None:
    """Removes from `differences` the differences that are gone before the next step uses the weights.

    For example, in a hand-written ZeRO each rank updates its share of the weights, and then broadcasts it. No step
    follows the last one, so a difference there is removed if that tensor was resynchronized before.
    """
    resynchronized: set[str] = set()
    for number, split in enumerate(differences[1:], start=1):
        for name, groups in list(split.items()):
            steps = [run.ranks[rank].steps for group in groups for rank in group]
            if all(len(own) > number for own in steps):
                settled = {
                    own[number][Weights].settled.get(name, own[number - 1][Weights].parameters[name]) for own in steps
                }
                if len(settled) == 1:
                    resynchronized.add(name)
                    del split[name]
            elif name in resynchronized:
                del split[name]


def _suspects(split: Differences) -> set[int]:
    """Returns the ranks outside the majority for any tensor, or all its ranks where there is no majority."""
    return {rank for groups in split.values() for rank in minority(groups) or chain.from_iterable(groups)}


def _divergences(run: Run, differences: list[Differences]) -> list[Finding]:
    """Returns a finding for the tensors that differ from the start, and one for the first that diverge in training."""
    later = ({name: groups for name, groups in split.items() if name not in differences[0]} for split in differences)
    first = next(((number, split) for number, split in enumerate(later) if split), None)
    return [_divergence(run, *found) for found in ((0, differences[0]), first) if found and found[1]]


def _divergence(run: Run, number: int, split: Differences) -> Finding:
    names = list(split)
    groups = split[names[0]]
    involved = sorted(rank for group in groups for rank in group)
    odd = minority(groups)
    ranks = [run.ranks[rank] for rank in involved]
    step = number and max(rank.steps[number - 1].number for rank in ranks)
    when = f"from step {step}" if step else "before the first step"
    if odd:
        who = f"{wording.ranks(odd)} {'differs' if len(odd) == 1 else 'differ'} from the other {len(groups[0])} ranks"
    else:
        who = f"{wording.ranks(involved)} differ"
    return Finding(
        code="replicas_differ" if number else "initial_weights_differ",
        message=f"{who} {when}, in {wording.listing(names)}",
        rank=odd[0] if len(odd) == 1 else None,
        ranks=odd or involved,
        step=step,
        tensor=names[0],
        hint=_cause(ranks, number, names),
        look_at=_kinds_of_line(ranks, number, names) if number else None,
    )


def _uneven_steps(run: Run, replicas: ReplicaGroups) -> Finding | None:
    """Returns a finding if the ranks took different numbers of steps, unless they use join() or end up equal."""
    groups = group_ranks_by((rank.rank, len(rank.steps)) for rank in run.ranks)
    finals = {rank.rank: rank[FinalWeights].parameters if rank.has(FinalWeights) else {} for rank in run.ranks}
    ends_agree = all(finals.values()) and not _disagreements(replicas, finals)
    if (
        not run.complete
        or len(groups) == 1
        or ends_agree
        or any(rank.steps and rank[Layout].ddp_join for rank in run.ranks)
    ):
        return None
    fewest, most = (pick(run.ranks, key=lambda rank: len(rank.steps)) for pick in (min, max))
    odd = minority(groups)
    return Finding(
        code="step_counts_differ",
        message=f"rank {fewest.rank} took {wording.count(len(fewest.steps), 'step')} "
        f"while rank {most.rank} took {len(most.steps)}",
        rank=odd[0] if len(odd) == 1 else None,
        ranks=odd or [rank.rank for rank in run.ranks],
        step=len(fewest.steps) + 1,
        hint="Does a rank skip optimizer.step(), or stop, on a condition that only it can see?",
    )


def _cause(ranks: Sequence[RankEvidence], number: int, names: list[str]) -> str:
    """Returns the hint for replicas that first differ after step `number`: the most likely cause, and what to do.

    It names the first input of the update that differs: the initial weights, the learning rate, the number of backward
    passes, or the gradients. For example, if the learning rates and the gradients' norms all agree, only the
    optimizer's state or another write to the weights is left.
    """
    is_new = number > 1 and any(name in rank.steps[number - 1][Weights].initial for rank in ranks for name in names)
    starts = {rank.steps[max(number, 1) - 1][Weights].initial.get(names[0]) for rank in ranks}
    if (is_new or not number) and len(starts) > 1:
        if ranks[0][Layout].ddp and len({tuple(rank.steps[0][Weights].new) for rank in ranks}) > 1:
            return (
                "The ranks register their parameters in different orders, and DistributedDataParallel pairs them by "
                "position.\nBuild the model in one order on every rank: sort any set of names that it iterates over."
            )
        return (
            "They were initialised differently. Seed every rank alike before building the model, or broadcast "
            "rank 0's weights.\nIf they are meant to differ, list them under `ignore`; "
            "if they are parts of one model, set model_parallel_size."
        )
    steps = {rank.rank: rank.steps[number - 1] for rank in ranks}
    if len(rates := group_ranks_by((rank, tuple(step.learning_rates)) for rank, step in steps.items())) > 1:
        seen = [f"{wording.listing(steps[group[0]].learning_rates)} on rank {group[0]}" for group in rates[:2]]
        return (
            f"Their learning rates differ: {' but '.join(seen)}.\n"
            "Does every rank call scheduler.step()? Does the schedule depend on a rank's own data?"
        )
    busiest = max(steps, key=lambda rank: steps[rank].collectives)
    if any(
        step.collectives < steps[busiest].collectives and step.backward_passes < steps[busiest].backward_passes
        for step in steps.values()
    ):
        return (
            f"Rank {busiest} ran more backward passes than the others before this step.\n"
            "Did it skip optimizer.step() on a condition that only it could see?"
        )
    norms = [[step[Gradients].norms.get(name, 0.0) for step in steps.values()] for name in names]
    if any(step[Joins].ended for step in steps.values()):
        return (
            "This follows a join(), which shares the weights but not the optimizer's state.\n"
            "Does the optimizer keep momentum, or does something write to the weights between epochs?"
        )
    if all(math.isclose(norm, row[0], rel_tol=1e-5) for row in norms for norm in row):
        return (
            "Their gradients and learning rates agree.\n"
            "Does the optimizer's state differ, or does something else write to the weights? If not, test the memory."
        )
    return _why_gradients_differ(ranks, list(steps.values()), names)


def _why_gradients_differ(ranks: Sequence[RankEvidence], steps: list[Step], names: list[str]) -> str:
    """Returns a hint on why the gradients were not reduced.

    A parameter that DDP does not know, such as a head that was replaced after wrapping, is named first. Under DDP, a
    step without any collective points to no_sync(), or to a call of `model.module`.
    """
    layout = ranks[0][Layout]
    unreduced = "Their gradients already differ, and no collective reduced them.\n"
    for listed, question in (
        (layout.added_after_wrap, "Was {} added or replaced after the model was wrapped in DistributedDataParallel?"),
        (layout.frozen_at_wrap, "{} was frozen when DistributedDataParallel wrapped the model. Wrap it again."),
        (layout.never_wrapped, "{} is outside the module that DistributedDataParallel wraps."),
    ):
        if name := next((name for name in names if name in listed), None):
            return unreduced + question.format(f"`{_layer_of(name)}`")
    if layout.ddp and not any(step.collectives for step in steps):
        if any(step.ddp_synced is False for step in steps):
            return unreduced + "Every backward pass of this step ran under no_sync(); the last one must not."
        return unreduced + "The forward pass bypassed DistributedDataParallel. Call the wrapper, not its .module."
    if not any(step.collectives for step in steps):
        return unreduced + "Wrap the model in DistributedDataParallel, or all-reduce the gradients."
    return (
        "Their gradients already differ, although a collective ran.\n"
        "Is every gradient reduced, is each asynchronous call waited for, and does nothing change them afterwards?"
    )


def _kinds_of_line(ranks: Sequence[RankEvidence], number: int, names: list[str]) -> tuple[str, ...]:
    """Returns where to look for the cause that `_cause` gives."""
    layout, steps = ranks[0][Layout], [rank.steps[number - 1] for rank in ranks]
    if len({tuple(step.learning_rates) for step in steps}) > 1:
        return "schedule", "step"
    if late := [name for name in names if name in (*layout.added_after_wrap, *layout.never_wrapped)]:
        return f"tensor {late[0]}", "wrap"
    if set(names) & set(layout.frozen_at_wrap):
        return "unfreezing", "wrap"
    if len({step.backward_passes for step in steps}) > 1 or len({repr(step[Gradients].norms) for step in steps}) == 1:
        return ("step",)
    if not any(step.collectives for step in steps):
        return ("forward",) if layout.ddp else ("backward",)
    return "reduction", "tensor", "backward"


def _layer_of(name: str) -> str:
    """Returns the name of the parameter's layer, or its own name if the layer has only a number, as in a Sequential."""
    layer = name.rpartition(".")[0]
    return name if not layer or layer.isdigit() else layer


CHECK = Definition(
    "replicas",
    ReplicasOptions,
    judge,
    records(RecordUntrainedModels()),
    claim="replicas hold the same parameters after every step",
    position=60,
    default_for=("script", "built_in"),
    also_judges=("short epochs", "whole run", "second run"),
    amounts=("steps",),
    chart=ChartSpec(kind="flags", title="Where the ranks' weights differ", labels={"differs": "differs"}),
)
