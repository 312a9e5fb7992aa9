"""Where CUDA and the CPU agree, a precondition fails exactly when torch raises."""

import io
import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lastgood.faults.errors import ErrorClass, classify_error
from lastgood.faults.logs.scanner import scan_stream
from lastgood.faults.table import OPS
from lastgood.guards.preconditions import check, check_one_hot, schemas
from lastgood.records.codec import to_json
from tests.preconditions.calls import INDEXED, VALUED, Guard, cpu_error, guarded, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDED = settings(max_examples=25, deadline=None, derandomize=True, database=None)
INTEGERS = st.sampled_from([-100, -6, -5, -4, -2, -1, 3, 4, 5, 6, 255])
FLOATS = st.sampled_from([math.nan, math.inf, -math.inf, -1.0, -1e-6, -0.0, 1.0, 1.000001, 255.0])


def four(usual, edge):
    """Mostly valid values, so that one value at a boundary decides."""
    changes = st.dictionaries(st.integers(0, 3), edge, max_size=2)
    return st.builds(
        lambda values, changed: [changed.get(place, value) for place, value in enumerate(values)],
        st.lists(usual, min_size=4, max_size=4),
        changes,
    )


def assert_agrees(name, call, operand):
    untouched = operand.clone()
    error, violations = cpu_error(call, operand), guarded(call, operand)
    torch.testing.assert_close(operand, untouched, equal_nan=True)
    assert bool(violations) == (error is not None), error
    if violations:
        first, type_name = violations[0], type(error).__name__
        assert (first.op, first.fails_on_cpu) == (name.split()[0], True)
        assert classify_error(type_name, str(error)) == ErrorClass(first.family), error
        assert scan_stream(io.BytesIO(f"{type_name}: {error}".encode())).family == first.family, error
        json.dumps(to_json(first.bad_operand()), allow_nan=False)


@pytest.mark.parametrize("name", INDEXED)
@SEEDED
@given(four(st.integers(0, 2), INTEGERS))
@example([3, 0, 1, 0])
@example([4, 0, 0, 0])
@example([5, 0, 0, 0])
@example([-1, 0, 0, 0])
@example([-5, 0, 0, 0])
@example([-6, 0, 0, 0])
@example([0, 5, 0, 0])
def test_integer_operands(name, values):
    assert_agrees(name, INDEXED[name], torch.tensor(values))


@pytest.mark.parametrize("name", VALUED)
@SEEDED
@given(four(st.sampled_from([0.0, 0.25, 1.0]), FLOATS))
@example([0.0, 0.0, 0.0, 0.0])
@example([math.nan, 0.5, 0.5, 0.5])
def test_float_operands(name, values):
    assert_agrees(name, VALUED[name], torch.tensor(values))


@SEEDED
@given(four(st.integers(0, 2), INTEGERS), st.sampled_from([-1, 4, 5]))
def test_one_hot(values, num_classes):
    labels = torch.tensor(values)
    error, violation = cpu_error(lambda _, i: F.one_hot(i, num_classes), labels), check_one_hot(labels, num_classes)
    assert (violation is None) == (error is None)
    if violation:
        assert classify_error("RuntimeError", str(error)).family == violation.family == "index_range"
        assert F.one_hot(*violation.safe_args).sum() == 4


@pytest.mark.parametrize("name", ["nll_loss", "nll_loss image", "embedding_bag", "multilabel_margin_loss"])
def test_inference_mode_where_ops_arrive_undecomposed(name):
    x = weights()
    with torch.inference_mode(), Guard() as guard:
        INDEXED[name](x, torch.tensor([0, 9, 1, 1]))
    assert [violation.values for violation in guard.violations] == [[9]]


def test_the_report():
    target = torch.tensor([255, 3, -100, -1, 255, 10])
    violation = check(torch.ops.aten.nll_loss_forward.default, (torch.zeros(6, 10), target, None, 1, -100), {})
    assert violation.tensor is target
    assert violation.mask.tolist() == [True, False, False, True, True, True]
    assert violation.op == "nll_loss"
    assert to_json(violation.bad_operand()) == {
        "family": "class_target",
        "argument": "target",
        "shape": [6],
        "dtype": "int64",
        "values": [-1, 10, 255],
        "count": 4,
        "total": 6,
        "low": 0,
        "high": 9,
        "ignore": -100,
        "size": 10,
        "allowed": "[0, 10) or -100",
        "fails_on_cuda": True,
        "fails_on_cpu": True,
        "note": None,
        "counts_up": False,
    }


def test_many_values_keep_both_ends_and_nan():
    p = torch.tensor([math.nan, math.inf, -math.inf, *range(2, 30)], dtype=torch.bfloat16)
    values = to_json(check(torch.ops.aten.bernoulli.default, (p,), {}).values)
    assert values == ["-inf", 2, 3, 27, 28, 29, "inf", "nan"]


def test_uint8_targets_do_not_wrap_onto_the_ignored_value():
    target = torch.tensor([156, 1], dtype=torch.uint8)
    assert check(torch.ops.aten.nll_loss_forward.default, (torch.zeros(2, 3), target, None, 1, -100), {}).values == [
        156
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x, x * 9),
        lambda x: F.cross_entropy(x * math.nan, torch.full((4,), -100)),
        lambda x: F.binary_cross_entropy_with_logits(x * math.nan, x * 7),
        lambda x: torch.bernoulli(x * 9, 0.5),
        lambda x: x[torch.tensor([9]), torch.tensor([], dtype=torch.long)],
        lambda x: F.embedding(torch.tensor([9], device="meta"), x.to("meta")),
    ],
)
def test_calls_that_no_kernel_rejects(call):
    with Guard() as guard:
        call(weights().detach())
    assert guard.violations == []


def test_every_aten_name_in_the_table_has_its_arguments_in_this_torch():
    for precondition in (precondition for op in OPS for precondition in op.preconditions):
        for name in set(precondition.aten) - (set() if hasattr(torch, "_grouped_mm") else {"_grouped_mm"}):
            signatures = [set(schemas.argument_names(op)) for op in schemas.overloads(name)]
            assert any(set(precondition.arguments) <= signature for signature in signatures), name
