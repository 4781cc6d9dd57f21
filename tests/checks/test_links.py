import itertools
from types import SimpleNamespace

import pytest

from harness.checks.catalog import CHECKS
from harness.checks.links import pairs
from harness.checks.links.check import LinksOptions
from harness.evidence.run import Ended, RankEvidence, Run
from harness.judging import all_runs


@pytest.mark.parametrize("world_size", [2, 3, 4, 7, 64])
def test_every_pair_meets_once_and_no_rank_twice_in_a_round(world_size):
    rounds = list(pairs.rounds(world_size, 1))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(world_size), 2))
    assert all(len(set(itertools.chain(*of_round))) == 2 * len(of_round) for of_round in rounds)


@pytest.mark.parametrize(("world_size", "nodes"), [(72, 9), (4096, 512), (100, 100), (128, 1)])
def test_a_large_world_is_sampled_and_every_rank_takes_part(world_size, nodes):
    rounds, per_node = list(pairs.rounds(world_size, nodes)), world_size // nodes
    crossing = [pair for pair in itertools.chain(*rounds) if nodes == 1 or pair[0] // per_node != pair[1] // per_node]
    assert len(rounds) <= 32
    assert set(itertools.chain(*crossing)) == set(range(world_size))


def test_healthy_links_pass_and_fill_the_matrix(run):
    ran = run({"world_size": 4, "nodes": 2, "checks": ["links"]})
    assert "6 links carried the right values" in ran.passed("links")
    assert ran.ranks[1].checks[1].series["peer"] == [0, 2, 3]
    assert (ran.folder / "report.html").read_text().count(" to rank ") == 12


def test_a_slow_link_is_named(run):
    ran = run(
        {"world_size": 4, "checks": ["links"], "faults": [{"kind": "slow_link", "rank": 3, "peer": 1, "seconds": 0.05}]}
    )
    assert [(one.code, one.rank, one.ranks) for one in ran.job.check("links").findings] == [("slow_link", None, [1, 3])]
    assert ran.ranks[3].checks[1].series["slow"] == [False, True, False]


@pytest.mark.slow
def test_slow_links_on_every_rank_are_no_topology_on_gloo(run):
    faults = [{"kind": "slow_link", "rank": rank, "peer": rank + 1, "seconds": 0.05} for rank in (0, 2)]
    findings = run({"world_size": 4, "checks": ["links"], "faults": faults}).job.check("links").findings
    assert sorted((one.code, one.ranks) for one in findings) == [("slow_link", [0, 1]), ("slow_link", [2, 3])]


def test_a_floor_judges_the_only_link(run):
    assert run({"checks": [{"links": {"min_gb_per_sec": 1e6}}]}).finding("links").code == "below_floor"


@pytest.mark.parametrize(("when", "rank"), [("rank == 2 and source == 0", None), ("rank == 2", 2)])
def test_one_wrong_word_is_named(run, when, rank):
    plant = f"""
        import torch.distributed as dist
        real = dist.recv
        def recv(tensor, source):
            real(tensor, source)
            if len(tensor) > 1 and {when}:
                tensor[77] ^= 1
        dist.recv = recv
    """
    finding = run({"world_size": 3, "checks": ["links"]}, plant=plant).finding("links")
    assert (finding.code, finding.rank, "at index 77" in finding.message) == ("wrong_value", rank, True)


def judged(world_size, nodes, is_slow, again=None):
    """Judges made-up times: links between nodes take ten times as long, and slow ones ten times their kind."""
    per_node = world_size // nodes

    def get(spec):
        chosen = spec.program.options.get("pairs")
        ended = Ended(how="finished", settings={"transports": ["NET/IB"]})
        ranks = [RankEvidence(rank, rank // per_node, ended=ended) for rank in range(world_size)]
        for pair in chosen or itertools.chain(*pairs.rounds(world_size, nodes)):
            slow = (again or is_slow if chosen else is_slow)(*pair)
            seconds = [1e-3 * 10 ** (slow + (pair[0] // per_node != pair[1] // per_node))] * 2
            for one, other in (pair, pair[::-1]):
                ranks[one].observations.append(
                    {"kind": "timed", "peer": other, "latency": seconds, "transfer": seconds}
                )
                ranks[one].observations.append({"kind": "received", "peer": other, "difference": None})
        return Run(spec, ranks)

    job = SimpleNamespace(world_size=world_size, nodes=nodes, checks={"links": LinksOptions()}, accept=())
    runs = SimpleNamespace(get=get, job_env=SimpleNamespace(backend="nccl"))
    judgement = all_runs.judge(CHECKS["links"], job, runs)
    return judgement.status, [(finding.code, finding.ranks) for finding in judgement.findings]


@pytest.mark.parametrize(
    ("world_size", "nodes", "is_slow", "expected"),
    [
        (8, 2, lambda *pair: False, ("pass", [])),
        (8, 2, lambda *pair: pair == (1, 2), ("fail", [("slow_link", [1, 2])])),
        (8, 2, lambda *pair: pair == (1, 6), ("fail", [("slow_link", [1, 6])])),
        (3, 1, lambda *pair: 1 in pair, ("fail", [("slow_rank", [1])])),
        (8, 2, lambda *pair: 5 in pair, ("fail", [("slow_rank", [5])])),
        (6, 3, lambda one, other: one < 4 <= other, ("fail", [("slow_node", [4, 5])])),
        (256, 32, lambda one, other: one < 248 <= other, ("fail", [("slow_node", list(range(248, 256)))])),
        (4, 1, lambda *pair: pair not in ((0, 1), (2, 3)), ("pass", [("uneven_links", None)])),
    ],
)
def test_a_slow_link_is_told_from_a_slow_rank_a_slow_node_and_a_topology(world_size, nodes, is_slow, expected):
    assert judged(world_size, nodes, is_slow) == expected


def test_only_what_is_slow_again_counts():
    assert judged(4, 1, lambda *pair: 1 in pair, again=lambda *pair: pair == (1, 2)) == (
        "fail",
        [("slow_link", [1, 2])],
    )
    assert judged(4, 1, lambda *pair: 1 in pair, again=lambda *pair: False) == ("pass", [])


@pytest.mark.slow
def test_nodes_whose_transport_is_unknown_do_not_pass(run):
    env = {"HARNESS_PRELOAD": "planting,fake_gpus", "FAKE_GPUS": "2", "NCCL_DEBUG_FILE": "/dev/null"}
    ran = run({"backend": "nccl", "nodes": 2, "checks": [{"links": {"size": "1MiB"}}], "env": env})
    assert ran.unverified("links") == "unknown_transport"


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "exit_code"), [("InfiniBand", 1), ("Ethernet", 0)])
def test_sockets_beside_an_active_port_are_flagged(run, tmp_path, layer, exit_code):
    (port := tmp_path / "sys/class/infiniband/mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    (port / "link_layer").write_text(f"{layer}\n")
    env = {"HARNESS_PRELOAD": "planting,fake_gpus,fake_machine", "FAKE_GPUS": "2", "FAKE_ROOT": str(tmp_path)}
    scenario = {"backend": "nccl", "checks": [{"links": {"size": "1MiB"}}], "env": env}
    ran = run(scenario, plant="import os; os.environ['NCCL_NET'] = 'Socket'")  # too late to count as the user's choice
    codes = [finding.code for finding in ran.job.check("links").findings]
    assert (codes, ran.summary.exit_code) == (["sockets_beside_rdma"], exit_code), str(ran)
