"""A scan by limits against only iterating the loader, and against ten times the data."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.harness import LASTGOOD, Row, processes_of, scratch

_SCRIPT = """
import sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

class Pictures(Dataset):
    def __len__(self):
        return int(sys.argv[1])

    def __getitem__(self, index):
        image = torch.randint(256, (3, 64, 64), dtype=torch.uint8).flip(2).float() / 255
        return (image - 0.5) / 0.25, index % 10

loader = DataLoader(Pictures(), batch_size=32)
if sys.argv[2:] == ["iterate"]:
    started = time.monotonic()
    for batch in loader:
        pass
    sys.exit(print(time.monotonic() - started))
model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 10))
for images, labels in loader:
    nn.functional.cross_entropy(model(images), labels).backward()
"""


def _scan(script: Path, size: int, variables: dict[str, str]) -> tuple[float, float]:
    """The sweep's seconds, and the scanning process's peak memory in MB."""
    command = [*LASTGOOD, "scan", "--json", "--", sys.executable, str(script), str(size)]
    process, peak, scanning = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE), 0, []
    while process.poll() is None:
        time.sleep(0.2)
        try:
            scanning = scanning or [p for p in processes_of(variables, str(script)) if "scan" not in p.cmdline()]
            peak = max([peak, *(p.memory_info().rss for p in scanning)])
        except psutil.Error:
            scanning = []
    (loader,) = json.loads(process.communicate()[0])["loaders"]
    assert loader["method"] == "limits" and loader["limits"]
    return loader["limit_seconds"], peak / 1e6


def measure(quick: bool = False) -> list[Row]:
    size = 3_000 if quick else 10_000
    with scratch() as (folder, variables):
        script = folder / "pictures.py"
        script.write_text(_SCRIPT)
        iterate = [sys.executable, str(script), str(size), "iterate"]
        pairs = [
            (_scan(script, size, variables), float(subprocess.check_output(iterate, env=variables))) for _ in range(3)
        ]
        seconds, memory = statistics.median(scan[0] for scan, _ in pairs), pairs[0][0][1]
        more_seconds, more_memory = _scan(script, 10 * size, variables)
    return [
        (
            "Scan by limits, against only iterating",
            f"{statistics.median(scan[0] / bare for scan, bare in pairs):.2f}x",
            "1.2x",
        ),
        (f"Scan of {10 * size:,} samples, against {size:,}", f"{more_seconds / seconds:.1f}x", "10x"),
        ("Its peak memory, for the fewer and the more", f"{memory:.0f}, {more_memory:.0f} MB", "flat"),
    ]
