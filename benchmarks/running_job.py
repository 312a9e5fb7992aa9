"""A small job that trains on after its bad samples, whose NaN is made inside the model. It takes NAME=NUMBER words.

It writes `lost-RANK` when it meets one, `times-RANK` at its end, and a checkpoint from which it would resume.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

# After epoch `hold` it touches `held`, and waits until `go` exists. With `until`, it ends once `go` exists.
options = {"epochs": 300, "hold": 0, "until": 0, "bad": 1, "gpu": 0, "width": 8, "ballast": 0, "workers": 0}
options |= {"gradient": 0, "label": 0}  # the fault, in place of a NaN in the loss
options |= {name: int(value) for name, _, value in (word.partition("=") for word in sys.argv[1:])}
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device("cuda", RANK) if options["gpu"] else torch.device("cpu")
BAD = (41, 77)[: options["bad"]]


class Readings(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.files = [f"{number}.npy" for number in range(96)]
        self.rows = torch.rand(96, 4, generator=torch.Generator().manual_seed(0)) + 0.5
        if not options["label"]:
            self.rows[list(BAD)] = 0 if options["gradient"] else -1

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.rows[index], 3 if options["label"] and index in BAD else index % 3


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(4))
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Dropout(0.1), nn.Linear(width, 3))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.layers((rows * self.gain.exp()).sqrt())  # fails
        return scores


def is_told_to_go() -> bool:
    told = torch.tensor(float(os.path.exists("go")), device=DEVICE)
    if WORLD > 1:
        dist.all_reduce(told, dist.ReduceOp.MIN)
    return bool(told)


def main() -> None:
    if options["gpu"]:
        torch.cuda.set_device(DEVICE)
    if WORLD > 1:
        dist.init_process_group("nccl" if options["gpu"] else "gloo")
    torch.manual_seed(0)
    data, net, ballast = Readings(), Net(options["width"]).to(DEVICE), torch.ones(options["ballast"] << 18)
    sampler = DistributedSampler[int](data, WORLD, RANK)
    loader = DataLoader(
        data, 4, sampler=sampler, num_workers=options["workers"], persistent_workers=options["workers"] > 0
    )
    model = nn.parallel.DistributedDataParallel(net) if WORLD > 1 else net
    optimizer, times = torch.optim.SGD(net.parameters(), lr=0.001), []
    for epoch in range(torch.load("last.pt") if os.path.exists("last.pt") else 0, options["epochs"]):
        sampler.set_epoch(epoch)
        for rows, labels in loader:
            began = time.time()
            if (rows <= 0).any():
                with open(f"lost-{RANK}", "a") as lost:
                    print(epoch, began, file=lost)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(rows.to(DEVICE)), labels.to(DEVICE)).backward()
            for weight in net.parameters() if "LASTGOOD_ON_FAULT" not in os.environ else ():
                weight.grad = (
                    None if weight.grad is None else weight.grad.nan_to_num(0, 0, 0)
                )  # to have bits to compare
            optimizer.step()
            times.append(f"{began} {time.time() - began}\n")
        if RANK == 0:
            torch.save(epoch + 1, "last.pt")
        while epoch + 1 == options["hold"] and not is_told_to_go():
            Path("held").touch()
            torch.save(options["epochs"], "last.pt") if RANK == 0 else None
            time.sleep(0.1)
        if options["until"] and is_told_to_go():
            break
    Path(f"times-{RANK}").write_text("".join(times))
    weights = b"".join(weight.detach().cpu().numpy().tobytes() for weight in net.parameters())
    os.write(1, f"{hashlib.sha1(weights).hexdigest()} {len(ballast)}\n".encode())
    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()


main()
