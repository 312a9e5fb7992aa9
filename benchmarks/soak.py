"""Trains on several ranks under a standing daemon, and checks that memory, open files and the spool stay flat.

python -m benchmarks.soak --ranks 8 --minutes 20
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.jobs import LASTGOOD, Workspace, launcher, wait_for

SCRIPT = """
    import os, time, torch, torch.distributed as dist
    from torch.utils.data import DataLoader, TensorDataset

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    data = TensorDataset(torch.randn(256, 16), torch.randint(4, (256,)))
    train, valid = DataLoader(data, 8, shuffle=True), DataLoader(data, 64)
    steps, stop = 0, torch.zeros(1)
    while not stop:
        for loader in (train, valid):
            model.train(loader is train)
            for x, y in loader:
                with torch.set_grad_enabled(model.training):
                    loss = torch.nn.functional.cross_entropy(model(x), y)
                if model.training:
                    loss.backward()
                    for weight in model.parameters():
                        weight.data -= 0.01 * weight.grad
                        weight.grad = None
                steps += 1
                time.sleep(0.1)
        open(f"rank-{dist.get_rank()}-{os.getpid()}", "w").write(str(steps))
        stop.fill_(os.path.exists("stop"))
        dist.all_reduce(stop)
    dist.destroy_process_group()
"""
ALLOWED_GROWTH = {"MB": lambda first: max(2.0, 0.02 * first), "files": lambda first: 2}


def sample(groups: dict[str, list[psutil.Process]], spools: Path) -> dict[tuple[str, str], float]:
    """The largest of each kind of process, and all spools together."""
    figures = {}
    for name, processes in groups.items():
        # Without mapped libraries: the kernel may drop their pages, which would hide growth.
        memory = [process.memory_info() for process in processes]
        figures[f"{name} private", "MB"] = max(info.rss - info.shared for info in memory) / 1e6
        figures[f"{name} open", "files"] = max(process.num_fds() for process in processes)
    sizes = []
    for path in spools.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_blocks * 512)
    return {
        **figures,
        ("spools", "MB"): sum(sizes) / 1e6,
        ("spool per rank", "files"): len(sizes) / len(groups["rank"]),
    }


def soak(space: Workspace, ranks: int, seconds: float) -> bool:
    script, samples = space.write(SCRIPT), []
    with space.daemon() as daemon, open(space.root / "job.log", "w") as log:
        command = [*LASTGOOD, "run", "--daemon", daemon.address, "--", *launcher(ranks, "--max-restarts=0"), script]
        job = space.start(*command, stdout=log, stderr=log)
        wait_for(lambda: len(list(space.cwd.glob("rank-*"))) == ranks, "every rank's first epoch", 600)
        groups = {
            "rank": [psutil.Process(int(path.name.rpartition("-")[2])) for path in space.cwd.glob("rank-*")],
            "relay": space.processes("lastgood.relay"),
            "daemon": [psutil.Process(daemon.pid)],
            "run": [psutil.Process(job.pid)],
        }
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            samples.append(sample(groups, space.spools))
            time.sleep(min(5, seconds / 40))
        (space.cwd / "stop").touch()
        status = job.wait(120)
    steps = sum(int(path.read_text()) for path in space.cwd.glob("rank-*"))
    warnings = [line for line in (space.root / "job.log").read_text().splitlines() if line.startswith("lastgood:")]
    incidents = space.ask("list")
    print(
        f"{ranks} ranks, {len(groups['relay'])} relays, {seconds / 60:g} minutes, {steps} steps, exit status {status}"
    )
    print(f"{len(incidents)} incidents, {len(warnings)} warnings", *warnings, sep="\n")
    print(f"{'median of':24}{'first quarter':>14}{'last quarter':>14}")
    quarter, flat = max(1, len(samples) // 4), True
    for name, unit in samples[0]:
        first, last = (
            statistics.median(s[name, unit] for s in part) for part in (samples[:quarter], samples[-quarter:])
        )
        grows = last - first > ALLOWED_GROWTH[unit](first)
        flat &= not grows
        print(f"{f'{name}, {unit}':24}{first:14.1f}{last:14.1f}{'  grows' if grows else ''}")
    return flat and not (status or incidents or warnings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Workspace(Path(folder))) as space:
        return 0 if soak(space, options.ranks, options.minutes * 60) else 1


if __name__ == "__main__":
    sys.exit(main())
