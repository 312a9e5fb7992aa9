"""Checks each printed line of a report against the job's script and its own log. A kind without a check is wrong."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.accuracy.answers import ANSWERS, SKIPPED, Answer, failing_trips, first_ranks
from benchmarks.accuracy.jobs import Job, Run, Trip

_LABEL_WIDTH = 12
_HEADLINE = re.compile(
    r"lastgood: (?:rank (?P<rank>\d+)|the job) (?:failed|went non-finite|stalled)"
    r"(?: in (?:epoch (?P<epoch>\d+), )?step (?P<step>\d+)(?: \(optimizer step (?P<update>\d+)\))?)?\. [A-Z][\w ]+\.$"
)
# Graded from the JSON by `grading`, or saying nothing of the job.
GRADED_ELSEWHERE = ("first NaN", "first inf", "sample", "made by", "origin", "advice", "family")
_NO_CLAIM = ("unknown", "replay", "in replay", "took", "next", "incident", "bundle", "page")
_NOTES = {  # with the traits, of which the job must have one
    "the replay ran the job's own copy": {("edited", "yes")},
    "fetching the samples again gave another batch": {("augment", "own"), ("order", "unseeded")},
    "the dataset's random numbers cannot be repeated": {("augment", "own")},
    "the replay did not reach step": set(),
    "the recorded batches alone do not fail": set(),
    "weights that the job had already made non-finite": {
        ("fault", name) for name, answer in ANSWERS.items() if answer.family == "non_finite"
    },
}


def rows_of(text: str) -> list[tuple[str, str]]:
    """The labels and texts of a printed report. The stacks of a hang, which follow an empty line, are Python's own."""
    head, *lines = text.partition("\n\n")[0].splitlines()
    rows = [("headline", head)]
    for line in lines:
        if line[:_LABEL_WIDTH].strip():
            label = re.match(r"  (also failed|last good|first \w+|made by|in replay|rank \d+|\S+) *", line)
            rows.append((label[1], line[label.end() :]) if label else (line, ""))
        else:
            rows[-1] = rows[-1][0], f"{rows[-1][1]} {line.strip()}"
    return rows


def _ranks_in(text: str) -> set[int]:
    return set(map(int, re.findall(r"\d+", text)))


def _is_close(printed: str, value: float | None) -> bool:
    return value is not None and math.isclose(float(printed), value, rel_tol=0.02)


