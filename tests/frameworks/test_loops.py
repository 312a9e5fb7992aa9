"""Hand-written loops, and the ways to start them."""

import sys

import pytest

from tests.support.jobs import free_port, launcher, wait_for

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("workers", ["fork", "spawn", "forkserver"])
def test_workers_leave_the_run_unharmed(stack, workers):
    stack.assert_unharmed(sys.executable, "plain.py", f"workers={workers}")


def test_python_m_with_spawned_workers(stack):
    stack.assert_names(stack.fail(sys.executable, "-m", "plain", "workers=spawn", "bad=77"), "plain.py", sample=77)


def test_torchrun_in_a_shell_script(stack):
    stack.space.write(f'set -e\nmkdir -p sub\ncd sub\n{" ".join(launcher(2))} ../plain.py "$@"\n', "train.sh")
    stack.assert_names(stack.fail("sh", "train.sh", "bad=77"), "plain.py", rank=1, sample=77)


@pytest.mark.whole_job
def test_mp_spawn(stack):
    stack.assert_unharmed(sys.executable, "plain.py", f"spawn={free_port()}")
    incident = stack.fail(sys.executable, "plain.py", f"spawn={free_port()}", "bad=77")
    stack.assert_names(incident, "plain.py", rank=1, sample=77)


def test_fsdp2(stack):
    stack.assert_unharmed(*launcher(2), "plain.py", "fsdp")
    incident = stack.fail(*launcher(2), "plain.py", "fsdp", "bad=77")
    stack.assert_names(incident, "plain.py", rank=1, sample=77)
    assert incident["weights"]["state"] == "absent"


def test_watch_needs_no_run(stack):
    assert stack.space.call(sys.executable, "plain.py", "watch", "bad=77").returncode == 1
    (listed,) = wait_for(lambda: stack.space.ask("list"), "the incident")
    stack.assert_names(stack.space.ask("replay", listed["id"], "--diagnose"), "plain.py", sample=77)


@pytest.mark.parametrize("kinds", ["module,full_module,in_place,full_loss", "step"])
def test_compile_makes_the_same_graphs(stack, kinds):
    stack.assert_unharmed(sys.executable, "compiled.py", f"compile={kinds}")


@pytest.mark.parametrize("kind", ["full_module", "full_loss", "step"])
def test_fault_in_compiled_code(stack, kind):
    stack.assert_names(stack.fail(sys.executable, "compiled.py", f"compile={kind}", "bad=77"), "compiled.py", sample=77)


def test_get_batch_with_the_loss_inside_the_model(stack):
    stack.assert_unharmed(sys.executable, "no_loader.py", "inside")
    incident = stack.fail(sys.executable, "no_loader.py", "inside", "bad=77")
    stack.assert_names(incident, "no_loader.py", sample=None, mark="# fails inside")
    assert list(incident["samples"][0]["fields"].values()) == [4]


def test_get_batch_with_the_loss_outside_the_model(stack):
    """The labels never reach the model, so they are not recorded, and no row may be blamed."""
    incident = stack.fail(sys.executable, "no_loader.py", "bad=77")
    assert (incident["verdict"], incident["failure"]["values"], incident["samples"]) == ("reproduced", [4], [])
    assert incident["origin"] != "model"


def test_marked_steps(stack):
    stack.assert_unharmed(sys.executable, "no_loader.py", "marked")
    incident = stack.fail(sys.executable, "no_loader.py", "marked", "bad=77")
    stack.assert_names(incident, "no_loader.py", sample=77, mark="# fails outside")
    assert incident["epoch"] == 7
