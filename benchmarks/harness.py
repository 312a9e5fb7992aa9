"""What the benchmarks share: a scratch state folder, and the checkout's own lastgood."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

Row = tuple[str, str, str]  # the figure, what was measured, the target

ROOT = Path(__file__).resolve().parents[1]
LASTGOOD = [sys.executable, "-m", "lastgood_daemon"]


@contextlib.contextmanager
def scratch() -> Iterator[tuple[Path, dict[str, str]]]:
    """With default malloc settings, two identical processes differ by more than what is being measured."""
    search_path = [*(str(ROOT / name) for name in ("client", "daemon", "protos")), os.environ.get("PYTHONPATH")]
    with tempfile.TemporaryDirectory() as folder:
        yield (
            Path(folder),
            {
                **os.environ,
                "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
                "LASTGOOD_STATE_DIR": f"{folder}/state",
                "OMP_NUM_THREADS": "1",
                "PYTHONDONTWRITEBYTECODE": "",  # an installed package has its bytecode
                "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
                "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
            },
        )


def processes_of(variables: dict[str, str], containing: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            ours = process.environ().get("LASTGOOD_STATE_DIR") == variables["LASTGOOD_STATE_DIR"]
            if ours and containing in " ".join(process.cmdline()):
                found.append(process)
    return found
