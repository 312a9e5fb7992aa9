"""One trainer of the overhead benchmark. For each number on stdin it runs that many steps, and prints the times."""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_STEPS_OF_A_MODEL = 10
ON_GPU = DEVICE.type == "cuda"  # which needs far more work for a step of the same length


class LanguageModel(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.head = nn.Linear(width, words)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embed(tokens))).flatten(0, 1)


class LargeBatches(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.full((256, 3, 224, 224), index / 1000), torch.arange(256) % 10


class Corner(nn.Linear):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images[:, 0, 0, :16])


def cnn() -> tuple[nn.Module, Any]:
    widths, batch_size = ((3, 512, 1024, 2048), 256) if ON_GPU else ((3, 24, 48, 96), 32)
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in itertools.pairwise(widths)
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))
    data = TensorDataset(torch.randn(16 * batch_size, 3, 64, 64), torch.randint(10, (16 * batch_size,)))
    workers: Any = {"num_workers": 2, "pin_memory": True, "persistent_workers": True} if ON_GPU else {}
    return model, DataLoader(data, batch_size=batch_size, shuffle=True, **workers)


def lm() -> tuple[nn.Module, Any]:
    width, length, batch_size = (512, 512, 64) if ON_GPU else (128, 64, 8)
    text = torch.randint(6_000, (4096, length + 1))
    loader = DataLoader(TensorDataset(text[:, :-1], text[:, 1:]), batch_size=batch_size, shuffle=True)
    return LanguageModel(6_000, width), loader


def tiny() -> tuple[nn.Module, Any]:
    data = TensorDataset(torch.randn(4096, 16), torch.randint(4, (4096,)))
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)), DataLoader(data, batch_size=8, shuffle=True)


def with_extra(extra: Callable[[], Any]) -> tuple[nn.Module, Any]:
    """The tiny model, whose batches carry something more. It is made once, so that only lastgood pays for it."""
    (model, loader), made = tiny(), extra()
    return model, DataLoader(loader.dataset, batch_size=8, collate_fn=lambda rows: (*default_collate(rows), made))


def token_lists() -> list[list[int]]:
    return torch.randint(50_000, (16, 2048)).tolist()


def encoding() -> Any:
    """From a fast tokenizer, so it holds the offsets too."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(512)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)([" ".join(map(str, range(512)))] * 16, return_tensors="pt")


def tasks() -> tuple[nn.Module, Any]:
    """As in few-shot learning: each step has a loader of its own, and no two have one length."""
    model, loader = tiny()
    loaders = (DataLoader(Subset(loader.dataset, range(8 + task)), batch_size=8) for task in itertools.count())
    return model, (next(iter(each)) for each in loaders)


class Wide(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 4) for _ in range(2_500))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer(inputs) for layer in self.layers]).mean(0)


def many_fields() -> tuple[nn.Module, Any]:
    """A table whose 500 columns are collated one by one."""
    model, loader = tiny()
    columns = [{f"column_{number}": torch.randn(4) for number in range(498)} for _ in range(64)]
    return model, DataLoader([(*loader.dataset[row], extra) for row, extra in enumerate(columns)], batch_size=8)  # type: ignore[arg-type]


def large() -> tuple[nn.Module, Any]:
    return Corner(16, 10), DataLoader(LargeBatches(), batch_size=None, num_workers=1)


WORKLOADS: dict[str, Callable[[], tuple[nn.Module, Any]]] = {
    **{"cnn": cnn, "lm": lm, "tiny": tiny, "large": large, "tasks": tasks},
    "many_tensors": lambda: (Wide(), tiny()[1]),
    **{"many_fields": many_fields, "many_models": tiny},
    "lists": lambda: with_extra(token_lists),
    "encoding": lambda: with_extra(encoding),
    "dict": lambda: with_extra(lambda: dict(encoding())),
}


def endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def after_each_step(variant: str, model: nn.Module, folder: Path) -> Callable[[int, torch.Tensor, Any], None]:
    if variant == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(str(folder))

        def log(step: int, loss: torch.Tensor, _batch: Any) -> None:
            writer.add_scalar("loss", loss.item(), step)
            writer.add_scalar("gradient norm", nn.utils.clip_grad_norm_(model.parameters(), float("inf")).item(), step)

        return log
    if variant == "torch.save":
        return lambda step, _loss, batch: torch.save((batch, model.state_dict()), folder / f"{step % 2}.pt")
    if variant == "detect_anomaly":
        torch.autograd.set_detect_anomaly(True)
    if variant == "DebugUnderflowOverflow":
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model)
    return lambda *_: None


def hook_seconds() -> float:
    module = sys.modules.get("lastgood.intercept.boundary")
    return module.boundary.tracker.seconds if module else 0.0


def keeps_weights() -> bool:
    module = sys.modules.get("lastgood.intercept.boundary")
    spools = [each.spool for each in module.boundary.tracker.observers if hasattr(each, "spool")] if module else []
    return any((spool.folder / "weights").exists() for spool in spools)


def counts() -> Iterator[int]:
    """Rank 0 reads them, and tells the others."""
    while True:
        told = [int(sys.stdin.readline() or 0) if os.environ.get("RANK", "0") == "0" else 0]
        if "WORLD_SIZE" in os.environ:
            torch.distributed.broadcast_object_list(told, device=torch.device("cpu"))
        if not told[0]:
            return
        yield told[0]


def main(workload: str, variant: str, folder: Path) -> None:
    torch.manual_seed(0)
    model, loader = WORKLOADS[workload]()
    model.to(DEVICE)
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    extra, batches, step = after_each_step(variant, model, folder), endless(loader), 0
    for count in counts():
        started, in_hook = time.perf_counter(), hook_seconds()
        for _ in range(count):
            if workload == "many_models" and step % _STEPS_OF_A_MODEL == 0:  # as in a search over settings
                model, loader = tiny()
                optimizer, batches = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=1e-4), endless(loader)
            inputs, targets, *_ = batch = next(batches)
            loss = nn.functional.cross_entropy(model(inputs.to(DEVICE)), targets.to(DEVICE).flatten())
            optimizer.zero_grad()
            loss.backward()
            extra(step := step + 1, loss, batch)
            optimizer.step()
        if ON_GPU:
            torch.cuda.synchronize()
        times = {"seconds": time.perf_counter() - started, "hook": hook_seconds() - in_hook}
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps({**times, "keeps_weights": keeps_weights()}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2], Path(scratch))
