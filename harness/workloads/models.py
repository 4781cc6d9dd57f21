"""The three models, unsplit. Strategies change them in place, so parameter names and initial weights never vary.

Everything here is smooth, independent between samples, and has a deterministic CUDA kernel. So any difference
between N ranks and one process beyond rounding is a fault.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.workloads.shapes import Sizes

FEATURES = 16
COLORS = 3
CLASSES = 8
VOCABULARY = 32
SEQUENCE_LENGTH = 8


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in 32 bits at least, for sums that would round badly in 16."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _convolution(channels_in: int, channels_out: int) -> nn.Conv2d:
    # No bias: CPU kernels sum its gradient over all pixels in one run, and the rounding grows with the batch.
    return nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.down(F.gelu(self.up(self.norm(x)))))


class Attention(nn.Module):
    """Causal self-attention, written out: the fused kernels warn about determinism and hide from the FLOP counter."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.norm = nn.LayerNorm(width)
        # No biases: a key bias has a gradient of zero, which is all rounding noise.
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        # The head count follows from the tensor, since a tensor-parallel rank holds only some heads.
        query, key, value = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(2, 3) * self.head_width**-0.5
        future = torch.full(scores.shape[2:], -torch.inf, dtype=scores.dtype, device=x.device).triu(1)
        mixed = (scores + future).softmax(-1) @ value
        return x.add(self.out(mixed.transpose(1, 2).flatten(2)))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.feed_forward = FeedForward(width)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.feed_forward(self.attention(x))
        return result


class ConvBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _convolution(channels, channels)
        self.second = _convolution(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.second(F.gelu(self.first(x))))


class MeanPool(nn.Module):
    """The mean over an image. AdaptiveAvgPool2d has no deterministic backward on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class MLP(nn.Module):
    def __init__(self, size: Sizes) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, size.width)
        self.blocks = nn.Sequential(*(FeedForward(size.width) for _ in range(size.depth)))
        self.head = nn.Linear(size.width, CLASSES)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(widened(self.stem(features))))
        return logits


class ConvNet(nn.Module):
    def __init__(self, size: Sizes) -> None:
        super().__init__()
        self.memory_format = torch.channels_last if size.memory_format == "channels_last" else torch.contiguous_format
        self.crop: nn.Module = nn.Identity()  # Where a spatial rank takes its rows.
        self.stem = _convolution(COLORS, size.width)
        self.blocks = nn.Sequential(*(ConvBlock(size.width) for _ in range(size.depth)))
        self.pool: nn.Module = MeanPool()
        self.head = nn.Linear(size.width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        rows = self.crop(images).contiguous(memory_format=self.memory_format)
        features = self.blocks(widened(self.stem(rows)))
        # The activation makes the gradient differ from pixel to pixel, so a row sent to the wrong place shows.
        logits: Tensor = self.head(self.pool(F.gelu(features)))
        return logits


class Transformer(nn.Module):
    def __init__(self, size: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.positions = nn.Parameter(torch.randn(SEQUENCE_LENGTH, size.width))
        self.blocks = nn.Sequential(*(TransformerBlock(size.width, size.heads) for _ in range(size.depth)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.norm(self.blocks(self.embedding(tokens) + self.positions))
        # One row a token. Linear would return a view of that anyway, which FSDP2 warns about.
        logits: Tensor = self.head(hidden.flatten(0, 1))
        return logits


Model = MLP | ConvNet | Transformer
MODELS: dict[str, type[Model]] = {"mlp": MLP, "convnet": ConvNet, "transformer": Transformer}


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy, without NLLLoss, which strict determinism may refuse on CUDA."""
    chosen = labels.reshape(-1, 1) == torch.arange(logits.shape[-1], device=logits.device)
    return -(widened(logits).log_softmax(-1) * chosen).sum(-1).mean()
