"""Train for about a minute on the logarithms of sensor readings. Run it with

    lastgood run --on-fault skip -- python examples/long_run.py

One recording has a negative reading. It looks like any other number, until the model takes its logarithm.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Recordings(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.files = [f"recordings/{number:03}.npy" for number in range(512)]
        self.readings = torch.rand(512, 64) + 0.5
        self.readings[203, 7] = -1

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.readings[index], index % 2


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    loader = DataLoader(Recordings(), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003)
    for epoch in range(1, 301):
        for readings, labels in loader:
            loss = nn.functional.cross_entropy(model(readings.to(device).log()), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 100 == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # leaves a core idle for the replay, as a job on a GPU would
    main()
