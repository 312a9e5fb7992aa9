"""A few of the jobs of `make accuracy`, and its grading."""

import ast
import copy
import itertools

import pytest

from benchmarks.accuracy import grading, jobs, traits
from benchmarks.accuracy.grading import Grade

CHOSEN = list(itertools.islice(traits.choose(1), 200))
PLAIN = {axis: values[0] for axis, values in traits.AXES.items()}


@pytest.fixture(autouse=True)
def in_warm_forks(warm_environment, monkeypatch):
    for name, value in warm_environment.items():
        monkeypatch.setenv(name, value)


def test_every_pair_of_traits_meets_and_every_job_is_python():
    assert set().union(*map(traits.pairs_of, CHOSEN)) == traits.all_pairs()
    assert all(ast.parse(jobs.Job(each, 0).source).body for each in CHOSEN)


@pytest.mark.parametrize("fault", ["shifted_label", "negative_log", "divergence"])
def test_a_generated_job_gets_a_report_that_is_all_right(fault):
    job = jobs.Job(next(each for each in CHOSEN if each["fault"] == fault), 7)
    assert set(grading.grade(job, jobs.run(job)).values()) == {Grade.RIGHT}


def test_a_generated_healthy_job_is_unharmed():
    job = jobs.Job(next(each for each in CHOSEN if each["fault"] == "none"), 7)
    assert not grading.is_harmed(jobs.run(job), jobs.run(job, watched=False))


def test_each_false_statement_is_graded_wrong():
    job = jobs.Job(PLAIN | {"fault": "label"}, 7)
    run = jobs.run(job)
    lies = {
        "op": lambda incident: incident["failure"].update(op="embedding"),
        "line": lambda incident: incident["failure"].update(line=1),
        "sample": lambda incident: incident["samples"][0].update(name="train/999.rec"),
        "origin": lambda incident: incident.update(origin="model"),
        "made by": lambda incident: incident.update(made_by={"line": 3}),
        "advice": lambda incident: incident.update(advice=["Remove the class folder"]),
        "rank": lambda incident: incident.update(rank=1),
    }
    for statement, lie in lies.items():
        lie((changed := copy.deepcopy(run)).incidents[0])
        flawed = {name: grade for name, grade in grading.grade(job, changed).items() if grade != Grade.RIGHT}
        assert flawed == {statement: Grade.WRONG}
