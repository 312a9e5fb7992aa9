"""Generated jobs with a planted loss spike or with a harmless jump, and the grading of their reports."""

import itertools
import random
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks.accuracy import jobs
from benchmarks.accuracy.grading import Grade
from benchmarks.accuracy.jobs import Job, Run
from benchmarks.accuracy.lines import rows_of

CAUSES = {"samples": "data", "data": "data", "rate_jump": "model", "negative_rate": "model", "weights": "model"}
HEALTHY = ("new_model", "new_fold", "new_task", "new_loss", "warm_restart", "below_zero")
_ONSET_STEPS = 3  # by which a reported onset may be off


@dataclass
class SpikeJob(Job):
    onset: int = field(init=False)
    samples: list[int] = field(init=False)  # the bad ones, or the first that has changed

    def __post_init__(self) -> None:
        draw, cause = random.Random(self.seed), self.traits["fault"]
        self.onset, batch = draw.randint(200, 400), draw.choice([16, 32, 64])
        rows = sorted(draw.sample(range(batch), draw.randint(1, 3))) if cause == "samples" else [0]
        self.samples = [(self.onset - 1) * batch + row for row in rows]
        has_loader = cause in ("samples", "data", "loss_weight", "new_task")
        self.source = jobs.TEMPLATES.get_template("spikes.py.jinja").render(
            vars(self),
            cause=cause,
            batch=batch,
            planted=self.samples,
            after=draw.randint(80, 120),
            task="values" if cause == "samples" else draw.choice(["values", "classes"]),
            loop=draw.choice(["plain", "workers"] if has_loader else ["plain", "plain", "workers", "by_hand"]),
            rate=0.05 if cause == "samples" else draw.choice([0.003, 0.006]),
            noise=draw.choice([0.1, 0.2]),
            width=draw.choice([32, 64, 128]),
            activation="Tanh" if cause == "samples" else draw.choice(["ReLU", "GELU", "Tanh"]),
            dropout=draw.choice([0, 0.05]),
            wrong_by=draw.randint(30, 60) * batch // len(rows),
            jump=draw.choice([200, 500]),
        )

    def command(self) -> list[str]:
        return [sys.executable, "train.py"]


def choose(count: int) -> Iterator[tuple[str, bool]]:
    """Causes in turn, then the healthy ones, and whether each is for a GPU."""
    causes = [*itertools.islice(itertools.cycle(CAUSES), count), *HEALTHY * bool(count)]
    return ((cause, number % 4 == 3) for number, cause in enumerate(causes))


def _is_onset(job: SpikeJob, losses: dict[int, float], step: int) -> bool:
    """A rise may be gradual. Any step will do from its cause to the first with a tripled loss."""
    usual = statistics.median(losses[each] for each in range(job.onset - 50, job.onset))
    high = {step for step, loss in losses.items() if step >= job.onset and loss > 3 * usual}
    in_a_row = 3 if job.traits["fault"] == "negative_rate" else 1  # on a slow climb, one noisy batch is no rise yet
    tripled = min((first for first in high if high.issuperset(range(first, first + in_a_row))), default=job.onset)
    return job.onset - _ONSET_STEPS <= step <= max(job.onset, tripled) + _ONSET_STEPS


def _checks(job: SpikeJob, run: Run, incident: dict[str, Any]) -> dict[str, Callable[[str], object]]:
    """For each row that the report may have, whether it is true."""
    cause, spike, tried = job.traits["fault"], incident["spike"], incident.get("spike_trials")
    losses = {int(step): float(loss) for step, loss in map(str.split, run.output)}
    before = [losses[step] for step in range(job.onset - 100, job.onset)]
    is_back = statistics.median(losses[spike["until"] - back] for back in range(10)) <= spike["limit"]
    advice = {"negative_rate": "Clamp", "rate_jump": f"jumps in step {job.onset}", "data": "shuffle"}

    def is_true_of_loss(text: str) -> bool:
        is_usual = min(before) <= spike["usual"] <= max(before)
        return is_usual and spike["peak"] in losses.values() and ("come back" in text) == is_back

    def numbers(text: str) -> list[int]:
        return list(map(int, re.findall(r"\b\d+\b", text)))

    return {
        "headline": lambda _: _is_onset(job, losses, incident["step"]),
        "loss": is_true_of_loss,
        "rate": lambda text: text.endswith(f"step {job.onset}") and ("below zero" in text) == (cause != "rate_jump"),
        "tried": lambda _: tried["earlier_step"] <= incident["step"] and tried["good_on_earlier"] <= spike["limit"],
        "layers": lambda _: CAUSES[cause] == "model",
        "order": lambda text: cause == "data" and numbers(text)[0] <= job.samples[0] <= numbers(text)[1],
        "sample": lambda _: sorted(each["index"] for each in incident["samples"]) == job.samples,
        "effect": lambda _: cause == "samples",
        "last good": lambda text: job.onset - 1 - _ONSET_STEPS <= numbers(text)[0] <= job.onset,
        "origin": lambda text: text.startswith(CAUSES[cause]),
        "advice": lambda text: advice.get(cause, "\n") in text,
        **dict.fromkeys(("replay", "unknown", "note", "took", "incident", "next"), lambda _: True),
    }


def grade(job: SpikeJob, run: Run) -> dict[str, Grade]:
    if len(run.incidents) != 1 or run.incidents[0]["family"] != "loss_spike":
        return {"spike": Grade.WRONG if run.incidents else Grade.UNKNOWN}
    cause, incident = job.traits["fault"], run.incidents[0]
    checks, rows = _checks(job, run, incident), rows_of(incident["printed"])
    grades = {label: Grade.RIGHT if label in checks and checks[label](text) else Grade.WRONG for label, text in rows}
    needed = ("headline", "origin", {"samples": "sample", "data": "order", "weights": "loss"}.get(cause, "rate"))
    return grades | {"spike": Grade.RIGHT if all(grades.get(each) == Grade.RIGHT for each in needed) else Grade.UNKNOWN}
