"""Each framework trains unharmed, and leaves a checkpoint from which a run with a bad label resumes."""

import sys

import pytest

from tests.support.jobs import free_port, launcher

pytestmark = pytest.mark.frameworks


def values_of(incident):
    (sample,) = incident["samples"]
    return sample["fields"]


def test_hf_trainer(stack):
    stack.assert_unharmed(sys.executable, "hf_trainer.py")
    incident = stack.fail(sys.executable, "hf_trainer.py", "resume", "bad=77")
    stack.assert_names(incident, "hf_trainer.py", sample=77)
    assert (incident["family"], incident["failure"]["values"]) == ("index_range", [32])


def test_hf_trainer_stopped_while_it_fetches_the_batches_to_accumulate(stack):
    result = stack.space.lastgood("run", "--on-fault", "stop", "--", sys.executable, "hf_trainer.py", "bad=77")
    assert "lastgood stopped the run before the op ran" in result.stderr
    stack.assert_names(stack.space.incident(), "hf_trainer.py", sample=77)


@pytest.mark.parametrize(("command", "sample"), [("hf_trainer.py", 77), ("lit.py stream", None)])
def test_an_op_before_the_model_in_a_trainer_that_fetches_ahead(stack, command, sample):
    incident = stack.fail(sys.executable, *command.split(), "one_hot", "bad=77")
    stack.assert_names(incident, command.split()[0], sample=sample, mark="# before the model")
    assert sample or values_of(incident)["batch[2]"] == 77


def test_hf_trainer_under_ddp(stack):
    stack.assert_unharmed(*launcher(2), "hf_trainer.py", "ddp")
    incident = stack.fail(*launcher(2), "hf_trainer.py", "ddp", "bad=77")
    stack.assert_names(incident, "hf_trainer.py", rank=incident["rank"], sample=77)
    assert incident["victims"] == [1 - incident["rank"]]


def test_accelerate_launch(stack):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "accelerated.py"]
    stack.assert_unharmed(*command)
    stack.assert_names(stack.fail(*command, "resume", "bad=77"), "accelerated.py", sample=77)


def test_accelerate_under_ddp(stack):
    stack.assert_unharmed(*launcher(2), "accelerated.py")
    incident = stack.fail(*launcher(2), "accelerated.py", "resume", "bad=77")
    stack.assert_names(incident, "accelerated.py", rank=1, sample=77)


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_dispatching_a_stream(stack, ranks):
    if ranks == 2:
        stack.assert_unharmed(*launcher(2), "accelerated.py", "stream")
    incident = stack.fail(*launcher(ranks), "accelerated.py", "stream", "bad=77")
    stack.assert_names(incident, "accelerated.py", rank=ranks - 1, sample=None)
    assert values_of(incident)["batch[2]"] == 77


def test_lightning_with_no_length(stack):
    stack.assert_unharmed(sys.executable, "lit.py", "stream")
    incident = stack.fail(sys.executable, "lit.py", "stream", "resume", "bad=77")
    stack.assert_names(incident, "lit.py", sample=None)
    assert values_of(incident)["batch[2]"] == 77


@pytest.mark.whole_job
def test_lightning_starting_its_own_ranks(stack):
    stack.space.env["MASTER_PORT"] = str(free_port())
    stack.assert_unharmed(sys.executable, "lit.py", "ddp")
    stack.assert_names(stack.fail(sys.executable, "lit.py", "ddp", "resume", "bad=77"), "lit.py", rank=1, sample=77)
