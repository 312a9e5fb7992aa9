"""Grades each statement of a job's reports against what was planted in the job."""

import re
from enum import Enum
from typing import Any

from benchmarks.accuracy.answers import ANSWERS, SKIPPED, Answer, failing_trips, first_ranks
from benchmarks.accuracy.jobs import Job, Run
from benchmarks.accuracy.lines import LineChecks, rows_of

Incident = dict[str, Any]
HEADLINE = ("op", "line", "sample", "origin")


class Grade(Enum):
    RIGHT = "right"
    UNKNOWN = "unknown"
    WRONG = "wrong"


def _grade(said: object, is_right: object) -> Grade:
    return Grade.UNKNOWN if said in (None, "unknown", []) else Grade.RIGHT if is_right else Grade.WRONG


def _absence(said: object) -> Grade:
    """Where the true answer is that there is none."""
    return Grade.RIGHT if said in (None, "unknown", []) else Grade.WRONG


def _place(job: Job, answer: Answer, incident: Incident) -> dict[str, Grade]:
    if answer.hung_rank is not None:  # it has no op, and is placed by its rank and by what that rank did
        is_placed = incident["rank"] is not None and incident["advice"]
        return {"op": _absence(incident["failure"]), "line": Grade.RIGHT if is_placed else Grade.UNKNOWN}
    is_reproduced = incident["verdict"] == "reproduced"  # else the report does not give its failure as the job's
    place = incident.get("first_non_finite" if answer.family == "non_finite" else "failure") if is_reproduced else None
    if not place:
        return dict.fromkeys(("op", "line"), Grade.UNKNOWN)
    if answer.op is None:
        grade = _grade(place.get("field"), place.get("field") == 'batch["readings"]' and not incident["made_by"])
        return {"op": grade, "line": grade}
    op = place["op"] or (place.get("message") if answer.family in ("host_error", "stall") else None)
    return {  # without an op, the report only says where the value already was
        "op": _grade(op, re.match(answer.op, op or "")),
        "line": _grade(
            op and place["line"],
            place["line"] in job.lines(answer.mark) and place["file"].endswith("/train.py"),
        ),
    }


def _sample(job: Job, incident: Incident) -> Grade:
    """A sample is named by its file, which the batch holds too. Its index counts where it is the record's own."""
    file, grades = f"train/{job.planted:03d}.rec", set()
    for sample in incident["samples"]:
        names = [name for name in (sample["name"], sample["fields"].get('batch["file"]')) if name]
        index = sample["through"][-1]["index"] if sample["through"] else sample["index"]
        is_own_index = index is not None and (job.traits["order"] == "seeded" or sample["through"])
        grade = _grade(names, set(names) == {file} and (not is_own_index or index == job.planted))
        # A mosaic's row can be named truly, if the report adds that the draw may be what is at fault.
        is_hedged = sample.get("fails_again") is False or any("depend on the draw" in it for it in incident["unknown"])
        holds_it = sample["fields"].get('batch["planted"]')
        grades.add(Grade.UNKNOWN if grade == Grade.WRONG and is_hedged and holds_it else grade)
    return max(grades, key=list(Grade).index, default=Grade.UNKNOWN)


def _is_repeat(job: Job, run: Run, answer: Answer, incident: Incident) -> bool:
    others = (each for each in run.incidents if each["family"] == answer.family and not _is_skipped(job, run, each))
    return any((each["step"] or 0) < (incident["step"] or 0) for each in others)


def _statements(job: Job, run: Run, answer: Answer, incident: Incident) -> dict[str, Grade]:
    made_by, made_at = incident["made_by"], job.line("makes") if answer.has_sample else None
    verdict = incident["verdict"] == ("reproduced" if answer.hung_rank is None else "not_replayed") or None
    grades = {
        "verdict": _grade(verdict, verdict),
        "family": _grade(incident["family"], incident["family"] == answer.family),
        **_place(job, answer, incident),
        "sample": _sample(job, incident) if answer.has_sample else _absence(incident["samples"]),
        "origin": _grade(incident["origin"], incident["origin"] == answer.origin),
        "made by": _grade(made_by, made_by and made_by["line"] == made_at) if made_at else _absence(made_by),
        "advice": _absence([text for text in incident["advice"] if not re.search(answer.advice, text)]),
    }
    if answer.origin == "unknown":
        grades["origin"] = _absence(incident["origin"])
    if answer.has_sample:
        fields = {sample["field"] for sample in incident["samples"]} - {None}
        grades["field"] = _absence(sorted(fields - {f'batch["{answer.field}"]'}))
    checks = LineChecks(
        job, run, answer, incident, is_repeat=answer.has_sample and _is_repeat(job, run, answer, incident)
    )
    (_, headline), *rows = rows_of(incident["printed"])
    grades |= {name: _grade(is_right, is_right) for name, is_right in checks.of_headline(headline).items()}
    grades["role"] = _grade(incident["role"] != "suspect" or None, incident["role"] == "culprit")
    for label, text in rows:
        if not checks.is_true(label, text):
            grades[label] = Grade.WRONG
        elif label in ("trend", "model", "hang", "victims"):
            grades.setdefault(label, Grade.RIGHT)
    return grades


def has_fault(job: Job, run: Run) -> bool:
    """By chance a job may never use its bad record in a step that takes the faulty branch."""
    answer = ANSWERS.get(job.traits["fault"])
    return (
        answer is not None
        and (not answer.has_sample or bool(first_ranks(job, run, answer)))
        and (not answer.is_batchs or run.exit_code != 0)
    )


def is_alarmed(job: Job, run: Run) -> bool:
    """For a job that has no fault of the data's or the model's, though it may have an ordinary bug."""
    return any(not _is_skipped(job, run, incident) for incident in run.incidents)


def _is_skipped(job: Job, run: Run, incident: Incident) -> bool:
    steps = [trip.number for trip in failing_trips(job, run, SKIPPED, 0)]
    return incident["family"] == "non_finite" and incident["step"] in steps


def grade(job: Job, run: Run) -> dict[str, Grade]:
    """For a job with a fault. The NaN that some jobs skip has a report too, which may only lower a grade."""
    answer = ANSWERS[job.traits["fault"]]
    reports = [_statements(job, run, answer, each) for each in run.incidents if not _is_skipped(job, run, each)]
    skipped = [_statements(job, run, SKIPPED, each) for each in run.incidents if _is_skipped(job, run, each)]
    grades = reports[0] if reports else dict.fromkeys(("verdict", *HEADLINE), Grade.UNKNOWN)
    if answer.has_sample and "the data is not the cause" in run.errors:
        grades["origin"] = Grade.WRONG
    for other in (*reports[1:], *skipped):
        grades |= {name: Grade.WRONG for name, each in other.items() if each == Grade.WRONG}
    innocent = [line for line in run.quarantined if not answer.has_sample or f"train/{job.planted:03d}.rec" not in line]
    return {**grades, "quarantine": _absence(innocent)}


def is_harmed(watched: Run, bare: Run) -> bool:
    is_alarmed = bool(watched.incidents) or "lastgood:" in watched.errors
    return is_alarmed or (watched.exit_code, watched.output) != (bare.exit_code, bare.output) or bare.exit_code != 0
