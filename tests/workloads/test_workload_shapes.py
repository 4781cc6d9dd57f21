import pytest

from harness.workloads import shapes
from harness.workloads.shapes import Shape


@pytest.mark.parametrize("world_size", range(1, 65))
def test_the_default_batch_suits_every_world_size(world_size):
    assert shapes.problem("mlp", "ddp", Shape(), world_size, 1, shapes.default_global_batch(world_size)) is None


@pytest.mark.parametrize("parts", [2, 3, 4, 6])
@pytest.mark.parametrize(("name", "strategy"), [("mlp", "tensor"), ("transformer", "tensor"), ("convnet", "spatial")])
def test_the_default_sizes_split_the_common_ways(name, strategy, parts):
    assert shapes.problem(name, strategy, Shape(), 2 * parts, parts, 48) is None


@pytest.mark.parametrize(
    ("name", "strategy", "shape", "world_size", "parts", "batch", "message"),
    [
        ("convnet", "tensor", {}, 2, 2, 48, "strategy tensor cannot split convnet"),
        ("mlp", "spatial", {}, 2, 2, 48, "strategy spatial cannot split mlp"),
        ("mlp", "ddp", {}, 2, 2, 48, "model_parallel_size 2 has no meaning"),
        ("mlp", "tensor", {}, 2, 1, 48, "splits nothing"),
        ("mlp", "tensor", {}, 3, 2, 48, "world_size 3 does not divide by model_parallel_size 2; use a world_size of 2"),
        ("mlp", "ddp", {}, 5, 1, 48, "global_batch 48 does not divide among 5 data-parallel ranks; use 45 or 50"),
        ("mlp", "fsdp", {}, 4, 2, 6, "among 4 data-parallel ranks"),
        ("mlp", "tensor", {}, 5, 5, 48, "width 48 does not divide by model_parallel_size 5; set width to 45 or 50"),
        ("transformer", "tensor", {}, 8, 8, 48, "12 heads do not divide by model_parallel_size 8"),
        ("transformer", "ddp", {"width": 50}, 2, 1, 48, "width 50 does not divide among 12 heads"),
        ("convnet", "spatial", {}, 5, 5, 48, "image height 12 does not divide by model_parallel_size 5"),
        ("mlp", "ddp", {"heads": 2}, 2, 1, 48, "heads applies to transformer"),
        ("convnet", "ddp", {"halo": "all_gather"}, 2, 1, 48, "halo applies to strategy spatial"),
    ],
)
def test_what_cannot_run_is_refused_with_the_numbers(name, strategy, shape, world_size, parts, batch, message):
    assert message in shapes.problem(name, strategy, Shape(**shape), world_size, parts, batch)
