"""Who this rank is, and how to start it again."""

import multiprocessing
import os
import platform
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from lastgood.guards import agreement
from lastgood.intercept import cells
from lastgood.records.spool import Identity
from lastgood.system import environment, pools, slurm
from lastgood.system.processes import start_time
from lastgood.system.spawning import identify
from lastgood.system.text import job_label
from lastgood.version import VERSION

_RUN_CELLS = "from lastgood.replay.surroundings.notebook import run_cells; run_cells()"


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    return next((int(variables[name]) for name in names if variables.get(name, "").isdigit()), None)


def _known_local_ranks(world_size: int) -> int | None:
    """The number of ranks on this node, or None. Lightning's launcher and `mp.spawn` do not say."""
    if told := _number(os.environ, "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        return told
    if (tasks := slurm.tasks_here(os.environ)) and _number(os.environ, "SLURM_NTASKS") == world_size:
        return tasks
    is_loopback = os.environ.get("MASTER_ADDR", "").startswith(("127.", "localhost", "::1"))
    return world_size if is_loopback and world_size > 1 else None


def local_ranks() -> int:
    """How many processes share the node's memory, at a guess."""
    world_size = _number(os.environ, "WORLD_SIZE") or launched_as()[1]
    return _known_local_ranks(world_size) or max(slurm.tasks_here(os.environ) or 1, min(world_size, 8))


def launched_as() -> tuple[int, int]:
    """The rank and the world's size. Before there is a process group, as the launcher told them."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return agreement.place_in_job()
    return _number(os.environ, "RANK", "LOCAL_RANK") or 0, _number(os.environ, "WORLD_SIZE") or 1


def _job_name(chosen: str | None, world_size: int) -> str | None:
    """The same on every node of a job."""
    rendezvous = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    name = chosen or os.environ.get("SLURM_JOB_ID") or (rendezvous if rendezvous != "none" else None)
    if not name and world_size > (_known_local_ranks(world_size) or 1) and "MASTER_ADDR" in os.environ:
        name = f"{os.environ['MASTER_ADDR']}-{os.environ.get('MASTER_PORT')}"
    return name


def _age_seconds() -> float:
    started = start_time(os.getpid())
    if started is None:
        return 0.0
    return float(Path("/proc/uptime").read_text().split()[0]) - started / os.sysconf("SC_CLK_TCK")


def _command() -> list[str]:
    if cells.ran.are_the_program:
        return [sys.executable, "-c", _RUN_CELLS]
    if (parent := multiprocessing.parent_process()) is None:
        return [sys.executable, *sys.orig_argv[1:]]
    # A spawned rank's own command line cannot be run again; its parent's can.
    return [sys.executable, *map(os.fsdecode, Path(f"/proc/{parent.pid}/cmdline").read_bytes().split(b"\0")[1:-1])]


def describe(cwd: str, job: str | None) -> Identity:
    rank, world_size = launched_as()
    parent = multiprocessing.parent_process()
    in_pool = pools.current_task() is not None
    launcher = (parent and parent.pid) or os.getppid()
    launched = parent is not None or "TORCHELASTIC_RUN_ID" in os.environ
    run = os.environ.get(environment.RUN)
    # The ranks of one attempt share a rendezvous address, whoever started them.
    meeting = f"{launcher}" if launched else os.environ.get("MASTER_PORT", "") if world_size > 1 else f"{os.getpid()}"
    starter = slurm.shared_step(os.environ) or run or os.environ.get("SLURM_JOB_ID", "")
    restart = _number(os.environ, "TORCHELASTIC_RESTART_COUNT") or 0
    script = Path(sys.argv[0]).stem if sys.argv and sys.argv[0] else "python"
    script = "notebook" if cells.ran.are_the_program else script
    return Identity(
        command=_command(),
        spawned=identify() if parent and not in_pool else None,
        in_pool=in_pool,
        cell=len(cells.ran.sources) or None,
        run=run,
        job=job_label(_job_name(job, world_size) or f"{script}-{run or meeting}"),
        attempt=f"{socket.gethostname()}/{starter}/{meeting}/{restart}",
        restart=restart,
        rank=rank,
        world_size=world_size,
        local_ranks=_known_local_ranks(world_size),
        host=socket.gethostname(),
        pid=os.getpid(),
        pid_started=start_time(os.getpid()),
        launcher=(launcher, start_time(launcher)) if launched else None,
        cwd=cwd,
        startup_seconds=_age_seconds(),
        versions={
            "lastgood": VERSION,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
        },
    )
