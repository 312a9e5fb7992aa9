"""Names a process that multiprocessing started, so that a replay can find it again."""

import multiprocessing
from typing import Any, NamedTuple


class Spawned(NamedTuple):
    process_name: str
    target_name: str
    position: int | None  # the index that torch.multiprocessing gave it; other processes have none


def is_from_torch(process: Any) -> bool:
    return getattr(getattr(process, "_target", None), "__module__", None) == "torch.multiprocessing.spawn"


def identify(process: Any = None) -> Spawned:
    """The name and target of a process, by default the current one."""
    process = process or multiprocessing.current_process()
    target = getattr(process, "_target", None) or type(process).run
    name = getattr(target, "__qualname__", type(target).__qualname__)
    return Spawned(process.name, name, process._args[1] if is_from_torch(process) else None)
