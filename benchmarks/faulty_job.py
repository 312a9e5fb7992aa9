"""A small job of any size, with one of several faults. It prints its pid, and when its steps began and ended."""

import argparse
import atexit
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES, BATCH = 10, 8


class Net(nn.Module):
    def __init__(self, megabytes: int) -> None:
        super().__init__()
        width = max(16, megabytes * 10**6 // (4 * (1024 + CLASSES)))
        self.layers = nn.Sequential(nn.Linear(1024 if megabytes else 16, width), nn.ReLU(), nn.Linear(width, CLASSES))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.max() > 100:
            raise ValueError("an input is out of range")
        return self.layers(inputs)


def main(fault: str, step: int, megabytes: int, every: int) -> None:
    torch.manual_seed(0)
    rows, model = (step + 5) * BATCH, Net(megabytes)
    inputs, labels = torch.rand(rows, 1024 if megabytes else 16), torch.randint(CLASSES, (rows,))
    bad = slice(((every or step) - 1) * BATCH + 3, None, (every * BATCH) or rows)
    if fault == "label":
        labels[bad] = CLASSES
    elif fault in ("exception", "nan"):
        inputs[bad] = 1000 if fault == "exception" else torch.nan
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for number, (rows_in, targets) in enumerate(DataLoader(TensorDataset(inputs, labels), BATCH), 1):
        loss = nn.functional.cross_entropy(model(rows_in), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if number == 1:
            print(os.getpid(), time.time(), flush=True)
        if fault == "logging" and number == step:
            print({"loss": loss.item()}["accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=["label", "exception", "logging", "nan", "none"])
    parser.add_argument("--step", type=int, default=30, help="that meets the fault")
    parser.add_argument("--megabytes", type=int, default=0, help="of weights")
    parser.add_argument("--every", type=int, default=0, help="so many steps, in place of once")
    atexit.register(lambda: print(time.time(), flush=True))
    main(**vars(parser.parse_args()))
