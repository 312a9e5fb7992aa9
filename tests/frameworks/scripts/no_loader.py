"""Draws its own batches, with the loss inside or outside the model."""

import torch
import torch.nn.functional as F
from common import DEVICE, SWITCHES, Points, network, say_weights

import lastgood


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, features, labels):
        return F.cross_entropy(self.network(features), labels)  # fails inside


def get_batch(number):
    chosen = torch.randint(40, (8,)) if number < 9 else torch.arange(40, 96)[torch.randperm(56)[:8]]
    return chosen.tolist(), (points.features[chosen].to(DEVICE), points.labels[chosen].to(DEVICE))


points = Points()
model = WithLoss() if "inside" in SWITCHES else network()
optimizer = torch.optim.AdamW(model.parameters())
for number in range(60):
    indices, (features, labels) = get_batch(number)
    if "marked" in SWITCHES:
        lastgood.set_epoch(7)
        features, labels = lastgood.step((features, labels), indices=indices)
        lastgood.track("features", features)
        lastgood.check(features.isfinite(), "features are finite")
    if "inside" in SWITCHES:
        loss = model(features, labels)
    else:
        logits = model(features)
        loss = F.cross_entropy(logits, labels)  # fails outside
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
say_weights(model)
