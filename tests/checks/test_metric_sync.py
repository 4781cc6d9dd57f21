"""`metric_sync` on real ranks."""

SCENARIO = {"world_size": 2, "checks": ["metric_sync"]}


def test_healthy_ranks_pass_and_one_rank_is_skipped(run):
    one, three = run(SCENARIO | {"world_size": [1, 3]}).summary.jobs
    assert one.check("metric_sync").status == "skip"
    assert three.check("metric_sync").status == "pass", three.check("metric_sync").message
    assert three.check("metric_sync").metrics["cases"] > 50


def test_a_backend_that_reduces_wrongly_on_one_rank(run):
    plant = """
        from backend import after
        after("all_reduce")(lambda tensor, *_: rank == 1 and tensor.is_floating_point() and tensor.mul_(1.0001))
    """
    ran = run(SCENARIO, plant=plant)
    finding = ran.finding("metric_sync")
    assert (finding.code, finding.rank) == ("wrong_value", 1)
    assert finding.message.startswith("sync_reduce sum of a float32 tensor: rank 1 has")
    assert [verdict.status for verdict in ran.ranks] == ["pass", "fail"]


def test_a_mean_of_means(run):
    plant = """
        from harness.metrics import MetricLog
        real = MetricLog.log
        MetricLog.log = lambda *args, weight=1, **keywords: real(*args, **keywords)
    """
    finding = run(SCENARIO, plant=plant).finding("metric_sync")
    assert finding.message.startswith("step_loss in step 1 of epoch 1: rank 0 has")
    assert finding.ranks == [0, 1]


def test_a_bare_all_reduce_overflows_and_misreads_strides(run):
    plant = """
        import torch, torch.distributed as dist
        from harness import metrics
        real = metrics.sync_reduce

        def sync_reduce(value, op, group):
            if op != "sum" or not isinstance(value, torch.Tensor):
                return real(value, op, group)
            dist.all_reduce(value, group=group)
            return value

        metrics.sync_reduce = sync_reduce
    """
    findings = run(SCENARIO, plant=plant).job.check("metric_sync").findings
    assert [finding.message.partition(":")[0] for finding in findings[:4]] == [
        "sync_reduce sum of large integers",
        "sync_reduce sum of float16 near overflow",
        "sync_reduce sum of a non-contiguous tensor",
        "`harness.metrics` promises that sync_reduce sum of a scalar tensor leaves its input alone, "
        "but this failed on ranks 0 and 1",
    ]
