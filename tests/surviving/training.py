"""A job with BatchNorm and AdamW, whose sample 27 is bad in a chosen way. It prints a digest of all that it learned."""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import lastgood

parser = argparse.ArgumentParser()
parser.add_argument("fault", choices=["none", "index", "forward", "backward", "exception"])
parser.add_argument("--wrap", choices=["ddp", "fsdp1", "fsdp2", "by_hand"])
parser.add_argument("--leave-out", action="store_true", help="the bad sample's update")
parser.add_argument("--end-before", action="store_true", help="that update")
parser.add_argument("--resume", help="a bundle, in place of training")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--optimizer", default="plain", choices=["plain", "foreach", "fused", "closure", "scaler"])
parser.add_argument("--compile", metavar="BACKEND")
parser.add_argument("--gains", type=int, default=4)
parser.add_argument("--epochs", type=int, default=1)
options = parser.parse_args()
BAD, SIZE, ROWS = 27, 48, 4
ranks, gpus = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.device_count()
device = torch.device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu")
if gpus:
    torch.cuda.set_device(device)


class Readings(Dataset):
    def __init__(self):
        self.values, self.paths = torch.rand(SIZE, 4) + 1, [f"readings/{index}.csv" for index in range(SIZE)]
        planted = {"index": (0, 9.0), "forward": (1, -1.0), "backward": (2, 0.0), "exception": (3, -1.0)}
        if options.fault in planted:
            self.values[BAD, planted[options.fault][0]] = planted[options.fault][1]

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.values[index], index % 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bins, self.gain = nn.Embedding(8, 4), nn.Parameter(torch.ones(options.gains))
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, values):
        if options.fault == "exception" and (values[:, 3] < 0).any():
            raise ValueError("a width below zero")
        binned = self.bins((values[:, 0] * 3).long())
        return self.layers(binned + values[:, 1:2].log() + (self.gain * values[:, 2:3]).sqrt())


def wrapped(model):
    if options.wrap == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if options.wrap == "fsdp1":
        return torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=device)
    if options.wrap == "fsdp2":
        mesh = torch.distributed.init_device_mesh(device.type, (ranks,))
        torch.distributed.fsdp.fully_shard(model.layers, mesh=mesh)
        torch.distributed.fsdp.fully_shard(model, mesh=mesh)
    return model


def train():
    bad_update = BAD // (ROWS * ranks) // options.accumulate
    for _ in range(options.epochs):
        for step, (values, labels) in enumerate(loader):
            if step // options.accumulate == bad_update and options.end_before:
                return
            if step // options.accumulate == bad_update and options.leave_out:
                continue

            def closure(values=values.to(device), labels=labels.to(device)):  # noqa: B008
                loss = F.cross_entropy(call(values), labels)
                scaler.scale(loss).backward()
                return loss

            if options.optimizer != "closure":
                closure()
            if (step + 1) % options.accumulate == 0:
                for parameter in model.parameters() if options.wrap == "by_hand" else ():
                    dist.all_reduce(parameter.grad)
                optimizer.step(closure) if options.optimizer == "closure" else scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()


if ranks > 1:
    import torch.distributed.fsdp

    dist.init_process_group("gloo")
torch.manual_seed(0)
data = Readings()
loader = DataLoader(data, ROWS, sampler=DistributedSampler(data, shuffle=False) if ranks > 1 else None)
model = wrapped(Model().to(device))
call = torch.compile(model, backend=options.compile) if options.compile else model
kind = {options.optimizer: True} if options.optimizer in ("foreach", "fused") else {"foreach": False}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **kind)
scaler = torch.amp.GradScaler(device.type, growth_interval=4, enabled=options.optimizer == "scaler")
try:
    lastgood.load_state(options.resume, model, optimizer) if options.resume else train()
except lastgood.BadBatchError as error:
    torch.ones(1, device=device).item()  # the context lives
    os.write(2, f"caught: {error}\n".encode())
    raise
finally:
    held = [
        *model.parameters(),
        *model.buffers(),
        *(t for state in optimizer.state.values() for _, t in sorted(state.items())),
    ]
    local = [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().cpu() for tensor in held]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in local)).hexdigest()[:16]
    finite = all(tensor.isfinite().all() for tensor in local)
    os.write(1, f"rank {os.environ.get('RANK', 0)}: {digest}, finite {finite}, scale {scaler.get_scale()}\n".encode())
    if ranks > 1 and options.wrap == "ddp":
        dist.barrier()  # or torchrun ends a rank before it has printed
