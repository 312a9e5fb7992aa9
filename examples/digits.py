"""Classify scikit-learn's handwritten digits on two ranks. Run it with

    lastgood run -- torchrun --nproc-per-node 2 examples/digits.py

A few labels were checked in a spreadsheet whose author counted the digits as on a keyboard: 1 to 9, then 10
for the zero. The data is the test set of UCI's "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak, as scikit-learn ships it.
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

CORRECTIONS = {5: 5, 1025: 10, 1553: 8}


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)

    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    for index, label in CORRECTIONS.items():
        labels[index] = label
    training, held_out = random_split(TensorDataset(images, labels), [1500, 297])
    sampler: DistributedSampler[int] = DistributedSampler(training)
    loader = DataLoader(training, batch_size=16, sampler=sampler)

    layers = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(1, 6):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            loss = nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            right = layers(images[held_out.indices].to(device)).argmax(1).cpu() == labels[held_out.indices]
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: accuracy {right.float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
