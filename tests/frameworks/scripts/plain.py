"""A hand-written loop with autocast, GradScaler, activation checkpointing and two optimizers."""

import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import DEVICE, SWITCHES, Points, network, say_weights
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def endless(loader):
    while True:
        yield from loader


def train(spawned_rank=None):
    if spawned_rank is not None:
        os.environ.update(
            RANK=str(spawned_rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=SWITCHES["spawn"]
        )
    if "watch" in SWITCHES:
        import lastgood

        lastgood.watch()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    model = network()
    if world > 1:
        dist.init_process_group("gloo")
    if "fsdp" in SWITCHES:
        from torch.distributed.fsdp import fully_shard

        for part in (model[0], model):
            fully_shard(part, mesh=dist.init_device_mesh(DEVICE, (world,)))
    elif world > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    parameters = list(model.parameters())
    optimizers = [torch.optim.AdamW(parameters[:2]), torch.optim.SGD(parameters[2:], lr=0.01, momentum=0.9)]
    mixed = "fsdp" not in SWITCHES
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20, enabled=mixed)  # the first steps overflow
    workers = {"num_workers": 1, "multiprocessing_context": SWITCHES["workers"]} if "workers" in SWITCHES else {}
    loader = DataLoader(
        Points(), 4, sampler=range(rank, 96, world), pin_memory=True, persistent_workers=bool(workers), **workers
    )
    for features, labels in itertools.islice(endless(loader), 40):
        features, labels = features.to(DEVICE, non_blocking=True), labels.to(DEVICE, non_blocking=True)
        with torch.autocast(DEVICE, torch.float16, enabled=mixed):
            logits = checkpoint(model, features, use_reentrant=False) if world == 1 else model(features)
            loss = F.cross_entropy(logits, labels)  # fails
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
    say_weights(model)
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in SWITCHES:
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train()
