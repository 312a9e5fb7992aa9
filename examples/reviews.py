"""Rates reviews, under a memory limit of its own. One review is far too long; with `--leak`, a total keeps tensors."""

import resource
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

LEAKS = "--leak" in sys.argv


class Reviews(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.files = [f"reviews/{number:04d}.txt" for number in range(4000)]
        self.lengths = {} if LEAKS else {1207: 9000, 3310: 5200}

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.arange(self.lengths.get(index, 40 + index % 40)) % 100, index % 5


def pad(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    words, stars = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(list(words), batch_first=True), torch.tensor(stars)


class Rater(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.read, self.rate = nn.Embedding(100, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(words)
        hidden = torch.softmax(hidden @ hidden.transpose(1, 2), -1) @ hidden
        return self.rate(self.read(hidden[:, -40:])[0][:, -1])


torch.manual_seed(0)
model = Rater()
optimizer = torch.optim.Adam(model.parameters())
used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (400 << 20), resource.RLIM_INFINITY))

total = torch.zeros(())
for _ in range(4):
    for words, stars in DataLoader(Reviews(), 8, collate_fn=pad):
        loss = nn.functional.cross_entropy(model(words), stars)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss if LEAKS else loss.detach()
