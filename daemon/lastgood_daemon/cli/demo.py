"""`lastgood demo`."""

import argparse
import importlib.util
import socket
import sys
import time
from dataclasses import replace

from lastgood import settings
from lastgood.errors import LastgoodError
from lastgood.records.kinds import Verdict
from lastgood.system.environment import PACKAGE_FOLDER
from lastgood_daemon.cli import run
from lastgood_daemon.terminal import say

SCRIPT = PACKAGE_FOLDER / "demo" / "train_cells.py"

add_arguments = run.add_watch_arguments


def main(options: argparse.Namespace) -> int:
    """Exits 0 if the fault was reproduced: the job itself is meant to fail, unless it runs under `skip`."""
    if importlib.util.find_spec("torch") is None:
        raise LastgoodError("the demo needs torch in this Python environment")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options.command, options.job = [*launcher, f"--master-port={port}", str(SCRIPT)], options.job or "demo"
    fate = "meet a bad batch" if settings.load(vars(options)).on_fault == "skip" else "fail"
    say(f"training on two ranks under torchrun; the job will {fate} in epoch 56")
    started = time.time()
    status = run.main(options)
    from lastgood_daemon.readers import lookup

    found = lookup.list_incidents(lookup.open_readers(replace(settings.load(vars(options)), archive=None)), options.job)
    return (
        0 if any(e.summary.time > started and e.summary.verdict == Verdict.REPRODUCED for e in found) else status or 1
    )
