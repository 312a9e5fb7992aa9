"""The spool's file names and sizes, where a spool goes, and how much it may hold."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

from lastgood.settings import Settings
from lastgood.system.memory import memory_limit

FOLDER_PREFIX = "lastgood-spool-"

IDENTITY = "rank.json"
ENVIRONMENT = "environment.json"
START = "start.json"
LOADERS = "loaders.json"
ENDING = "ending.json"
LIMITS = "limits.json"
STOPPED = "stopped.json"  # the hook no longer records
FATAL_SIGNAL = "fatal.txt"
TERMINATED = "terminated.txt"
STACK = "stack.txt"
QUESTIONS = "questions"  # a pipe, by which the relay asks for PENDING
PENDING = "pending.json"
RELAY_LOCK = "relay.lock"
RELAY_PROCESS = "relay.pid"
RELAY_WARNING = "warning.json"
EARLY_REPORTS = "reports.json"
BLAMED = "blamed.json"
RELAY_STATE = "relay.json"
RELAY_LOG = "relay.log"
RELAY_STOP = "stop"  # `lastgood run` found no daemon to wait for
BATCHES = "batches"
FREE = "free"
VALUES = "values"
ARENA = "arena"
ARENA_HEADER = 64
WEIGHTS = "weights"
WEIGHTS_LAYOUT = "weights.json"
WEIGHTS_HEADER = 4096  # one float64 per slot: the step, plus a half if taken at the fault
SHARDS = "shards.json"  # written for another rank's fault
WORKERS = "workers"  # a folder for each loader worker, by its pid, with its STACK and its ring "fetching"
STAGE_INPUTS = "stage.json"
FROZEN_PREFIX = "frozen-"
FROZEN_REASON = "reason.json"
FROZEN_SPIKE = "spike.json"  # in place of a reason
SPIKES = "spikes.json"

STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGINFO  # type: ignore[attr-defined]

# Filled with spaces at the start and written in place, because the file system may be full by the end.
RESERVED_BYTES = {ENDING: 32 << 10, FATAL_SIGNAL: 4096, TERMINATED: 4096}

STEP_SLOTS = 1024
MAX_RATES = 2048  # one for each parameter group
RINGS = {  # name: slots, bytes per slot
    "fetches": (STEP_SLOTS, 3584),
    "steps": (STEP_SLOTS, 512),
    "ends": (STEP_SLOTS, 2560),
    "rng": (256, 10304),
    "rates": (128, 9 * MAX_RATES + 32),
    "events": (128, 4096),
    "fetching": (2, 8192),
    "counts": (2, 256),
    "memory": (STEP_SLOTS, 320),
}
ROW_WIDTH = 32  # float64 cells per step in VALUES: the commit word, then what the device measured
FIXED_BYTES = sum(slots * size for slots, size in RINGS.values()) + STEP_SLOTS * ROW_WIDTH * 8

SHARED_MEMORY = Path("/dev/shm")
_ROOMY = 512 << 20


def roots(settings: Settings) -> list[Path]:
    return [settings.spool_dir] if settings.spool_dir else [SHARED_MEMORY, Path(tempfile.gettempdir())]


def choose(settings: Settings, local_ranks: int) -> tuple[Path, int]:
    """Return the folder to create a spool in, and this rank's share of the node's budget in bytes.

    A small /dev/shm is left to the loader's workers, which cannot do without it.
    """
    *preferred, root = roots(settings)
    for candidate in preferred:
        if os.access(candidate, os.W_OK) and shutil.disk_usage(candidate).free >= _ROOMY:
            root = candidate
    root.mkdir(parents=True, exist_ok=True)
    node = min(settings.spool_budget, shutil.disk_usage(root).free // 4, memory_limit() // 4)
    return root, node // max(1, local_ranks)


def existing(settings: Settings, run: str | None = None) -> list[Path]:
    """The user's spools on this node, or those of one run."""
    found = []
    for root in roots(settings):
        for folder in root.glob(f"{FOLDER_PREFIX}{run + '-' if run else ''}*"):
            try:
                if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                    found.append(folder)
            except OSError:
                continue
    return sorted(set(found))
