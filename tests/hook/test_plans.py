"""What a step leaves out to save time must not change what it finds."""

import random

import pytest
import torch

from lastgood.hook import recorder
from lastgood.hook.protection import updates
from lastgood.hook.state import batch_writer
from lastgood.intercept.boundary import boundary
from lastgood.spool.reader import SpoolReader
from lastgood.steps.observer import Observer
from lastgood.tensors import rng


def spy(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(name) or original(*args))
    return calls


def test_a_plan_outlives_its_pass_and_changes_with_the_shapes(rig, monkeypatch):
    job, plans = rig(), spy(monkeypatch, batch_writer, "BatchPlan")
    for rows in (3, 3, 3, 2):
        job.open_pass(job._loader)
        job.fetch([torch.ones(rows, 4)])
        job.forward(job.model, torch.ones(rows, 4))
    assert len(plans) == 2
    assert SpoolReader(job.spool).statistics(4).fields[0].shape == [2, 4]


@pytest.mark.parametrize(("value", "says"), [(torch.nan, "holds NaN or inf"), (7.0, "is outside [0, 1]")])
def test_a_field_without_statistics_is_still_screened(rig, value, says):
    job = rig(limits=[{"field": "c399", "low": 0, "high": 1}] if value == 7 else [])
    for is_bad in (False, True):
        batch = {f"c{number}": torch.zeros(3) for number in range(400)}
        batch["c399"][1] = value if is_bad else 0
        job.fetch(batch)
        job.forward(job.model, batch["c0"])
    events = SpoolReader(job.spool).events
    (notice,) = map(events.record, events.after(0))
    assert notice.samples == [1] and f'batch["c399"] {says}' in notice.message


@pytest.mark.parametrize(("clips", "readings"), [(False, 1), (True, 2)])
def test_the_gate_and_the_recorder_read_untouched_gradients_once(rig, monkeypatch, clips, readings):
    job = rig(is_gated=True, on_fault="skip")
    optimizer = torch.optim.SGD(job.model.parameters(), 0.0)
    boundary.run(job.tracker.optimizer_created, optimizer)
    calls = [spy(monkeypatch, module, "gradient_norm") for module in (recorder, updates)]
    for _ in range(5):
        before = sum(map(len, calls))
        job.step()
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1e-3) if clips else None
        norm = norm or torch.cat([each.grad.flatten() for each in job.model.parameters()]).norm()
        boundary.tell(Observer.optimizer_stepping, optimizer)
        boundary.run(job.tracker.optimizer_stepped, optimizer)
    assert sum(map(len, calls)) - before == readings
    boundary.run(job.tracker.end_step, "loader")
    assert SpoolReader(job.spool).statistics(5).gradient_norm == pytest.approx(float(norm))


def test_an_idle_generator_is_read_rarely_until_it_is_seen_to_draw(monkeypatch):
    calls = spy(monkeypatch, rng, "_python_state")
    reader = rng.StateReader()
    for _ in range(1000):
        reader.read()
    assert len(calls) < 100
    random.random()
    for _ in range(1000):
        reader.read()
    random.random()
    assert reader.read() == rng.read()


def test_a_draw_before_a_pass_is_seen_at_once():
    reader = rng.StateReader()
    for _ in range(100):
        reader.read()
    random.random()
    reader.wake(is_new_loader=False)
    assert reader.read() == rng.read()
