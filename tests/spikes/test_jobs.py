"""Whole jobs whose loss spikes."""

import textwrap

import pytest

from benchmarks.accuracy import grading, jobs, spikes
from benchmarks.accuracy.grading import Grade
from tests.support.jobs import launcher
from tests.support.scripts import START, quarantined, run, summary

pytestmark = pytest.mark.whole_job
SLOW, GPU = pytest.mark.answers, pytest.mark.gpu
LOOP = """
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    inputs = torch.randn(4800 * ranks, 4)
    targets = inputs[:, :3] + 0.3 * torch.randn(len(inputs), 3)
    {plant}
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(TensorDataset(inputs, targets), 16, sampler=range(rank, len(inputs), ranks))
    for step, (x, y) in enumerate(loader, 1):
        weight = 1
        {each_step}
        update(weight * F.mse_loss(model(x), y))
    if ranks > 1:
        torch.distributed.destroy_process_group()
"""


def loop(plant="pass", each_step="pass"):
    return LOOP.format(plant=plant, each_step=each_step)


@pytest.mark.parametrize(
    ("cause", "on_gpu"),
    [
        ("data", False),
        *(pytest.param(cause, False, marks=SLOW) for cause in ("samples", "rate_jump", "negative_rate", "weights")),
        *(pytest.param(cause, True, marks=GPU) for cause in ("samples", "rate_jump")),
    ],
)
def test_every_line_of_a_generated_job_is_right(cause, on_gpu):
    job = spikes.SpikeJob({"fault": cause}, 5, on_gpu)
    result = jobs.run(job)
    print(result.errors)
    assert set(spikes.grade(job, result).values()) == {Grade.RIGHT}


def test_a_climb_that_began_before_the_earlier_weights_is_not_the_datas():
    job = spikes.SpikeJob({"fault": "negative_rate"}, 18252)
    result = jobs.run(job)
    [incident] = result.incidents
    assert incident["spike_trials"]["later_on_earlier"] > incident["spike"]["limit"]
    assert set(spikes.grade(job, result).values()) == {Grade.RIGHT}


@pytest.mark.parametrize(("shift", "origin"), [(2, "data"), (0, "unknown")])
def test_larger_inputs_that_wreck_the_weights_are_not_the_models_fault(space, shift, origin):
    plant = f"targets[4400:] += 6 * inputs[4400:, :3] + {shift}; inputs[4400:] *= 7"
    _, report = run(space, loop(plant=plant))
    incident = space.incident()
    assert (incident["family"], incident["origin"]) == ("loss_spike", origin)
    assert ("the batches have changed" if shift else "far larger gradient") in report


@SLOW
@pytest.mark.parametrize("cause", spikes.HEALTHY)
def test_a_planned_jump_is_no_spike(cause):
    job = spikes.SpikeJob({"fault": cause}, 5)
    assert not grading.is_harmed(jobs.run(job), jobs.run(job, watched=False))


def test_a_sample_on_the_second_rank_is_named_and_skip_leaves_it_in(space):
    script = space.write(START + textwrap.dedent(loop(plant="targets[6407] += 1000")))
    result = space.lastgood("run", "--on-fault", "skip", "--", *launcher(2), script)
    incident = space.incident()
    assert (result.returncode, summary(incident)) == (0, ("reproduced", "data", [6407]))
    assert (incident["rank"], incident["step"], incident["recovered"], quarantined(space)) == (1, 201, True, [])
    assert "last good step 200" in result.stderr and "dropped" not in result.stderr
    assert space.lastgood("replay", "last").returncode == 1
    assert "a high loss is no failure" in (scan := space.lastgood("scan", "last")).stdout + scan.stderr


@pytest.mark.parametrize(("last_noise", "outcome"), [(0.27, "recovered"), (3, "ended")])
def test_a_loss_that_ends_within_its_noise_has_come_back(space, last_noise, outcome):
    plant = f"targets[3200:3840] += 3 * torch.randn(640, 3); targets[3840:] += {last_noise} * torch.randn(960, 3)"
    run(space, loop(plant="torch.manual_seed(0); " + plant))
    assert space.incident()["spike"]["outcome"] == outcome


def test_a_nan_joins_the_rise_that_led_to_it(space):
    _, report = run(space, loop(each_step='optimizer.param_groups[0]["lr"] = 0.1 if step < 200 else 5'))
    incident = space.incident()
    assert (incident["family"], incident["origin"], incident["spike"]["rate"]["step"]) == ("non_finite", "model", 200)
    assert "the learning rate jumped from 0.1 to 5 in step 200" in report and "last good step 199" in report


def test_another_weight_on_the_loss_makes_no_incident(space):
    _, report = run(space, loop(each_step="weight = 1 if step < 200 else 8"))
    assert space.ask("list") == [] and "computes another loss" in report
