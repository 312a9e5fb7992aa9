"""`python -m benchmarks [--quick] [NAME ...]` prints each figure beside its target. Run it on an idle machine."""

import argparse
import importlib
import os
import platform
import re
from pathlib import Path

import torch

NAMES = ("overhead", "counts", "verdict", "beside", "trainings", "commands", "scan", "explain", "scale", "archive")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; or a part, as overhead.lm")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and less data")
    options = parser.parse_args()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{os.cpu_count()} cores of {processor[1] if processor else platform.machine()}, {gpu}, ", end="")
    print(f"Python {platform.python_version()}, torch {torch.__version__}\n")
    print("| Figure | Measured | Target |\n|---|---|---|")
    for name in options.names or NAMES:
        module, _, part = name.partition(".")
        for row in getattr(importlib.import_module(f"benchmarks.{module}"), part or "measure")(options.quick):
            print(f"| {' | '.join(row)} |", flush=True)


main()
