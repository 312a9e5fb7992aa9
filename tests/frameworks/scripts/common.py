"""What the training scripts share. Each takes plain words as switches, and `bad=INDEX` for a bad label."""

import hashlib
import os
import sys

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

CLASSES = 4
SWITCHES = dict(word.partition("=")[::2] for word in sys.argv[1:])
BAD = int(SWITCHES.get("bad", -1))
DEVICE = "cuda" if "cuda" in SWITCHES else "cpu"


class Points(Dataset):
    def __init__(self, count=96, bad=BAD):
        self.labels = torch.arange(count) % CLASSES
        self.features = torch.randn(count, 6, generator=torch.Generator().manual_seed(count)) + self.labels[:, None]
        if bad >= 0:
            self.labels[bad] = CLASSES

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index] + 0.01 * torch.randn(6), self.labels[index]


class Stream(IterableDataset):
    def __init__(self):
        self.points = Points()

    def __iter__(self):
        for index in range(len(self.points)):
            yield (*self.points[index], index)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, CLASSES)).to(DEVICE)


def say(*words):
    """One write, so that the ranks' lines cannot mix."""
    os.write(1, f"\nresult {os.environ.get('RANK', os.environ.get('LOCAL_RANK', 0))} {words}\n".encode())


def say_weights(model):
    local = (getattr(value, "to_local", value.detach)() for value in model.state_dict().values())
    say(hashlib.sha256(b"".join(value.cpu().numpy().tobytes() for value in local)).hexdigest())
