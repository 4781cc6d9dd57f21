"""A small transformer's training script, and edits of it, for the tests that compare a script with its base."""

import subprocess

SCRIPT = """\
import math, sys
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.proj = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(len(x), 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1)
        scores = scores * (1 / math.sqrt(8))
        scores = scores.masked_fill(torch.ones(6, 6).tril() == 0, float("-inf"))
        mixed = F.dropout(scores.softmax(-1), P, self.training) @ v
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(x))
        return x + self.down(hidden)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Embedding(11, 16), nn.ModuleList([Block(), Block()]), nn.Linear(16, 11)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

P, PARTS = 0.0, 1
dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model()
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.9, 0.999))
data = torch.Generator().manual_seed(dist.get_rank())
for step in range(1, 7):
    batch = torch.randint(11, (8, 7), generator=data)
    optimizer.zero_grad()
    for part in batch.chunk(PARTS):
        logits = model(part[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten())
        (loss / PARTS).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
"""

_BY_HAND = SCRIPT[SCRIPT.index("scores = q @") : SCRIPT.index("\n        x = x + self.proj")]
FUSED_ATTENTION = _BY_HAND, "mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=P, is_causal=True)"
SCALE_OFF = "(1 / math.sqrt(8))", "(1.02 / math.sqrt(8))"


def edited(*edits, source=SCRIPT):
    """Each edit is a text that must occur, and what replaces it."""
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    return source


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, files):
    """Makes the repository if there is none, and returns the commit."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "A commit")
    return git(folder, "rev-parse", "HEAD").strip()
