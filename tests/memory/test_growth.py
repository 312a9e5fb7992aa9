"""What counts as a steady rise, and what an allocator's message shows, on plain numbers."""

import random

import pytest

from lastgood.faults.allocations import read_refusal
from lastgood.faults.growth import Levels, forecast, growth_behind
from lastgood.records.memory import Level, Moment, OtherProcess

MIB, EPOCH = 1 << 20, 200
LIMIT = 1000 * MIB


def history(used, steps, needs=0, trains=lambda _: True, every=1):
    """Yields the levels after each reading of a job whose steps take a second, and `needs` more inside them."""
    levels, peak = Levels(), 0
    for step in range(1, steps + 1, every):
        peak, is_first = max(peak, used(step) + needs), step <= EPOCH
        at = Moment(step=step, time=step, trains=trains(step), updates=min(step, 900), is_first_pass=is_first)
        at.steps_left = EPOCH - step if is_first else None
        levels.add(Level(at, int(used(step) * MIB), LIMIT, int(peak * MIB)))
        yield levels


@pytest.mark.parametrize(("per_step", "needs"), [(10, 0), (1, 0), (0.25, 0), (0.25, 600)])
def test_a_noisy_leak_is_foreseen_with_a_third_of_its_room_left(per_step, needs):
    noise, room = [random.Random(step).uniform(0, 8) for step in range(4000)], 900 - needs
    for levels in history(lambda step: 100 + per_step * step + noise[step], int(room / per_step), needs):
        if found := forecast(levels):
            break
    assert found.free >= room * MIB / 3
    assert found.seconds_left == pytest.approx(room / per_step - levels[-1].at.step, rel=0.15)
    assert found.growth.per_step == pytest.approx(per_step * MIB, rel=0.15)


@pytest.mark.parametrize("every", [3, 7, 9])
def test_a_fast_leak_is_foreseen_from_readings_that_are_steps_apart(every):
    """The relay looks at workers and the container a few times a second, however short the steps are."""
    leak = history(lambda step: 100 + 10 * max(0, step - EPOCH), EPOCH + 90, every=every)
    assert max((found.free for found in map(forecast, leak) if found), default=0) >= 300 * MIB


HEALTHY = {
    "a cache that takes most of the memory": lambda step: 100 + 4 * min(step, EPOCH),
    "a warming allocator": lambda step: 900 - 800 * 0.8**step,
    "results that each epoch collects and drops": lambda step: 100 + 4 * ((step - 1) % EPOCH),
    "a second model": lambda step: 100 + 800 * (step > 300),
    "noise near the limit": lambda step: 900 + random.Random(step).uniform(0, 90),
    "a buffer that levels off at a third": lambda step: 100 + min(step, 300),
}


@pytest.mark.parametrize("every", [1, 7, 20])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_not_warned(name, every):
    assert not any(map(forecast, history(HEALTHY[name], 4 * EPOCH, every=every)))


def test_a_short_evaluation_shows_after_a_long_run_whose_history_stays_small():
    *_, levels = history(lambda step: 100 + 20 * max(0, step - 50_000), 50_040, trains=lambda step: step <= 50_000)
    growth = growth_behind(levels, LIMIT)
    assert (growth.in_evaluation, growth.updates, growth.per_step) == (True, 900, 20 * MIB)
    assert len(levels) <= 768


def test_a_slight_rise_explains_no_shortage():
    *_, levels = history(lambda step: 100 + 0.1 * step, 300)
    assert growth_behind(levels, LIMIT) is None


def message(processes, unused="100.00 MiB", free="200.00 MiB", allowed=""):
    return (
        f"CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which {free} is "
        f"free. {processes} {allowed}Of the allocated memory 9.00 GiB is allocated by PyTorch, and {unused} is "
        "reserved by PyTorch but unallocated."
    )


OTHER = "Process 41 has 70.00 GiB memory in use."
OWN = "Including non-PyTorch memory, this process has 9.60 GiB memory in use."
OWN_IN_CONTAINER = "Process 977 has 9.60 GiB memory in use."


@pytest.mark.parametrize("own", [OWN, OWN_IN_CONTAINER])
def test_another_process_is_named_and_the_rank_itself_is_not(own):
    found = read_refusal(message(f"{OTHER} {own}"))
    assert (found.others, found.requested, found.limit) == ([OtherProcess(pid=41, used=70 << 30)], 1 << 30, 9516 * MIB)
    assert read_refusal(message(own)).others == []


def test_a_process_that_is_not_in_the_way_is_not_named():
    assert read_refusal(message(f"Process 41 has 400.00 MiB memory in use. {OWN}")).others == []
    assert read_refusal(message(f"{OTHER} {OWN}", free="3.00 GiB", allowed="9.50 GiB allowed; ")).others == []


def test_fragmentation_needs_more_unused_memory_than_was_asked_for():
    assert read_refusal(message(OWN)).unused is None
    assert read_refusal(message(OWN, unused="3.00 GiB")).unused == 3 << 30