@dataclass
class LineChecks:
    job: Job
    run: Run
    answer: Answer
    incident: dict[str, Any]
    is_repeat: bool = False  # a job that runs on meets its sample again, and may get a further report

    @property
    def _ranks(self) -> list[int]:
        return list(self.run.trips) if self.incident["rank"] is None else [self.incident["rank"]]

    @property
    def _trips(self) -> list[Trip]:
        if self.is_repeat:
            return [trip for rank in self._ranks for trip in self.run.trips[rank] if trip.is_faulty]
        return [trip for rank in self._ranks for trip in failing_trips(self.job, self.run, self.answer, rank)]

    def _trip(self, number: int) -> Trip:
        return self.run.trips[self._ranks[0]][number - 1]

    def of_headline(self, text: str) -> dict[str, bool | None]:
        """None for what it does not say."""
        if not (said := _HEADLINE.match(text)):
            return {"headline": False}
        step = int(said["step"] or 0)
        trips = [trip for trip in self._trips if trip.number == step] or self._trips
        first = bool(trips) if self.is_repeat else self.incident["rank"] in first_ranks(self.job, self.run, self.answer)
        return {
            "rank": said["rank"] and first,
            "step": said["step"] and any(trip.number == step for trip in trips),
            "epoch": said["epoch"] and any(trip.epoch == int(said["epoch"]) for trip in trips),
            "optimizer step": said["update"] and any(trip.update == int(said["update"]) for trip in trips),
        }

    def _failure(self, text: str) -> bool:
        if values := re.search(r" in \w+ (?:is|are) ([^;]+); allowed", text):
            is_shifted = self.job.traits["fault"] in ("shifted_label", "every_batch")  # by that value, or by 3
            least = 3 if self.job.traits["fault"] == "every_batch" else int(self.job.bad_value)
            return all(least <= int(value) <= least + 2 * is_shifted for value in values[1].split(", "))
        return self.answer.family == "stall" or self._error(text)

    def _error(self, text: str) -> bool:
        if re.fullmatch("the (loss|gradient) is not finite", text):
            return self.answer.family == "non_finite"
        if text.startswith("it died of a signal"):
            return self.job.traits["device"] == "abort" or self.job.on_gpu
        return re.split(r" at train\.py| \(raised late", text)[0].partition(": ")[2] in self.run.errors

    def _path(self, text: str) -> bool:
        lines = self.job.source.splitlines()
        hops = [lines[int(number) - 1] for number in re.findall(r"train\.py:(\d+)", text)]
        return bool(hops) and all(re.search(r"loss|readings|price|lengths|noise|\.step\(", hop) for hop in hops)

    def _trend(self, text: str) -> bool:
        first, last = (self._trip(int(number)) for number in re.findall(r"\d+", text.partition(":")[0]))
        moves = re.findall(r"(loss|gradient norm|learning rate) from (\S+) to ([^,\s]+)", text)
        own = [trip for trip in self.run.trips[self._ranks[0]][first.number - 1 : last.number] if trip.is_own_model]
        for name, *ends in moves:
            values = [
                value for trip in own if math.isfinite(value := getattr(trip, name.replace(" ", "_")) or math.nan)
            ]
            if not (values and _is_close(ends[0], values[0]) and _is_close(ends[1], values[-1])):
                return False
        return first.is_own_model and last.number < self.incident["step"]

    def _model(self, text: str) -> bool:
        since = next(trip.number for trip in self.run.trips[self._ranks[0]] if trip.is_own_model)
        return since > 1 and text == f"number 2 of this process (Net), which trains from step {since} on"

    def _hang(self, text: str) -> bool:
        """Each place is one at which the job can wait, and the rank that left the pattern is at its own."""
        lines = self.job.source.splitlines()
        places = {lines[int(number) - 1] for number in re.findall(r"train\.py:(\d+)", text)}
        if not all(re.search(r"# fails|\.backward\(|barrier\(|model\(|DataParallel\(", place) for place in places):
            return False
        return ("data loader" in text) == (self.answer.family == "stall")

    def _token(self, text: str) -> bool:
        return text.startswith(f"{self.job.bad_value} at position 2 of the row")

    def _victims(self, text: str) -> bool:
        if self.answer is SKIPPED:  # it harms no other rank
            return False
        return self.incident["rank"] not in _ranks_in(text) and _ranks_in(text) < set(self.run.trips)

    def _also_failed(self, text: str) -> bool:
        return all(failing_trips(self.job, self.run, self.answer, rank) for rank in _ranks_in(text))

    def _source(self, text: str) -> bool:
        return _ranks_in(text) <= first_ranks(self.job, self.run, self.answer)

    def _weights(self, text: str) -> bool:
        stale = re.fullmatch(r"(\d+) steps? stale", text)
        return int(stale[1]) < self.incident["step"] if stale else self.incident["weights"]["state"] == "absent"

    def _resume(self, text: str) -> bool:
        return self.answer.family == "non_finite" and (
            "leads to this fault" not in text or self.answer.origin == "model"
        )

    def _differs(self, text: str) -> bool:
        said = re.fullmatch(r"the loss of step (\d+) was (\S+) in the job and \S+ in the replay", text)
        return said is not None and (self.job.on_gpu or _is_close(said[2], self._trip(int(said[1])).loss))

    def _note(self, text: str) -> bool:
        needs = next((traits for start, traits in _NOTES.items() if text.startswith(start)), None)
        return needs is not None and (
            not needs or self.answer is SKIPPED or not needs.isdisjoint(self.job.traits.items())
        )

    def _lacks(self, text: str) -> bool:
        return self.job.on_gpu and "the device failed before it was copied" in text

    def is_true(self, label: str, text: str) -> bool:
        checks: dict[str, Callable[[str], bool]] = {
            "failure": self._failure,
            "error": self._error,
            "path": self._path,
            "trend": self._trend,
            "model": self._model,
            "hang": self._hang,
            "token": self._token,
            "victims": self._victims,
            "also failed": self._also_failed,
            "source": self._source,
            "weights": self._weights,
            "resume": self._resume,
            "differs": self._differs,
            "note": self._note,
            "lacks": self._lacks,
        }
        return label in (*GRADED_ELSEWHERE, *_NO_CLAIM) or (label in checks and checks[label](text))
