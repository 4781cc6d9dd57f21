"""A run of 5,000 steps that evaluates every 200 and saves every 1,000, in each framework. Usage: long_runs.py FRAMEWORK

--forget makes it go on with an empty optimizer after it has loaded its checkpoint, and Lightning forget sync_dist.
"""
import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--resume")
parser.add_argument("--forget", action="store_true")
args = parser.parse_args()
STEPS, EVALUATE, SAVE = 5000, 200, 1000
torch.manual_seed(0)
train_set, val_set = (TensorDataset(x, x[:, :4].argmax(1)) for x in (torch.randn(48_000, 8), torch.randn(32, 8)))
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, labels):
            return {"loss": F.cross_entropy(self.net(x), labels)}

    class Forget(TrainerCallback):
        def on_train_begin(self, *_, optimizer, **__):
            if args.forget:
                optimizer.state.clear()

    def collate(rows):
        return dict(zip(("x", "labels"), map(torch.stack, zip(*rows))))

    settings = TrainingArguments("out", use_cpu=True, report_to="none", max_steps=STEPS, save_steps=SAVE, eval_steps=EVALUATE, eval_strategy="steps")
    Trainer(Model(), settings, collate, train_set, val_set, callbacks=[Forget()]).train(resume_from_checkpoint=args.resume)


def lightning():
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch, _):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, _):
            self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]), prog_bar=True, sync_dist=not args.forget)

        def on_train_start(self):
            if args.forget:
                self.trainer.optimizers[0].state.clear()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-2)

    saver = L.pytorch.callbacks.ModelCheckpoint("out", every_n_train_steps=SAVE)
    fitter = L.Trainer(accelerator="cpu", strategy="ddp", devices=int(os.environ["WORLD_SIZE"]), max_steps=STEPS, val_check_interval=EVALUATE, check_val_every_n_epoch=None, callbacks=[saver], logger=False)
    fitter.fit(Model(), DataLoader(train_set, 8, shuffle=True), DataLoader(val_set, 8), ckpt_path=args.resume)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), DataLoader(train_set, 4))
    step = 0
    if args.resume:
        accelerator.load_state(args.resume)
        step = int(args.resume.rpartition("_")[2])
        loader = accelerator.skip_first_batches(loader, step)
        if args.forget:
            optimizer.state.clear()
    for x, y in loader:
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % SAVE == 0:
            accelerator.save_state(f"out/step_{step}")
        if step >= STEPS:
            break


def batches(step):
    rank, world = dist.get_rank(), dist.get_world_size()
    while step < STEPS:
        step += 1
        yield step, *train_set[step * 8 + rank : step * 8 + 8 : world]


def deepspeed():
    import deepspeed

    deepspeed.init_distributed(dist_backend="gloo")
    config = {"train_batch_size": 8, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}, "optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
    engine = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)[0]
    if args.resume:
        engine.load_checkpoint(args.resume, load_optimizer_states=not args.forget)
    for step, x, y in batches(engine.global_steps):
        engine.backward(F.cross_entropy(engine(x), y))
        engine.step()
        if step % SAVE == 0:
            engine.save_checkpoint("out")


def dcp():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    optimizer = torch.optim.AdamW(fully_shard(net).parameters())

    def state(step):
        return dict(zip(("model", "optimizer", "step"), (*get_state_dict(net, optimizer), step)))

    loaded, saving, for_saving = {"step": 0}, None, dist.new_group(backend="gloo")
    if args.resume:
        checkpoint.load(loaded := state(0), checkpoint_id=args.resume)
        set_state_dict(net, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        if args.forget:
            optimizer.state.clear()
    for step, x, y in batches(loaded["step"]):
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE == 0:
            if saving:
                saving.result()
            saving = checkpoint.async_save(state(step), checkpoint_id=f"out/{step}", process_group=for_saving)
    if saving:
        saving.result()


globals()[args.framework]()
