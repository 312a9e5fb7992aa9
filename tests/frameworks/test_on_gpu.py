"""The same stacks on a real GPU, where a batch is no longer the tensor that its loader made."""

import os
import sys

import pytest

from tests.support.jobs import launcher

pytestmark = pytest.mark.gpu

STACKS = {
    "float16": ["plain.py", "workers=fork"],
    "hf_trainer": ["hf_trainer.py"],
    "accelerate": ["accelerated.py"],
    "lightning": ["lit.py"],
    "inductor": ["compiled.py", "compile=full_loss", "mode=default"],
    "cuda_graphs": ["compiled.py", "compile=module", "mode=reduce-overhead"],
}
NEEDS = {"hf_trainer": "transformers", "accelerate": "accelerate", "lightning": "lightning"}


COMPILED = ("inductor", "cuda_graphs")
TRITON = pytest.mark.not_simulated("Triton")


@pytest.fixture(params=[pytest.param(name, marks=[TRITON] * (name in COMPILED)) for name in STACKS])
def command(request, space):
    space.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # no DataParallel
    pytest.importorskip(NEEDS.get(request.param, "torch"))
    return [sys.executable, *STACKS[request.param], "cuda"]


def test_a_run_is_unharmed(stack, command):
    stack.assert_unharmed(*command)


def test_a_fault_is_named(stack, command):
    incident = stack.fail(*command, "bad=77")
    stack.assert_names(incident, command[1], sample=77)
    assert incident["replay"]["device"] == "cuda"


def test_fsdp2(stack):
    stack.assert_names(stack.fail(*launcher(2), "plain.py", "cuda", "fsdp", "bad=77"), "plain.py", rank=1, sample=77)


def test_get_batch_on_the_device(stack):
    incident = stack.fail(sys.executable, "no_loader.py", "cuda", "inside", "bad=77")
    stack.assert_names(incident, "no_loader.py", sample=None, mark="# fails inside")
    assert list(incident["samples"][0]["fields"].values()) == [4]
