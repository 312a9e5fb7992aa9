"""Inputs that only one of CUDA and the CPU rejects."""

import pytest
import torch
import torch.nn.functional as F

from tests.preconditions.calls import INDEXED, cpu_error, guarded


def bag(x, offsets):
    return F.embedding_bag(torch.tensor([0, 1, 2]), x, offsets)


def ctc(x, targets):
    return F.ctc_loss(x.log_softmax(1)[:, None], targets, [4], [2])


@pytest.mark.parametrize(
    ("call", "operand", "values", "cuda", "cpu"),
    [
        (bag, [0, 2, 1], [1], True, False),
        (bag, [1, 2], [1], False, True),
        (bag, [0, 9], [9], True, True),
        (ctc, [1, 10**9], [10**9], True, False),
        (ctc, [[-1, 2, 77]], [-1], True, False),
        (INDEXED["multilabel_margin_loss"], [0, 4, -1, -1], [4], False, True),
        (INDEXED["embedding"], [2**32, -(2**63)], [-(2**63), 2**32], False, True),
        (INDEXED["embedding"], [2**32 + 4], [2**32 + 4], True, True),
        (INDEXED["index_add"], [2**32, 0, 0, 0], [2**32], False, True),
        (INDEXED["gather"], [2**32, 0, 0, 0], [2**32], True, True),
        (INDEXED["embedding sparse"], [-(2**31)], [-(2**31)], False, True),
    ],
)
def test_which_device_objects(call, operand, values, cuda, cpu):
    first = guarded(call, torch.tensor(operand))[0]
    assert (first.values, first.fails_on_cuda, first.fails_on_cpu) == (values, cuda, cpu)
    if cpu:  # Otherwise the CPU may read out of bounds.
        assert cpu_error(call, torch.tensor(operand))


def test_ctc_padding_may_hold_anything():
    assert guarded(ctc, torch.tensor([[1, 2, -100]])) == []


def test_a_backward_op_is_mended_though_no_kernel_objects():
    forward, backward = guarded(INDEXED["embedding"], torch.tensor([1, 10**9]))
    assert (forward.fails_on_cuda, forward.fails_on_cpu) == (True, True)
    assert (backward.op, backward.fails_on_cuda, backward.fails_on_cpu) == ("embedding", False, False)
