"""`python -m benchmarks.gpu_report` writes one page on how lastgood does on this machine's GPUs, in under 9 minutes.

It needs no install and no network. Each part has a share of the time, and the page says if one ran out of it.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks.harness import LASTGOOD, ROOT, scratch

_TESTS = ("faults", "graphs", "cuda_only", "healthy_runs", "two_gpus", "surviving", "preconditions")
_ALL_SECONDS, _CHECKS_SECONDS, _GRACE_SECONDS = 510, 340, 10
_LAST_LINES = 40


class Part(NamedTuple):
    title: str
    command: list[str]
    seconds: float


class Outcome(NamedTuple):
    status: int | None  # None if it ran out of time
    seconds: float
    output: str


def _run(part: Part) -> Outcome:
    started = time.monotonic()
    with scratch() as (_, variables), tempfile.TemporaryFile("w+", errors="replace") as output:
        options = {"stdout": output, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
        process = psutil.Popen(part.command, cwd=ROOT, env=variables, **options)
        try:
            status = process.wait(part.seconds)
        except psutil.TimeoutExpired:
            status, started_by_it = None, [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)  # pytest then sums up what has run
            for left in psutil.wait_procs(started_by_it, _GRACE_SECONDS)[1]:
                left.kill()
        output.seek(0)
        return Outcome(status, time.monotonic() - started, output.read())


def _hardware() -> Iterator[str]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    yield from (f"- GPU {index}: {gpu.name}, {gpu.total_memory >> 30} GiB" for index, gpu in enumerate(gpus))
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        yield f"- Driver {subprocess.run(query, capture_output=True, text=True).stdout.strip()}"
    yield f"- {os.cpu_count()} cores, {platform.system()} {platform.release()}, Python {platform.python_version()}"
    yield f"- torch {torch.__version__}, CUDA {torch.version.cuda}"


def _section(part: Part, outcome: Outcome) -> str:
    verdict = {0: "passed", None: "ran out of time"}.get(outcome.status, "FAILED")
    shown = "\n".join(outcome.output.strip().splitlines()[-_LAST_LINES:])
    return f"## {part.title}: {verdict} after {outcome.seconds:.0f} s\n\n```text\n{shown}\n```\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    started, page = time.monotonic(), parser.parse_args().output
    if not torch.cuda.is_available():
        parser.exit(2, "this torch sees no GPU. Without one, there is `make test-simulated`\n")
    workers = str(max(1, min(8, (os.cpu_count() or 1) // 2)))
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=line", "-n", workers, "-m", "gpu and not simulated"]
    checks = [
        Part("Tests", [*pytest, *(f"tests/cuda/test_{name}.py" for name in _TESTS)], _CHECKS_SECONDS),
        Part("Self-test, beside the tests", [*LASTGOOD, "doctor", "--self-test"], _CHECKS_SECONDS),
    ]
    benchmark = [sys.executable, "-m", "benchmarks", "--quick", "overhead.under_skip", "overhead.fixed_cost"]
    with ThreadPoolExecutor() as pool:
        outcomes = list(zip(checks, pool.map(_run, checks), strict=True))
    alone = Part("Overhead, with the GPU to itself", benchmark, _ALL_SECONDS - (time.monotonic() - started))
    outcomes.append((alone, _run(alone)))
    head = [f"# lastgood on {torch.cuda.get_device_name()}, {time.strftime('%Y-%m-%d')}\n", *_hardware(), ""]
    page.write_text("\n".join([*head, *(_section(*each) for each in outcomes)]))
    print(f"{page.read_text()}\nWritten to {page}")
    return int(any(outcome.status != 0 for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
