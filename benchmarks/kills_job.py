"""The job of benchmarks/kills.py: forks one rank for each plan, so that torch is imported once, and fires the kills."""

import contextlib
import hashlib
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, default_collate

import lastgood
from lastgood.hook.state import file_pool
from lastgood.spool import layout
from lastgood.system import documents, processes

STEPS, ODD_STEP, ROWS = 120, 40, 4
Plan = dict[str, Any]


class Samples(torch.utils.data.Dataset):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __len__(self) -> int:
        return ROWS * (STEPS if self.plan["fate"] in ("healthy", "non_finite") else 5000)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        is_bad = self.plan["fate"] == "assert" and index == ROWS * self.plan["step"]
        filler = torch.full((70_000 if self.plan["large"] else 50,), float(index))  # large files are recycled
        return torch.randn(8), 9 if is_bad else index % 4, filler


def die_in_a_write(after: int) -> None:
    """Half of one batch reaches its file, which may be a reused one that still holds the rest of an older batch."""
    whole = file_pool.foreach_copy

    def copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        nonlocal after
        if (after := after - 1) < 0:
            whole(targets[:1], sources[:1])
            signal.raise_signal(signal.SIGKILL)
        whole(targets, sources)

    file_pool.foreach_copy = copy


def train(plan: Plan) -> str:
    log = os.open(f"{plan['name']}.batches", os.O_WRONLY | os.O_CREAT)

    def collate(samples: list[Any]) -> Any:
        batch = default_collate(samples)
        os.write(log, hashlib.sha1(b"".join(part.numpy().tobytes() for part in batch)).hexdigest().encode() + b"\n")
        return batch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 4))
    for step, (x, y, _) in enumerate(DataLoader(Samples(plan), ROWS, collate_fn=collate), 1):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        (loss * torch.nan if plan["fate"] == "non_finite" and step == ODD_STEP else loss).backward()
        for weight in model.parameters():
            if step != ODD_STEP:
                weight.data -= 0.1 * weight.grad
            weight.grad = None
        if step == 2:
            Path(f"{plan['name']}.started").touch()
        time.sleep(0.002 if plan["fate"] in ("healthy", "non_finite") else 0.0005)
    return hashlib.sha1(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest()


def be_rank(plan: Plan) -> None:
    os.environ["SLURM_JOB_ID"] = plan["name"]  # it names the incident's job
    if plan["fate"] == "mid_write":
        die_in_a_write(plan["step"])
    try:
        Path(f"{plan['name']}.weights").write_text(train(plan))
    except IndexError:
        os._exit(1)
    while not Path(f"{plan['name']}.survived").exists():
        time.sleep(0.01)
    os._exit(0)


def find(victim: str, rank: int) -> int | None:
    if victim == "relay":
        for spool in Path(os.environ["LASTGOOD_SPOOL_DIR"]).iterdir():
            if documents.read_if_there(spool / layout.IDENTITY).get("pid") == rank:
                return documents.read_if_there(spool / layout.RELAY_PROCESS).get("pid")
    elif victim == "standing daemon":
        return documents.read_if_there(Path("daemon.json")).get("pid")
    elif victim == "embedded daemon":
        siblings = psutil.Process(os.getppid()).children()
        return next((process.pid for process in siblings if "server.embedded" in str(process.cmdline())), None)
    return None


def kill(victim: str, rank: int) -> bool:
    """False if there is none just now, because the last one has yet to be replaced."""
    with contextlib.suppress(OSError, psutil.Error):
        if (pid := find(victim, rank)) and (started := processes.start_time(pid)):
            os.kill(pid, signal.SIGKILL)
            while processes.is_alive(pid, started):
                time.sleep(0.005)
            return True
    return False


def carry_out(plan: Plan) -> list[str]:
    """Returns the kills that were fired."""
    if (rank := os.fork()) == 0:
        be_rank(plan)
    while not Path(f"{plan['name']}.started").exists() and processes.start_time(rank):
        time.sleep(0.005)
    started, fired = time.monotonic(), []
    for delay, victim in sorted(plan["kills"]):
        time.sleep(max(0, started + delay - time.monotonic()))
        if victim.startswith("SIG"):
            os.kill(rank, signal.Signals[victim])
        elif kill(victim, rank):
            fired.append(victim)
    Path(f"{plan['name']}.survived").touch()
    if (status := os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])) < 0:
        fired.append(f"rank, {signal.Signals(-status).name}{' in a write' if plan['fate'] == 'mid_write' else ''}")
    return fired


def main(mode: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if mode == "reference":
        print(train({"name": "reference", "fate": "healthy", "large": False}))
        return
    if mode == "watch":
        lastgood.watch()
    print(json.dumps([kill for plan in json.loads(Path("plans.json").read_text()) for kill in carry_out(plan)]))
    sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
