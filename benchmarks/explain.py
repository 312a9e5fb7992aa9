"""Time and peak memory of `lastgood explain` on a generated log of 1 GB, in several shapes."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ASSERT = (
    b"../aten/src/ATen/native/cuda/Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d: "
    b"block: [0,0,0], thread: [%d,0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
)
_ENDING = _ASSERT % 0 + b"[rank5]: RuntimeError: CUDA error: device-side assert triggered\n"
_LINES = {
    "training output": b"[default0]:2026-02-03 04:05:06 INFO epoch 3 step %d loss 0.4312 lr 3.0e-04 val_error 0.07\n",
    "one giant line": b"Epoch 3:  31%%|###       | %d/20000 [00:15<00:34,  4.00it/s, loss=0.41]",
    "all assert lines": _ASSERT,
    "coloured errors": b"\x1b[36m(Worker pid=77)\x1b[0m \x1b[31mAssertionError:\x1b[0m sample %d is empty, skipped\n",
}
# The child reads its own peak: the kernel's figure for a child starts at that of the process that forked it.
_CHILD = """
import argparse, sys
from lastgood_daemon.cli import explain
explain.main(argparse.Namespace(log=sys.argv[1], json=True))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), file=sys.stderr)
"""


def measure(quick: bool = False) -> list[tuple[str, str, str]]:
    """Returns rows of (figure, measured, target). `quick` reads a tenth as much."""
    size, label, limit = (10**8, "100 MB", 3) if quick else (10**9, "1 GB", 30)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for shape, line in _LINES.items():
            log = Path(folder, "job.log")
            _generate(log, line, size)
            seconds, peak = _explain(log)
            rows.append(
                (f"explain, {label}, {shape}", f"{seconds:.1f} s, {peak:.0f} MB", f"under {limit} s and 100 MB")
            )
    return rows


def _generate(log: Path, line: bytes, size: int) -> None:
    piece = b"".join(line % number for number in range(10_000))
    with log.open("wb") as stream:
        while stream.tell() < size:
            stream.write(piece)
        stream.write(_ENDING)


def _explain(log: Path) -> tuple[float, float]:
    start = time.perf_counter()
    command = [sys.executable, "-c", _CHILD, str(log)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - start
    finding = json.loads(done.stdout)
    if (finding["family"], finding["rank"]) != ("class_target", 5):
        raise RuntimeError(f"the log was misread: {finding}")
    return seconds, int(done.stderr.split()[-1]) * 1024 / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use 100 MB")
    for row in measure(parser.parse_args().quick):
        print(*row, sep=" | ")
