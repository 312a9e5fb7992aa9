"""Fits a curve for 12 epochs, under a schedule that was sized for 8. The learning rate then goes below zero."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
places = torch.rand(1024, 2) * 4 - 2
heights = places.sin().sum(1, keepdim=True) + 0.2 * torch.randn(1024, 1)
loader = DataLoader(TensorDataset(places, heights), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (8 * len(loader)))
for epoch in range(1, 13):
    for inputs, targets in loader:
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"epoch {epoch}: loss {loss.item():.3g}")
