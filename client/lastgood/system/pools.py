"""Names the task that a process pool's worker is running, in a way that a replay can repeat."""

import multiprocessing
import threading
from collections.abc import Callable, Mapping
from typing import Any

from lastgood.system import frames

FUTURES, JOBLIB, POOL = "concurrent.futures.process", "joblib.externals.loky.process_executor", "multiprocessing.pool"
_NUMBERS: dict[tuple[str, str], Callable[[Mapping[str, Any]], object]] = {  # by the worker's loop, from its variables
    (FUTURES, "_process_worker"): lambda loop: getattr(loop.get("call_item"), "work_id", None),
    (JOBLIB, "_process_worker"): lambda loop: getattr(loop.get("call_item"), "work_id", None),
    (POOL, "worker"): lambda loop: (loop["job"], loop["i"]) if "job" in loop else None,
}

running_inline: list[str] = []  # in a replay, which has no workers


def task_name(pool: str, number: object) -> str:
    return f"{pool} {number}"


def current_task() -> str | None:
    if running_inline:
        return running_inline[-1]
    if multiprocessing.parent_process() is None or threading.current_thread() is not threading.main_thread():
        return None
    for frame in frames.stack():
        if number_of := _NUMBERS.get((frame.module, frame.function)):
            number = number_of(frames.variables_of_pool_loop(frame))
            return None if number is None else task_name(frame.module, number)
    return None
