"""Generated jobs that run out of memory under a small limit of their own, and the grading of their reports."""

import itertools
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks.accuracy import jobs
from benchmarks.accuracy.grading import Grade
from benchmarks.accuracy.jobs import Job, Run
from benchmarks.accuracy.lines import rows_of

_LEAKS = ("running_total", "list", "evaluation_total", "evaluation_list")
HEALTHY = ("cache", "size_finder")
# The row that gives each cause, and words of the right advice.
CAUSES = {
    "long_sample": ("size", "Truncate"),
    "running_total": ("leak", "detach"),
    "list": ("leak", "Reduce each"),
    "evaluation_total": ("leak", "no_grad"),
    "evaluation_list": ("leak", "Reduce each"),
    "workers": ("workers", "cache in the dataset"),
    "large_batch": ("parts", "smaller one"),
    "large_model": ("parts", "own state"),
    "fragments": ("fragments", "fragmented"),
}
_STACK_BYTES = 512 << 10  # the kernel counts the stack in the data size, but not against its limit


@dataclass
class MemoryJob(Job):
    room: int = field(init=False)
    kept: int = field(init=False)  # in each step, by a leak
    length: int = field(init=False)  # of the long sample

    def __post_init__(self) -> None:
        draw, cause = random.Random(self.seed), self.traits["fault"]
        self.planted, self.length = draw.randrange(96), draw.randint(3500, 9000)
        self.room = draw.randint(200, 400) << 20
        self.kept = self.room // draw.randint(50, 110)
        workers = 2 if cause == "workers" or (cause not in HEALTHY and draw.random() < 0.3) else 0
        self.source = jobs.TEMPLATES.get_template("memory.py.jinja").render(
            vars(self),
            cause=cause,
            healthy=HEALTHY,
            style=draw.choice(["globals", "function", "class"]),
            target=draw.choice(["tokens", "class"]),
            shuffle=draw.random() < 0.7,
            workers=f"num_workers={workers}, persistent_workers={cause == 'workers'}",
        )

    def command(self) -> list[str]:
        return ["env", "-u", "MALLOC_MMAP_THRESHOLD_", "-u", "MALLOC_TRIM_THRESHOLD_", sys.executable, "train.py"]


def choose(count: int) -> Iterator[tuple[str, bool]]:
    """Causes in turn, then the healthy ones, and whether each is for a GPU. Every second is, and has its own causes."""
    on_host = itertools.cycle(cause for cause in CAUSES if cause != "fragments")
    on_gpu = itertools.cycle(cause for cause in CAUSES if cause != "workers")
    for number in range(count + 2 * len(HEALTHY) * bool(count)):
        uses_gpu = number % 2 == 1
        cause = next(on_gpu if uses_gpu else on_host) if number < count else HEALTHY[(number - count) // 2]
        yield cause, uses_gpu


def _checks(job: MemoryJob, run: Run, incident: dict[str, Any]) -> dict[str, Callable[[str], object]]:
    """For each row that the report may have, whether it is true."""
    cause, memory, last = job.traits["fault"], incident.get("memory") or {}, max(map(int, run.output), default=0)
    growth, long, in_evaluation = memory.get("growth"), incident.get("long_sample"), cause.startswith("evaluation")

    def is_near(size: float, true: float) -> bool:
        return 0.5 * true <= size <= 2 * true

    def anything(_text: str) -> bool:
        return True

    return {
        "headline": lambda _: incident["step"] == last + (cause == "workers"),
        "error": lambda text: "did not fit" in text or "memory limit" in text,
        "failure": lambda text: cause != "long_sample" or text.endswith(f":{job.line('attends')}"),
        "memory": lambda text: (
            text.startswith("GPU" if job.on_gpu else "host") and memory["level"] <= memory["limit"] + _STACK_BYTES
        ),
        "growth": lambda text: (
            cause in _LEAKS and is_near(growth["per_step"], job.kept) and ("evaluation" in text) == in_evaluation
        ),
        "leak": lambda text: cause in _LEAKS and f"train.py:{job.line('keeps')}:" in text,
        "workers": lambda _: (
            cause == "workers" and all(is_near(each["growth"]["per_step"], job.kept / 2) for each in memory["workers"])
        ),
        "batch": lambda _: cause == "fragments",
        "fragments": lambda _: cause == "fragments",
        "parts": lambda _: cause.startswith("large") and (memory["model"]["weights"] > 1 << 20) == ("model" in cause),
        "sample": lambda text: cause == "long_sample" and text.startswith(f"Texts[{job.planted}]"),
        # The scores alone take 8 rows of 4 bytes for each pair of positions.
        "size": lambda _: long["length"] == job.length and 32 * (long["fits"] or 0) ** 2 < job.room,
        "origin": lambda text: cause == "long_sample" and text.startswith("data"),
        "advice": lambda text: CAUSES[cause][1] in text,
        **dict.fromkeys(("replay", "unknown", "note", "took", "incident", "next"), anything),
    }


def grade(job: MemoryJob, run: Run) -> dict[str, Grade]:
    if len(run.incidents) != 1:
        return {"cause": Grade.WRONG if run.incidents else Grade.UNKNOWN}
    cause, incident = job.traits["fault"], run.incidents[0]
    checks, rows = _checks(job, run, incident), rows_of(incident["printed"])
    grades = {label: Grade.RIGHT if label in checks and checks[label](text) else Grade.WRONG for label, text in rows}
    is_told = grades.get(CAUSES[cause][0]) == grades.get("advice") == Grade.RIGHT
    grades["cause"] = Grade.RIGHT if is_told and incident["family"] == "out_of_memory" else Grade.UNKNOWN
    warning = re.search(r"running out of .* and ([\d.]+) MiB is left", run.errors)
    if cause in _LEAKS:
        grades["warning"] = Grade.RIGHT if warning and float(warning[1]) * 2**20 >= job.room / 3 else Grade.UNKNOWN
    elif warning and cause != "workers":
        grades["warning"] = Grade.WRONG
    return grades
