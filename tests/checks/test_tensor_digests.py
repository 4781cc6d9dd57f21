"""One read of a weight gives what separate reads give."""

import math

import pytest
import torch
import xxhash

from harness.rank import tensors


def weights():
    large = torch.randn(3, 50_001)
    return {"large": large, "strided": large.clone().t(), "small": torch.randn(5), "half": large.bfloat16()}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e38])
@pytest.mark.parametrize("name", weights())
def test_last_element_changes_the_digest_and_is_found_if_it_is_not_finite(name, value):
    held = weights()
    before, _ = tensors.digests_and_nonfinite(held, held)
    held[name][(-1,) * held[name].dim()] = value
    digests, nonfinite = tensors.digests_and_nonfinite(held, held)
    assert digests == tensors.digests(held)
    assert [key for key in held if digests[key] != before[key]] == [name]
    assert nonfinite == ([] if math.isfinite(value) else [name])


def test_master_weights_are_scanned_though_others_are_hashed():
    held, master = weights(), torch.full((3, 50_001), math.nan)
    assert tensors.digests_and_nonfinite(held, {"large": master}) == (tensors.digests(held), ["large"])


def views():
    base, freed = torch.randn(4, 6), torch.randn(24)
    part_of_freed = freed[8:]
    freed.untyped_storage().resize_(0)
    return {
        "parameter": torch.nn.Parameter(base),
        "rows": base[2:],
        "columns": base[:, 2:],
        "expanded": base[0].expand(3, 6),
        "negated": torch.randn(1, dtype=torch.complex64).conj().imag,
        "scalar": base[1, 1],
        "empty": base[:0],
        "sparse": base.to_sparse(),
        "freed": freed,
        "part of freed": part_of_freed,
    }


@pytest.mark.parametrize("name", list(views()))
def test_reading_memory_directly_gives_what_operators_give(name):
    tensor = views()[name]
    assert tensors.digest(tensor) == xxhash.xxh3_64_intdigest(tensors.raw(tensor).data)
    assert tensors.norms({name: tensor})[name] == pytest.approx(float(tensors.dense(tensor).norm()), rel=1e-6)
