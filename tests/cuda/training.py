"""A loop whose host runs ahead of its GPU. Plain words switch on faults, which strike sample 301, and variations."""

import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lastgood

SWITCHES, BAD, BAD_STEP = set(sys.argv[1:]), 301, 38
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
torch.cuda.set_device(device)
torch.backends.cudnn.deterministic = True
torch.manual_seed(0)

images, labels = torch.randn(512, 4, 4, 4), torch.arange(512) % 10
if "label" in SWITCHES:
    labels[BAD] = 10
if "nan" in SWITCHES:
    images[BAD] = float("nan")
width = 16384 if "large" in SWITCHES else 64
model = nn.Sequential(
    *(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Flatten()),
    *(nn.Linear(32, width), nn.Dropout(0.1), nn.ReLU(), nn.Linear(width, 10)),
).to(device, memory_format=torch.channels_last)
bare_model = model
if "RANK" in os.environ:
    dist.init_process_group(**({"backend": "gloo"} if "gloo" in SWITCHES else {"backend": "nccl", "device_id": device}))
    model = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model), device_ids=[device])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def batches():
    if "resident" in SWITCHES:
        return zip(images.to(device).split(8), labels.to(device).split(8), strict=True)
    data = TensorDataset(images, labels)
    return DataLoader(data, batch_size=8, sampler=range(rank, 512, world), num_workers=2, pin_memory=True)


for step, batch in enumerate(batches(), 1):
    if "resident" in SWITCHES:
        batch = lastgood.step(batch, indices=list(range(8 * step - 8, 8 * step)))
    if "save" in SWITCHES:
        torch.save(bare_model.state_dict(), f"step-{step}.pt")
    torch.cuda.set_sync_debug_mode("error" if "never_wait" in SWITCHES and step > 3 else "default")
    torch.cuda._sleep(20_000_000)  # lets the host run ahead
    inputs, targets = (tensor.to(device, non_blocking=True) for tensor in batch)
    with torch.autocast("cuda", torch.bfloat16, enabled="bfloat16" in SWITCHES):
        logits = model(inputs)
        loss = F.cross_entropy(logits, targets)  # fails
    if "check" in SWITCHES:
        lastgood.track("logits", logits)
        lastgood.check(torch.full((4,), step, device=device) != BAD_STEP, "not this step")
    if step == BAD_STEP and "kill" in SWITCHES:
        os.kill(os.getpid(), signal.SIGKILL)
    if step == BAD_STEP and "memory" in SWITCHES:
        torch.empty(1 << 42, device=device)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
torch.cuda.set_sync_debug_mode("default")
if rank == 0:
    print(hashlib.sha256(b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())).hexdigest())
if dist.is_initialized():
    dist.destroy_process_group()
