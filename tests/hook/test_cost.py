"""What a step costs, in counts that do not depend on the machine."""

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.counts import counted
from lastgood.batches.structure import take_apart
from lastgood.intercept.boundary import boundary
from lastgood.records.limits import PublishedLimits
from lastgood.replay.runtime.recorded import from_tree
from lastgood.spool import layout
from lastgood.system import documents


@pytest.mark.parametrize("case", ["mixed", "resident"])
def test_a_step_launches_few_kernels(case):
    operations = counted(case)["operations"]
    assert operations["_foreach_norm"] >= 1 and sum(operations.values()) <= 12


@pytest.mark.parametrize("case", ["on_host", "small"])
def test_a_step_makes_few_python_calls(case):
    assert 0 < counted(case)["fewest_calls"] <= 139


@pytest.mark.parametrize("row", [[1, 2**70], (0.5, -1.0), [1, 2.0], [1, True], [1.0, float("inf")], [1e308, 1e308], []])
def test_a_list_of_numbers_comes_back_as_it_was(row):
    parts = take_apart({"ids": [row, row]})
    assert parts.plain and repr(from_tree(parts.tree, {})) == repr({"ids": [row, row]})


def test_long_lists_of_token_ids_are_kept_whole():
    assert take_apart([list(range(8192))] * 64).complete


def test_the_limits_of_only_the_newest_loaders_are_published(rig):
    job = rig(learn_limits=True)
    for size in range(3, 40):
        pass_ = job.open_pass(DataLoader(range(size)))
        job.fetch((labels := torch.tensor([0]),), [0])
        job.forward(job.model, labels)
        torch.nn.functional.cross_entropy(torch.zeros(1, 5), labels)
        boundary.run(boundary.tracker.pass_ended, pass_)
    sources = {limit.source for limit in documents.load(PublishedLimits, job.spool / layout.LIMITS).limits}
    assert len(sources) == 8 and "range[39]/1/SequentialSampler" in sources
