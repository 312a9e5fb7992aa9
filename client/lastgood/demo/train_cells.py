"""The job behind `lastgood demo`: it finds cells in small synthetic slides, and knows nothing of lastgood.

The augmentations grow stronger with each epoch. One slide has a dark corner, and in time the brightness
jitter pushes it below zero, where the gamma correction makes NaN of it.
"""

import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

EPOCHS, SLIDES, SIZE = 80, 16, 24


def dim(image: torch.Tensor, epoch: int) -> torch.Tensor:
    return image - epoch * random.uniform(0.00099, 0.001)


def random_gamma(image: torch.Tensor) -> torch.Tensor:
    return image.pow(random.uniform(0.8, 1.25))


class Slides(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self) -> None:
        rows, columns = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
        centres = torch.randint(5, SIZE - 5, (2, SLIDES, 1, 1, 1))
        self.masks = ((rows - centres[0]) ** 2 + (columns - centres[1]) ** 2 < 20).float()
        self.images = 0.25 + 0.2 * torch.rand(self.masks.shape) + 0.45 * self.masks
        self.images[11, :, :4, :6] = 0.0552
        self.paths = [f"slides/{number:04}.png" for number in range(SLIDES)]
        self.epoch = 0

    def __len__(self) -> int:
        return SLIDES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return random_gamma(dim(self.images[index], self.epoch)), self.masks[index]


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    torch.manual_seed(0)
    random.seed(rank)
    slides = Slides()
    sampler: DistributedSampler[int] = DistributedSampler(slides)
    loader = DataLoader(slides, batch_size=4, sampler=sampler)
    layers = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1), nn.Sigmoid())
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, EPOCHS + 1):
        sampler.set_epoch(epoch)
        slides.epoch = epoch
        for images, masks in loader:
            loss = nn.functional.binary_cross_entropy(model(images.to(device)), masks.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0 and epoch % 5 == 0:
            print(f"epoch {epoch:2}  loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
