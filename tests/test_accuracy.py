"""A few of the jobs of `make accuracy`, and its grading."""

import ast
import copy
import itertools
import re

import pytest

from benchmarks.accuracy import grading, jobs, traits
from benchmarks.accuracy.grading import Grade

CHOSEN = list(itertools.islice(traits.choose(1), 200))
PLAIN = {axis: values[0] for axis, values in traits.AXES.items()}


@pytest.fixture(autouse=True)
def in_warm_forks(warm_environment, monkeypatch):
    for name, value in warm_environment.items():
        monkeypatch.setenv(name, value)


def first_job_with(fault):
    return jobs.Job(next(each for each in CHOSEN if (each["fault"], each["pool"]) == (fault, "no")), 7)


def test_every_pair_of_traits_meets_and_every_job_is_python():
    assert set().union(*map(traits.pairs_of, CHOSEN)) == traits.all_pairs()
    assert all(ast.parse(jobs.Job(each, 0).source).body for each in CHOSEN)


@pytest.mark.parametrize("fault", ["shifted_label", "negative_log", "divergence"])
def test_a_generated_job_gets_a_report_that_is_all_right(fault):
    job = first_job_with(fault)
    grades = grading.grade(job, jobs.run(job))
    assert {grade for name, grade in grades.items() if name != "optimizer step"} == {Grade.RIGHT}
    assert grades["optimizer step"] != Grade.WRONG  # it is left out where it equals the step


def test_a_generated_healthy_job_is_unharmed():
    job = first_job_with("none")
    assert not grading.is_harmed(jobs.run(job), jobs.run(job, watched=False))


def test_each_false_statement_is_graded_wrong():
    job = jobs.Job(PLAIN | {"fault": "label"}, 7)
    run = jobs.run(job)
    truth = grading.grade(job, run)

    def reworded(pattern, new):
        return lambda incident: incident.update(printed=re.sub(pattern, new, incident["printed"], count=1))

    lies = {
        "step": reworded(r"step \d+", "step 999"),
        "epoch": reworded(r"epoch \d+", "epoch 99"),
        "failure": reworded(r"is \d+;", "is 99;"),
        "victims": reworded("  next", "  victims   rank 0\n  next"),
        "weather": reworded("  next", "  weather   a kind of line that the grader does not know\n  next"),
        "family": lambda incident: incident.update(family="crash"),
        "role": lambda incident: incident.update(role="victim"),
        "op": lambda incident: incident["failure"].update(op="embedding"),
        "line": lambda incident: incident["failure"].update(line=1),
        "sample": lambda incident: incident["samples"][0].update(name="train/999.rec"),
        "origin": lambda incident: incident.update(origin="model"),
        "made by": lambda incident: incident.update(made_by={"line": 3}),
        "advice": lambda incident: incident.update(advice=["Remove the class folder"]),
    }
    for statement, lie in lies.items():
        lie((changed := copy.deepcopy(run)).incidents[0])
        flawed = {name: grade for name, grade in grading.grade(job, changed).items() if grade != truth.get(name)}
        assert flawed == {statement: Grade.WRONG}
