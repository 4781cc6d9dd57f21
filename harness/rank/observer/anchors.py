"""Stores a reference's gradients step by step, or compares with them and puts them in place of the rank's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.evidence.spec import Anchoring
from harness.evidence.training import Comparison, Difference, Step
from harness.rank.channel import Channel
from harness.rank.observer import tensors
from harness.workloads import exports

_CPU_CHUNK = 1 << 15  # elements whose float64 copies stay in the cache
_GPU_CHUNK = 1 << 22


class Anchors:
    """The hooks of a run that takes no part in `parity`."""

    def before_forward(self, model: nn.Module) -> None:
        pass

    def restore(self) -> None:
        """Undoes what `before_forward` did."""

    def before_update(self, step: Step, new: Mapping[str, Tensor], optimized: Mapping[str, Tensor]) -> None:
        exports.pending.clear()

    def after_update(self, step: Step, optimized: Mapping[str, Tensor]) -> None:
        pass


class Storing(Anchors):
    def __init__(self, anchoring: Anchoring, scratch: str, channel: Channel) -> None:
        self._folder, self._weights, self._channel = Path(scratch, anchoring.folder), anchoring.store_weights, channel
        self._folder.mkdir(exist_ok=True)

    def before_update(self, step: Step, new: Mapping[str, Tensor], optimized: Mapping[str, Tensor]) -> None:
        self._save("gradients", step, {name: p.grad for name, p in optimized.items() if p.grad is not None})
        self._save("exports", step, {export.name: export.local for export in exports.pending})
        self._save("initial", step, new if self._weights else {})
        exports.pending.clear()

    def after_update(self, step: Step, optimized: Mapping[str, Tensor]) -> None:
        self._save("weights", step, optimized if self._weights else {})

    def _save(self, kind: str, step: Step, named: Mapping[str, Tensor]) -> None:
        # Copies, since safetensors refuses tensors that share a buffer, as DDP's and cuDNN's do.
        copies = {
            name: _real(tensors.dense(tensor)).to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in named.items()
        }
        try:
            if copies:
                save_file(copies, self._folder / f"{kind}-{step.number}.safetensors")
        except (OSError, SafetensorError) as error:
            hint = "Point TMPDIR at a folder with more room, or use fewer steps."
            self._channel.give_up("no_scratch_space", f"the reference's {kind} could not be stored: {error}", hint)


class Following(Anchors):
    def __init__(self, anchoring: Anchoring, scratch: str) -> None:
        self._folder, self._perturbation = Path(scratch, anchoring.folder), anchoring.perturbation
        self._generator = torch.Generator().manual_seed(anchoring.perturbation_seed)
        self._unperturbed: dict[int, tuple[Tensor, Tensor]] = {}

    def before_forward(self, model: nn.Module) -> None:
        for parameter in model.parameters() if self._perturbation else ():
            if id(parameter) not in self._unperturbed and not nn.parameter.is_lazy(parameter):
                part = tensors.local(parameter)
                if part.is_floating_point():
                    self._unperturbed[id(parameter)] = part, part.clone()
                    signs = 2.0 * torch.randint(2, part.shape, generator=self._generator, device="cpu") - 1
                    part.addcmul_(part, signs.to(part), value=self._perturbation * torch.finfo(part.dtype).eps)

    def restore(self) -> None:
        while self._unperturbed:
            part, original = self._unperturbed.popitem()[1]
            part.copy_(original)

    def before_update(self, step: Step, new: Mapping[str, Tensor], optimized: Mapping[str, Tensor]) -> None:
        stored = self._open("gradients", step)
        if stored is None:
            return
        comparison = step.comparison = Comparison(initial=self._compare_weights("initial", step, new, follow=False))
        names = set(stored.keys())
        comparison.missing = sorted(name for name in names if name in optimized and optimized[name].grad is None)
        for name, parameter in optimized.items():
            if parameter.grad is None:
                continue
            if name not in names:
                comparison.extra.append(name)
            elif (reference := _own_part(stored.get_tensor(name), parameter.grad)) is None:
                comparison.uncompared.append(name)
            else:
                comparison.gradients[name] = _difference(tensors.dense(parameter.grad), reference)
                if parameter.grad.is_sparse:
                    parameter.grad = reference.to_sparse(parameter.grad.sparse_dim())
                else:
                    _real(tensors.local(parameter.grad)).copy_(reference)
        stored = self._open("exports", step)
        while stored and exports.pending:
            export = exports.pending.popleft()
            block = tuple(slice(at, at + size) for at, size in zip(export.offsets, export.local.shape, strict=True))
            comparison.exports[export.name] = _difference(export.local, stored.get_tensor(export.name)[block])

    def after_update(self, step: Step, optimized: Mapping[str, Tensor]) -> None:
        if step.comparison:
            step.comparison.weights = self._compare_weights("weights", step, optimized, follow=True)

    def _compare_weights(
        self, kind: str, step: Step, named: Mapping[str, Tensor], follow: bool
    ) -> dict[str, Difference]:
        stored = self._open(kind, step)
        differences = {}
        for name in named.keys() & stored.keys() if stored else ():
            if (reference := _own_part(stored.get_tensor(name), named[name])) is not None:
                differences[name] = _difference(tensors.local(named[name]), reference)
                if follow:
                    _real(tensors.local(named[name])).copy_(reference)
        return dict(sorted(differences.items()))

    def _open(self, kind: str, step: Step) -> Any:
        path = self._folder / f"{kind}-{step.number}.safetensors"
        return safe_open(path, "pt") if path.exists() else None


def _own_part(whole: Tensor, own: Tensor) -> Tensor | None:
    """The part of a stored tensor that this rank's stands for; None if that cannot be told."""
    if isinstance(own, DTensor) and tensors.describe(own).opaque:
        return None
    if whole.shape != (*own.shape, *[2] * own.is_complex()):
        return None
    part, local = whole[tensors.block_of(own)], _real(tensors.dense(own))
    return part.reshape(local.shape).to(local.device) if part.numel() == local.numel() else None


def _difference(own: Tensor, reference: Tensor) -> Difference:
    sums = torch.zeros(3, dtype=torch.float64, device=own.device)
    chunk = _CPU_CHUNK if own.is_cpu else _GPU_CHUNK
    pairs = zip(_real(own).flatten().split(chunk), reference.flatten().split(chunk), strict=True)
    for own_chunk, reference_chunk in pairs:
        ours, theirs = own_chunk.double(), reference_chunk.to(own.device, torch.float64)
        sums += torch.stack([vector.dot(vector) for vector in (ours - theirs, theirs, ours)])
    return Difference(**dict(zip(("error", "reference", "own"), sums.tolist(), strict=True)))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
