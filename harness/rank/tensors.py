"""Digests, norms and shards of tensors."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from harness import torch_compat
from harness.evidence.training import TensorInfo
from harness.rank import flat_shards
from harness.rank.checksum import checksum

NEEDS = (
    *(torch_compat.local_tensor, torch_compat.local_shape_and_offset),
    *(torch_compat.is_flat_parameter, torch_compat.flattened_marker, torch_compat.strided_shard),
)

_DEEPEST = 4
_WIDEST = 64
_CACHED_ELEMENTS = 1 << 16
_PLAIN_DTYPES = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64}
_NUMPY_FLOATS: dict[torch.dtype, type] = {torch.float32: np.float32, torch.float64: np.float64}
# The address space from 1 on. It is made once, since each `from_address` calls the audit hooks.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's part of the tensor, sharing its memory. Writing to it does not disturb autograd."""
    part: Tensor = torch_compat.local_tensor.of(tensor) if isinstance(tensor, DTensor) else tensor
    return part.data


def plain_memory(tensor: Tensor) -> memoryview | None:
    """Returns the bytes of an ordinary contiguous tensor on the CPU, and None for any other tensor.

    It calls no operator, which makes it cheaper than `raw`. But it does not keep the tensor alive, so use the
    result at once.
    """
    if (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in _PLAIN_DTYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.is_contiguous()
        # FSDP frees the memory of a tensor that keeps its shape.
        and tensor.untyped_storage().nbytes() >= (size := tensor.nbytes)
        and (address := tensor.data_ptr())
    ):
        return _MEMORY[address - 1 : address - 1 + size]
    return None


def is_freed(part: Tensor) -> bool:
    """Whether the tensor has a shape but no memory, which is how FSDP leaves a parameter that it had gathered."""
    return (
        type(part) is Tensor
        and part.layout == torch.strided
        and not part.is_nested
        and not part.untyped_storage().size()
        and part.numel() > 0
    )


def dense(tensor: Tensor) -> Tensor:
    part = local(tensor)
    if is_freed(part):
        return part.new_empty(0)
    if part.is_nested:
        return torch.cat([piece.flatten() for piece in part.unbind()])
    if part.is_quantized:
        return part.dequantize()
    return part if part.layout == torch.strided else part.to_dense()


