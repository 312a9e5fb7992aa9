"""A spike warns, and pages only if the loss does not come back."""

import json

import pytest

from tests.daemon.fakes import SPIKE, Node, incident, listed

EXITED = {"how": "exited"}


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path) as started:
        yield started


def spiking(node):
    job = node.job()
    for rank, first in zip(job.ranks, (1.0, 9.0), strict=True):
        rank.fault(kind="spike", spike={**SPIKE, "first": first})
    job.until(lambda: node.metric("loss_spike_ratio") and listed(node.stub))
    return job


def becomes(job, outcome):
    for rank in job.ranks:
        rank.state.spikes_json = json.dumps({"spikes": [{**SPIKE, "outcome": outcome, "until": 40}]})


def test_it_is_one_incident_of_the_rank_with_the_high_loss_and_it_recovers(node):
    job = spiking(node)
    (entry,) = listed(node.stub)
    assert (entry["family"], entry["rank"], node.metric("loss_spike_ratio")) == (
        "loss_spike",
        1,
        {(node.address, "train"): 4},
    )
    becomes(job, "recovered")
    job.until(lambda: incident(node.stub, entry["id"]).get("recovered"))
    assert node.metric("loss_spike_ratio") == node.metric("incident_timestamp_seconds") == {}


def test_it_pages_once_it_has_lasted(node):
    job = spiking(node)
    assert node.metric("incident_timestamp_seconds") == {}
    becomes(job, "lasting")
    assert [labels[1] for labels in job.until(lambda: node.metric("incident_timestamp_seconds"))] == ["loss_spike"]


@pytest.mark.parametrize(("outcome", "pages"), [("open", True), ("recovered", False), ("left", False)])
def test_a_job_that_finishes_with_its_loss_up_pages(node, outcome, pages):
    becomes(job := spiking(node), outcome)
    for rank in job.ranks:
        rank.fault(EXITED, captured=False)
    (found,) = job.end(exit_code=0)
    assert (found["spike"]["outcome"] == "ended", bool(node.metric("incident_timestamp_seconds"))) == (pages, pages)
    assert node.metric("loss_spike_ratio") == {}


@pytest.mark.parametrize(("outcome", "count"), [("open", 1), ("recovered", 2)])
def test_a_nan_keeps_the_id_of_a_rise_that_is_not_over(node, outcome, count):
    job = spiking(node)
    (before,) = listed(node.stub)
    becomes(job, outcome)
    for rank in job.ranks:
        rank.send()
    for rank in job.ranks:
        rank.fault(step=50)
    job.until(lambda: any(entry["family"] == "non_finite" for entry in listed(node.stub)))
    assert len(ids := [entry["id"] for entry in listed(node.stub)]) == count and before["id"] in ids
