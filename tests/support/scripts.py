"""The start that many small training scripts share."""

import textwrap

from lastgood import quarantine_file

START = """
import os, random, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
first_state = torch.get_rng_state()
torch.manual_seed(0)
features, labels = torch.rand(128, 4) + 0.5, torch.arange(128) % 3
model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # updates

class Files(Dataset):
    def __init__(self):
        self.files = [f"{number}.png" for number in range(128)]
    def __len__(self):
        return len(self.files)
    def __getitem__(self, index):
        return features[index], labels[index]
"""


def run(space, source, *arguments, **options):
    """Returns the script, and the report as its user sees it."""
    script = space.write(START + textwrap.dedent(source))
    report = space.run(script, *arguments, **options).stderr
    print(report[-3000:])
    return script, " ".join(report.split())


def summary(incident):
    return incident["verdict"], incident["origin"], [sample["index"] for sample in incident["samples"]]


def names(incident):
    return [sample["name"] for sample in incident["samples"]]


def quarantined(space):
    texts = (path.read_text() for path in space.state.rglob("quarantine.txt"))
    return [int(line.split()[0]) for text in texts for line in text.splitlines() if line[:1].isdigit()]


def edit(script, old, new):
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


def listed_in(path):
    """The indices in each section of a quarantine file."""
    return {dataset: set(entries) for dataset, entries in quarantine_file.read(path).items()}