def spread_sample(tensor: Tensor, count: int = 64) -> Tensor:
    """Returns a copy of a few evenly spread elements of this rank's part."""
    flat = dense(tensor).reshape(-1)
    return flat[:: max(1, len(flat) // count) | 1][:count].clone()


def raw(tensor: Tensor) -> NDArray[np.uint8]:
    """The bytes, without a copy where the tensor is contiguous and on the CPU."""
    part = dense(tensor)
    if part.is_meta or not part.numel():
        return np.empty(0, np.uint8)
    if hasattr(part, "__tensor_flatten__"):  # a subclass that wraps other tensors
        return np.concatenate([raw(getattr(part, name)) for name in part.__tensor_flatten__()[0]])
    # Tensor.numpy() would forbid resizing the storage for good, which FSDP and others rely on.
    return np.from_dlpack(_bytes_of(part).cpu()).view(np.uint8)


def _bytes_of(part: Tensor) -> Tensor:
    return part.resolve_conj().resolve_neg().contiguous().as_strided((part.numel(),), (1,)).view(torch.uint8)


def device_of(tensor: Tensor) -> torch.device:
    return tensor.device


def fetched(scalars: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the scalars as Python numbers, with one copy from each GPU for each dtype."""
    values: dict[str, Any] = dict.fromkeys(scalars)
    batches = defaultdict(list)
    for name, scalar in scalars.items():
        if scalar.is_cuda and type(scalar) is Tensor:
            batches[scalar.device, scalar.dtype].append(name)
        else:
            values[name] = scalar.item()
    for names in batches.values():
        values.update(zip(names, torch.stack([scalars[name] for name in names]).tolist(), strict=True))
    return values


def digest(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(plain_memory(tensor) or raw(tensor).data)


def digests(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns a digest of each tensor. A GPU uses its own checksum, so only digests from one device type compare."""
    parts = {name: dense(tensor) for name, tensor in tensors.items() if device_of(tensor).type == "cuda"}
    plain = {name: part for name, part in parts.items() if type(part) is Tensor and part.numel()}
    sums = fetched({name: checksum(_bytes_of(part)) for name, part in plain.items()})
    return {name: sums[name] % 2**64 if name in sums else digest(tensor) for name, tensor in tensors.items()}


def digests_and_nonfinite(
    tensors: Mapping[str, Tensor], scanned: Mapping[str, Tensor]
) -> tuple[dict[str, int], list[str]]:
    """`digests(tensors)` and `nonfinite(scanned)`, for which a tensor in both is read from memory only once."""
    in_both = (
        (name, _floats(one))
        for name, one in scanned.items()
        if tensors.get(name) is one and device_of(one).type == "cpu"
    )
    with np.errstate(all="ignore"):
        read = {name: _digest_and_squares(values) for name, values in in_both if values is not None}
    others = digests({name: tensor for name, tensor in tensors.items() if name not in read})
    to_scan = {name: one for name, one in scanned.items() if name not in read or not math.isfinite(read[name][1])}
    return {name: read[name][0] if name in read else others[name] for name in tensors}, nonfinite(to_scan)


def _floats(tensor: Tensor) -> NDArray[Any] | None:
    """Returns the elements of a plain tensor, on which NumPy's calls cost less than torch's. Use them at once."""
    dtype = _NUMPY_FLOATS.get(tensor.dtype)
    memory = plain_memory(tensor) if dtype is not None else None
    return np.frombuffer(memory, dtype) if memory else None


def _digest_and_squares(values: NDArray[Any]) -> tuple[int, float]:
    """Each chunk is still in the processor's cache when its squares are added up."""
    if len(values) <= _CACHED_ELEMENTS:
        return xxhash.xxh3_64_intdigest(values.data), values.dot(values)
    hasher, squares = xxhash.xxh3_64(), 0.0
    for start in range(0, len(values), _CACHED_ELEMENTS):
        chunk = values[start : start + _CACHED_ELEMENTS]
        hasher.update(chunk.data)
        squares += float(chunk.dot(chunk))
    return hasher.intdigest(), squares


def gradients_of(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: gradient for name, parameter in parameters.items() if (gradient := parameter.grad) is not None}


def norms(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """L2 norms. One is finite exactly when all of its tensor's elements are."""
    found, others = dict.fromkeys(tensors, 0.0), {}
    with np.errstate(all="ignore"):
        for name, tensor in tensors.items():
            if (values := _floats(tensor)) is not None and len(values) <= _CACHED_ELEMENTS:
                found[name] = math.sqrt(values.dot(values))
            else:
                others[name] = fast_norm(dense(tensor))
    found |= fetched(others)
    for name, norm in found.items():
        if not math.isfinite(norm) and (part := dense(tensors[name])).isfinite().all():  # only the squares overflowed
            found[name] = min(float(torch.linalg.vector_norm(part.abs().double())), torch.finfo(torch.double).max)
    return found


def nonfinite(tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the tensors with NaN or infinity. Only those whose sum is not finite need a full scan."""
    parts = {name: dense(tensor) for name, tensor in tensors.items() if tensor.is_floating_point()}
    sums = fetched({name: part.sum() for name, part in parts.items() if part.element_size() > 1 and not part.is_meta})
    return [name for name, total in sums.items() if not math.isfinite(total) and not parts[name].isfinite().all()]


def fast_norm(part: Tensor) -> Tensor:
    if part.is_cpu and part.dtype in (torch.float32, torch.float64) and part.is_contiguous():
        flat = part.view(-1)
        return torch.dot(flat, flat).sqrt()
    norm: Tensor = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
    return norm


def describe(tensor: Tensor) -> TensorInfo:
    """Returns the tensor's shape and dtype, and which shard of it this rank holds.

    Ranks with the same `shard` hold replicas. A DTensor's shard is its coordinate in each mesh dimension that splits
    it: under (Replicate(), Shard(0)) on a 2 x 2 mesh, ranks 0 and 2 hold shard "0", and ranks 1 and 3 shard "1". A
    shard is `opaque` if its position in the whole tensor is unknown, as for an unknown placement.
    """
    info = TensorInfo(shape=list(tensor.shape), dtype=dtype_name(tensor.dtype), bytes=tensor.numel() * tensor.itemsize)
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        placed = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
        split = [(one, index) for one, index, size in placed if size > 1 and one != Replicate() and not _is_sum(one)]
        info.shard = ",".join(str(index) for _, index in split)
        info.sharded = bool(split)
        info.opaque = any(type(one) not in (Shard, torch_compat.strided_shard.value) for one, _ in split)
    elif (shard := flat_shards.shard_of(tensor)) and shard.index is not None:
        info.shape, info.shard, info.sharded = list(shard.shape), str(shard.index), True
    elif _is_flat_parameter(tensor):
        info.shard, info.sharded, info.opaque = f"rank {torch.distributed.get_rank()}", True, True
    return info


def is_flat_shard(tensor: Tensor) -> bool:
    return flat_shards.shard_of(tensor) is not None or _is_flat_parameter(tensor)


def _is_flat_parameter(tensor: Tensor) -> bool:
    # The marks are attributes that FSDP adds, and most tensors have none.
    return bool(vars(tensor)) and bool(
        torch_compat.is_flat_parameter.is_set(tensor) or getattr(tensor, torch_compat.flattened_marker.value, False)
    )


def summands_of(tensor: Tensor) -> tuple[list[int], int]:
    """For a Partial DTensor, the ranks whose parts add up to its value, and what that sum is divided by."""
    if not isinstance(tensor, DTensor) or not any(map(_is_sum, tensor.placements)):
        return [], 1
    mesh = tensor.device_mesh
    placed = list(zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=True))
    ranks = mesh.mesh[tuple(slice(None) if _is_sum(one) else index for one, index, _ in placed)]
    return ranks.flatten().tolist(), math.prod(size for one, _, size in placed if one == Partial("avg"))


def _is_sum(placement: object) -> bool:
    return placement in (Partial("sum"), Partial("avg"))


def block_of(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole tensor, or for a flat shard in the flattened one."""
    if shard := flat_shards.shard_of(tensor):
        return (slice(shard.start, shard.start + shard.length),)
    if not isinstance(tensor, DTensor):
        return ()
    shape, offsets = torch_compat.local_shape_and_offset.value(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(offset, offset + length) for offset, length in zip(offsets, shape, strict=False))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def leaves(value: object, depth: int = 0) -> Iterator[Tensor]:
    """The tensors in a batch, or in a model's arguments or output."""
    if isinstance(value, Tensor):
        yield value
    elif depth < _DEEPEST:
        if isinstance(value, Mapping):
            value = list(value.values())
        elif is_dataclass(value) and not isinstance(value, type):
            value = [getattr(value, field.name, None) for field in fields(value)]
        elif isinstance(value, torch.distributions.Distribution):
            value = list(vars(value).values())
        if isinstance(value, list | tuple):
            for item in value[:_WIDEST]:
                yield from leaves(item, depth + 1)
