"""The fault: an edge in a TUDataset's files that leads past its graph's last node."""

from pathlib import Path

import torch
from common import FAULT, print_result
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

sizes = [4 + number % 5 for number in range(48)]
starts = [1 + sum(sizes[:number]) for number in range(48)]
edges = [(start + at, start + (at + 1) % size) for start, size in zip(starts, sizes, strict=True) for at in range(size)]
if FAULT:
    edges.append((starts[23], starts[23] + sizes[23] + 2))
files = {
    "A": [f"{one}, {other}" for one, other in sorted(edges)],
    "graph_indicator": [number + 1 for number, size in enumerate(sizes) for _ in range(size)],
    "graph_labels": [number % 2 for number in range(48)],
    "node_labels": [node % 3 for node in range(sum(sizes))],
}
(raw := Path("graphs/TOY/raw")).mkdir(parents=True, exist_ok=True)
for name, lines in files.items():
    (raw / f"TOY_{name}.txt").write_text("".join(f"{line}\n" for line in lines))
model = GCNConv(3, 2)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    for batch in DataLoader(TUDataset("graphs", "TOY"), batch_size=4, shuffle=True):
        optimizer.zero_grad()
        scores = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        torch.nn.functional.cross_entropy(scores, batch.y).backward()
        optimizer.step()
print_result(model)
