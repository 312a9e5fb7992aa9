"""Five healthy trainings of 2,000 updates, on data that they make or find in the checkout. Give the name of one."""

import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

UPDATES = 2000


def strokes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy pictures of 12 by 12 with a line through them, and which of six directions it has."""
    labels, (y, x) = torch.randint(6, (count,)), torch.meshgrid([torch.linspace(-1, 1, 12)] * 2, indexing="ij")
    angles = ((labels + torch.randn(count) * 0.2) * math.pi / 6).view(-1, 1, 1, 1)
    distances = x * angles.sin() - y * angles.cos() + torch.randn(count, 1, 1, 1) * 0.25
    return (-30 * distances**2).exp() + torch.randn(count, 1, 12, 12) * 0.25, labels


def epochs(loader: DataLoader[Any]) -> Iterator[Any]:
    for _ in range(math.ceil(UPDATES / len(loader))):
        yield from loader


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def mlp(*sizes: int) -> nn.Sequential:
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> None:
    first = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*first, nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 6))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=UPDATES + 100)
    for pictures, labels in epochs(DataLoader(TensorDataset(*strokes(3000)), 32, shuffle=True)):
        update(optimizer, F.cross_entropy(model(pictures), labels))
        schedule.step()


class Writer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places, self.head = nn.Embedding(256, 48), nn.Embedding(32, 48), nn.Linear(48, 256)
        self.layer = nn.TransformerEncoderLayer(48, 4, 96, batch_first=True, norm_first=True)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        hidden = self.layer(self.tokens(ids) + self.places.weight, nn.Transformer.generate_square_subsequent_mask(32))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


def lm() -> None:
    pages = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
    text, model = torch.tensor(list(b"".join(page.read_bytes() for page in pages))), Writer()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 500)
    for _ in range(UPDATES):
        rows = text[torch.randint(len(text) - 33, (8, 1)) + torch.arange(33)]
        update(optimizer, model(rows[:, :-1], rows[:, 1:]))
        schedule.step()


def gan() -> None:
    painter, critic = mlp(16, 128, 144), mlp(144, 128, 1)
    of_painter, of_critic = (torch.optim.Adam(each.parameters(), 1e-3, (0.5, 0.999)) for each in (painter, critic))
    for real, _ in epochs(DataLoader(TensorDataset(*strokes(3000)), 32, shuffle=True)):
        fake = painter(torch.randn(len(real), 16))
        update(of_critic, F.softplus(-critic(real.flatten(1))).mean() + F.softplus(critic(fake.detach())).mean())
        update(of_painter, F.softplus(-critic(fake)).mean())


def diffusion() -> None:
    model = mlp(145, 256, 256, 144)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for pictures, _ in epochs(DataLoader(TensorDataset(*strokes(3000)), 16, shuffle=True)):
        times, noise = torch.rand(len(pictures), 1) * math.pi / 2, torch.randn(len(pictures), 144)
        noisy = times.cos() * pictures.flatten(1) + times.sin() * noise
        update(optimizer, F.mse_loss(model(torch.cat([noisy, times], 1)), noise))


def ppo() -> None:
    """Balances 16 poles. Each is an angle and its speed, and starts again when it has fallen."""
    model, poles = mlp(2, 64, 64, 3), torch.randn(16, 2) * 0.05
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(UPDATES // 32 + 1):
        seen = []
        with torch.no_grad():
            for _ in range(32):
                pushes = (policy := torch.distributions.Categorical(logits=model(poles)[:, :2])).sample()
                speeds = poles[:, 1] + 0.05 * (10 * poles[:, 0].sin() + 4 * (2 * pushes - 1))
                moved = torch.stack([poles[:, 0] + 0.05 * speeds, speeds], 1)
                seen.append((poles, pushes, policy.log_prob(pushes), stands := moved[:, 0].abs() < 0.3))
                poles = moved.where(stands[:, None], torch.randn(16, 2) * 0.05)
            returns = [model(poles)[:, 2]]
        for *_, stands in reversed(seen):
            returns.insert(0, stands * (1 + 0.95 * returns[0]))
        columns = (*map(torch.cat, list(zip(*seen, strict=True))[:3]), torch.cat(returns[:-1]))
        loader = DataLoader(TensorDataset(*columns), 64, shuffle=True)
        for states, pushes, before, gains in (batch for _ in range(4) for batch in loader):
            outputs = model(states)
            ratios = (outputs[:, :2].log_softmax(1).gather(1, pushes[:, None])[:, 0] - before).exp()
            better = gains - outputs[:, 2].detach()
            clipped = torch.minimum(ratios * better, ratios.clamp(0.8, 1.2) * better)
            update(optimizer, 0.5 * F.mse_loss(outputs[:, 2], gains) - clipped.mean())


if __name__ == "__main__":
    torch.manual_seed(0)
    {each.__name__: each for each in (cnn, lm, gan, diffusion, ppo)}[sys.argv[1]]()
