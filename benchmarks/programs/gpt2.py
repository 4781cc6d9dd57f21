"""GPT-2 small, with random weights, on short random sequences."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import GPT2Config, GPT2LMHeadModel

dist.init_process_group("gloo")
torch.manual_seed(0)
config = GPT2Config()
model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
sequences = torch.randint(config.vocab_size, (256, 16))

for tokens in DataLoader(sequences, batch_size=2, sampler=DistributedSampler(sequences)):
    optimizer.zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
dist.destroy_process_group()
