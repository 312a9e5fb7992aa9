"""Under `skip` and `stop`, on a GPU where a real assert would have fired."""

import pytest

from tests.support.jobs import launcher
from tests.surviving.test_gate import SCRIPT, SKIP, STOP, assert_names_the_sample, bare, learned

pytestmark = pytest.mark.gpu


def test_without_guards_the_job_asserts(space):
    assert "device-side assert" in space.call(*launcher(), SCRIPT, "index").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "index",
        pytest.param("index --compile inductor", marks=pytest.mark.not_simulated("Triton")),
        "index --compile cudagraphs",
        "forward --optimizer scaler",
        "backward --optimizer fused",
    ],
)
def test_the_context_lives_and_the_step_is_left_out(space, arguments):
    result = space.run(SCRIPT, *arguments.split(), flags=[*SKIP, "--no-replay"])
    assert learned(result) == bare(space, *arguments.split(), "--leave-out")
    assert "Assertion" not in result.stderr and space.incident()["drop"]["count"] == 1


@pytest.mark.parametrize("wrap", ["ddp", "fsdp1", "fsdp2"])
def test_two_ranks_drop_it_together_and_the_sample_is_named(space, wrap):
    result = space.run(SCRIPT, "index", "--wrap", wrap, ranks=2, flags=SKIP)
    assert learned(result) == bare(space, "index", "--wrap", wrap, "--leave-out", ranks=2)
    assert_names_the_sample(space.incident(), "index", rank=1)


def test_after_stop_the_script_can_still_read_its_weights(space):
    result = space.run(SCRIPT, "index", flags=[*STOP, "--no-replay"])
    assert learned(result, status=1) == bare(space, "index", "--end-before")
    assert "caught: lastgood stopped the run" in result.stderr
