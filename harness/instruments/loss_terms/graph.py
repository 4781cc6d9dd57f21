"""Reads the autograd graph of a loss: how it weighs its terms, and a sketch of the gradients that it gives."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from harness import torch_compat
from harness.instruments.loss_terms import LossTerm
from harness.rank import flat_shards, tensors

Node = Any
Sketch = dict[int, list[float]]  # size of a parameter -> the norms and projections of such parameters' gradients

NEEDS = (
    *(torch_compat.input_metadata, torch_compat.saved_self, torch_compat.saved_other, torch_compat.saved_alpha),
    *(torch_compat.saved_reduction, torch_compat.saved_total_weight, torch_compat.raw_saved_other),
    torch_compat.saved_dim,
)

_PASSING = ("Neg", "Rsub", "ToCopy", "Clone", "Alias", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Stack")
_OF_A_WEIGHT = ("Pow", "Abs", "ToCopy", "View", "T", "Transpose", "Permute")
_PAIRWISE = ("Mm", "Bmm", "Cdist", "EuclideanDist", "Sum")
_POOLING = ("Mean", "Var", "Std", "VarMean", "StdMean")
_MEAN = 1  # torch's code for reduction="mean"
_PROJECTIONS, _PROJECTED = 4, 1024
_SHARE_OF_ALL = 0.01


def loss_terms(roots: list[Tensor]) -> list[tuple[Node, LossTerm]]:
    """Returns each reduction in the loss, with its autograd node and the factors that are applied to its result.

    It follows the scalar operations from the loss down to where many values become one. For `cross_entropy(logits,
    labels) / 4 + 0.1 * errors.sum()`, it finds a mean with the divisor 4, and a sum with the multiplier 0.1.
    """
    found: list[tuple[Node, LossTerm]] = []
    seen: set[tuple[Node, int]] = set()
    start = LossTerm(kind="mean", name="")
    waiting: list[tuple[Node, int, LossTerm]] = [
        (root.grad_fn, root.output_nr, start) for root in reversed(roots) if root.grad_fn is not None
    ]
    while waiting:
        node, output, path = waiting.pop()
        if (node, output) in seen or _is_leaf(node):
            continue
        seen.add((node, output))
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if _operation(node) == "_DDPSink":
            edges = [edge for edge in node.next_functions[output : output + 1] if edge[0] is not None]
        elif edges and _reduces(node, edges):
            found.append((node, _term(node, edges, path)))
            continue
        else:
            path = _through(node, len(edges), path)
        waiting += [(child, number, path) for child, number in reversed(edges)]
    return found


class GradientSketch:
    """A few numbers for the gradients of one backward pass, taken before DDP or FSDP reduce them."""

    def __init__(self, roots: list[Tensor], own: Callable[..., Any], samples: int = 0) -> None:
        self.compares_samples = False
        self._small: list[tuple[Tensor | None]] = []
        self._sums: dict[int, Tensor] = {}
        self._handles = []
        add = own(self._add, synchronize=False)
        for node in _all_nodes(roots):
            if _is_leaf(node):
                # Holding on to a small gradient costs less than running any Python inside the backward pass.
                is_small = (parameter := node.variable).numel() <= _PROJECTED and not flat_shards.SPLITS
                hook = self._small.append if is_small else functools.partial(add, parameter)
                self._handles.append(node.register_prehook(hook))
            elif samples > 1:
                self.compares_samples |= _compares_samples(node, samples) or _pools_samples(node, samples)

    def finish(self) -> Sketch:
        for handle in self._handles:
            handle.remove()
        alike = defaultdict(list)
        for (gradient,) in self._small:
            if gradient is not None:
                is_plain = type(gradient) is Tensor and gradient.layout is torch.strided and not gradient.requires_grad
                part = gradient if is_plain else tensors.dense(gradient)
                alike[part.shape, part.dtype, part.device].append(part)
        for parts in (parts for parts in alike.values() if parts[0].numel()):
            self._add_rows(torch.stack(parts).reshape(len(parts), -1))
        return {size: total.tolist() for size, total in self._sums.items()}

    def _add(self, parameter: Tensor, gradients: tuple[Tensor | None]) -> None:
        if gradients[0] is not None and (flat := tensors.dense(gradients[0]).flatten()).numel():
            for part in flat_shards.split_gradient(parameter, flat):
                self._add_rows(part[None])

    def _add_rows(self, rows: Tensor) -> None:
        """Each row is one gradient."""
        rows = torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows
        size = rows.size(1)
        taken = rows[:, :: max(1, size // _PROJECTED)][:, :_PROJECTED].double()
        projections = _signs(rows.device)[:, : taken.size(1)].mv(taken.sum(0)) * math.sqrt(size / taken.size(1))
        is_whole = size == taken.size(1)
        norms = torch.linalg.vector_norm(taken, dim=1) if is_whole else torch.stack(list(map(tensors.fast_norm, rows)))
        own = torch.cat([norms.double().sum(0, keepdim=True), projections])
        self._sums[size] = self._sums[size] + own.to(self._sums[size].device) if size in self._sums else own


def reaches_inputs(roots: list[Tensor]) -> bool:
    """Whether a backward pass also computes the gradient of something other than a parameter."""
    return any(_is_leaf(node) and not isinstance(node.variable, torch.nn.Parameter) for node in _all_nodes(roots))


def pools_samples(roots: list[Tensor], samples: int) -> bool:
    return any(_pools_samples(node, samples) for node in _all_nodes(roots))


def compare_sketches(rank: Mapping[int, list[float]], copy: Mapping[int, list[float]]) -> tuple[float, float] | None:
    """The rank's gradient as a multiple of the copy's, and the largest share of it that this leaves unexplained."""
    if not rank or rank.keys() != copy.keys():
        return None
    whole, whole_of_copy = (math.hypot(*(part[0] for part in sketch.values())) for sketch in (rank, copy))
    if not (0 < whole < math.inf and 0 < whole_of_copy < math.inf):
        return (1.0, 0.0) if repr(whole) == repr(whole_of_copy) else None
    ratio = whole / whole_of_copy
    residuals = (
        math.dist(own, [ratio * number for number in copy[size]]) / (own[0] + _SHARE_OF_ALL * whole)
        for size, own in rank.items()
    )
    return ratio, max(residuals) / math.sqrt(_PROJECTIONS)


@functools.cache
def _signs(device: torch.device) -> Tensor:
    bits = torch.randint(2, (_PROJECTIONS, _PROJECTED), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, torch.float64)


def _all_nodes(roots: list[Tensor]) -> Iterator[Node]:
    waiting = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)


def _operation(node: Node) -> str:
    return type(node).__name__.partition("Backward")[0]


def _is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _shape(node: Node, output: int = 0) -> list[int]:
    metadata = torch_compat.input_metadata.of(node)[output]
    return [2] if metadata.is_nested_tensor else list(metadata.shape)


def _reduces(node: Node, edges: list[tuple[Node, int]]) -> bool:
    """Whether the node turns many values into one, or takes the mean of a batch that happens to have one sample."""
    if any(math.prod(_shape(*edge)) != 1 for edge in edges):
        return True
    is_reduction = _operation(node) == "Mean" or hasattr(node, torch_compat.saved_reduction.name)
    return is_reduction and bool(_shape(*edges[0])) and _operation(edges[0][0]) not in _PASSING


def _term(node: Node, edges: list[tuple[Node, int]], path: LossTerm) -> LossTerm:
    """Returns the loss term of a reducing node, given the scalar operations on the `path` above it.

    A reduction of weights alone, as in `weight.pow(2).sum()`, is a penalty. NllLoss divides by its total weight, which
    leaves out ignored labels, and other means divide by their size. A nonlinear or opaque path passes its kind on.
    """
    operation, size = _operation(node), math.prod(_shape(*edges[0]))
    reduction = getattr(node, torch_compat.saved_reduction.name, None)
    kind, count = "opaque", 1.0
    if all(_is_of_a_weight(child) for child, _ in edges) and not isinstance(node, torch.autograd.function.FunctionCtx):
        kind = "penalty"
    elif operation.startswith("NllLoss") and reduction == _MEAN:
        if (total := _saved(node, torch_compat.saved_total_weight)) is not None:
            kind, count = "mean", total
    elif operation == "Mean" or reduction == _MEAN:
        kind, count = "mean", size
    elif operation in ("Sum", "Dot") or reduction is not None:
        kind = "sum"
    if path.kind != "mean" and kind != "penalty":
        kind = path.kind
    return path.model_copy(update={"kind": kind, "name": operation, "size": size, "count": count})


def _through(node: Node, inputs: int, path: LossTerm) -> LossTerm:
    """The path, continued below an operation on scalars."""
    operation = _operation(node)
    has_first = node.next_functions[0][0] is not None
    if operation in ("Mul", "Div") and inputs == 1 and (has_first or operation == "Mul"):
        factor = _saved(node, torch_compat.saved_other if has_first else torch_compat.saved_self)
        if factor is None:
            return path.model_copy(update={"kind": "opaque"})
        field = "multipliers" if operation == "Mul" else "divisors"
        return path.model_copy(update={field: [*getattr(path, field), factor]})
    if operation in ("Add", "Sub", "Sum", "Mean", *_PASSING):
        return path
    is_custom = isinstance(node, torch.autograd.function.FunctionCtx)
    return path.model_copy(update={"kind": "opaque" if is_custom else "nonlinear"})


def _saved(node: Node, name: torch_compat.Private) -> float | None:
    """Returns the magnitude of a number that the node saved, or None if it was freed or would be recomputed."""
    if getattr(getattr(node, f"_raw{name.name}", None), "unpack_hook", None) is not None:
        return None
    try:
        value = name.of(node)
    except RuntimeError:
        return None
    # It may wrap a Python number, on which a dispatch mode allows no operator.
    if type(value) is Tensor and not value.dim():
        value = value.tolist()
    return abs(complex(tensors.local(value) if isinstance(value, Tensor) else value))


def _is_of_a_weight(node: Node) -> bool:
    while _operation(node) in _OF_A_WEIGHT and node.next_functions[0][0] is not None:
        node = node.next_functions[0][0]
    return _is_leaf(node)


def _compares_samples(node: Node, samples: int) -> bool:
    """Whether the node makes a samples x samples matrix without a weight, as `features @ features.T` does.

    Twice that side counts too, for a contrastive loss over two views of each sample.
    """
    if _operation(node) not in _PAIRWISE:
        return False
    shape = [size for size in _shape(node) if size != 1]
    is_square = shape in ([samples] * 2, [2 * samples] * 2)
    return is_square and not any(_is_of_a_weight(child) for child, _ in node.next_functions if child is not None)


def _pools_samples(node: Node, samples: int) -> bool:
    """Whether the node takes a statistic over the batch, as `x.std(0)` or a router's `probs.mean(0)` does."""
    if _operation(node) not in _POOLING or math.prod(_shape(node)) == 1 or _is_of_a_weight(node.next_functions[0][0]):
        return False
    rows = _shape(*node.next_functions[0])[0]
    return (
        0 in (getattr(node, torch_compat.saved_dim.name, None) or ())
        and rows > 1
        and not (rows % samples and samples % rows)
    )
