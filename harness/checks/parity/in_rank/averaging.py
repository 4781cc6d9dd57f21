"""The copies of a script average their gradients on a process group of the harness's own."""

import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from harness.evidence.assignment import Assignment
from harness.rank import tensors
from harness.rank.resolver import without_dns

_PATIENCE = timedelta(days=1)  # the supervisor decides when a run has hung
_BUCKET = 1 << 22  # elements


class OutOfStep(Exception):
    """Another copy has gone, or is at another point of the script."""


class Copies:
    def __init__(self, assignment: Assignment) -> None:
        self._size = assignment.spec.world_size
        address, port = assignment.variables["MASTER_ADDR"], int(assignment.variables["MASTER_PORT"])
        with without_dns():
            store = dist.PrefixStore("copies", dist.TCPStore(address, port, timeout=_PATIENCE))
        self._group: Any = dist.ProcessGroupGloo(store, assignment.rank, self._size, _PATIENCE)

    def exchange(self, point: str, value: Any) -> list[Any]:
        """Every copy's value. Raises OutOfStep."""
        text = json.dumps([point, value]).encode()
        longest = max(self._gather(torch.tensor([len(text)], device="cpu")))
        padded = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
        points, values = zip(*(json.loads(tensors.raw(part).tobytes()) for part in self._gather(padded)), strict=True)
        if set(points) != {point}:
            raise OutOfStep
        return list(values)

    def average(self, point: str, parameters: Mapping[str, Tensor]) -> None:
        """A parameter that has a gradient in any copy gets one in all, as under DistributedDataParallel."""
        own = tensors.gradients_of(parameters)
        forms = {key: (list(one.shape), tensors.dtype_name(one.dtype)) for key, one in own.items()}
        # The copies nearly always have the same gradients, and a digest is enough to show that.
        if len(set(self.exchange(point, xxhash.xxh3_64_hexdigest(repr(forms).encode())))) > 1:
            forms = {key: form for of_copy in self.exchange(point, forms) for key, form in of_copy.items()}
        bucket: dict[str, Tensor] = {}
        size = 0
        for key, (shape, dtype) in sorted(forms.items()):
            part = tensors.dense(own[key]) if key in own else torch.zeros(shape, dtype=getattr(torch, dtype))
            if list(part.shape) != shape:
                raise OutOfStep
            if size + part.numel() > _BUCKET:
                self._average(bucket, parameters)
                bucket, size = {}, 0
            bucket[key], size = part, size + part.numel()
        self._average(bucket, parameters)

    def _average(self, bucket: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> None:
        """A bucket of one float32 tensor on the CPU is averaged in place."""
        if not bucket:
            return
        parts = [part.flatten() if part.is_cpu else part.flatten().cpu() for part in bucket.values()]
        flat = torch.cat(parts) if parts[1:] else parts[0].contiguous()
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32)).div_(self._size)
        self._wait(lambda: self._group.allreduce([torch.view_as_real(flat) if flat.is_complex() else flat]))
        for (key, part), mean in zip(bucket.items(), flat.split([one.numel() for one in parts]), strict=True):
            if (parameter := parameters.get(key)) is None:
                continue
            mean = (mean.real if mean.is_complex() and not part.is_complex() else mean).view_as(part)
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                parameter.grad = mean.to(part).to_sparse(gradient.sparse_dim())
            else:
                parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient
                if (target := tensors.local(parameter.grad)).data_ptr() != mean.data_ptr():
                    target.copy_(mean)

    def _gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self._size)]
        self._wait(lambda: self._group.allgather([parts], [own]))
        return parts

    def _wait(self, issue: Any) -> None:
        try:
            issue().wait()
        except RuntimeError as error:
            raise OutOfStep from error
