"""Each guard, in this process: on the host, and as on a device whose values cannot be read."""

import contextlib
import math
import runpy
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

from lastgood.faults.table import OPS
from lastgood.guards import causes, kernels
from lastgood.guards.flags import Flags
from tests.preconditions.calls import INDEXED, VALUED, cpu_error, weights

pytestmark = [
    pytest.mark.skipif(not kernels.are_available(), reason="this torch has no get_kernel"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
CALLS = {**INDEXED, **VALUED, "one_hot": lambda x, i: x * F.one_hot(i, 5)}
INTEGERS = [[1, 0, 2, 1], [0, 1, 0, 0], [3, 0, 1, 0], [5, 1, 1, 0], [-1, 0, 0, 0], [-6, 1, 0, 0], [6, 0, 255, -100]]
FLOATS = [[0.5, 0.25, 1, 0], [math.nan, 1, 1, 1], [0.5, -1, 0.5, 0.5], [0, 0, 0, 255]]


@pytest.fixture
def guard():
    installed, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)  # or an op that writes one place twice gives either value

    def install(lags=lambda _: False):
        flags = Flags(lags)
        installed.append(kernels.Guards(flags, lambda: True))
        return flags

    yield install
    for guards in installed:
        guards.remove()
    torch.set_num_threads(threads)


def outcome(call, operand):
    torch.manual_seed(0)
    x = weights()
    result = call(x, operand)
    if result is not None and result.requires_grad:
        result.sum().backward()
    return result, None if x.grad is None else x.grad.to_dense()


@pytest.mark.parametrize("on_device", [False, True])
def test_a_guard_trips_exactly_where_torch_raises_and_changes_no_other_call(guard, on_device):
    cases = [
        (name, call, torch.tensor(values, dtype=torch.float32 if name in VALUED else None))
        for name, call in CALLS.items()
        for values in (FLOATS if name in VALUED else INTEGERS)
    ]
    bare = [cpu_error(call, operand) or outcome(call, operand) for _, call, operand in cases]
    flags, tripped = guard(lambda _: on_device), set()
    for (name, call, operand), expected in zip(cases, bare, strict=True):
        found = outcome(call, operand)
        code = int(flags.take())
        if isinstance(expected, Exception):
            assert causes.describe(code).cause.startswith(f"{name.split()[0]} was given"), (name, operand)
            tripped.add(name.split()[0])
        else:
            assert code == 0, (name, operand)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert tripped == {op.name for op in OPS if any(each.cpu for each in op.preconditions)}


def test_the_flag_keeps_the_first_op_and_works_in_inference_mode(guard):
    flags = guard(lambda _: True)
    with torch.inference_mode():
        F.cross_entropy(F.embedding(torch.tensor([9]), torch.ones(4, 3)), torch.tensor([7]))
        F.cross_entropy(torch.ones(1, 3), torch.tensor([7]))
    assert causes.describe(int(flags.take())).cause == "embedding was given a value that it rejects"
    assert flags.take() == 0


def test_a_checkpointed_forward_pass_is_guarded_again(guard):
    flags, x = guard(), weights()
    torch.utils.checkpoint.checkpoint(lambda x: x[torch.tensor([9])].exp(), x, use_reentrant=False).sum().backward()
    assert flags.take() and x.grad.isfinite().all()


def test_an_error_that_the_script_handles_is_left_to_it(guard):
    flags, layers = guard(), torch.nn.Sequential(torch.nn.Embedding(3, 2))
    try:
        found = layers(torch.tensor([3]))
    except IndexError:
        found = None
    with contextlib.suppress(LookupError):
        found = layers(torch.tensor([3]))
    assert (found, flags.take()) == (None, 0)
    try:
        for _ in range(2):
            found = layers(torch.tensor([3]))
    except IndexError:
        found = None
    assert found is not None and flags.take()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_is_guarded_also_after_it_was_cached_without_guards(guard, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def step(x, ids):
        return F.cross_entropy(F.embedding(ids + 1, x), ids * F.one_hot(ids, 4)[:, 0])

    good, compiled = torch.tensor([0, 1, 2, 0]), torch.compile(step, backend=backend, fullgraph=True)
    bare = outcome(compiled, good)
    torch.compiler.reset()
    flags = guard()
    torch.testing.assert_close(outcome(compiled, good), bare, rtol=0, atol=0)
    assert flags.take() == 0
    assert outcome(compiled, torch.tensor([0, 1, 3, 0]))[1].isfinite().all()
    assert causes.describe(int(flags.take())).cause == "an index in compiled code was out of range"
    torch.compiler.reset()


def test_an_exported_or_traced_model_holds_no_guard(guard):
    guard()
    model, ids = torch.nn.Embedding(3, 2), torch.tensor([1, 2])
    graphs = torch.export.export(model, (ids,)).run_decompositions().graph, torch.jit.trace(model, ids).graph
    assert [graph for graph in map(str, graphs) if "lastgood." in graph or "clamp" in graph] == []


@pytest.mark.parametrize("inference", [False, True])
def test_other_threads_run_while_a_guarded_op_works(guard, inference):
    guard(lambda _: True)
    values, mask, other_ran = torch.ones(4_000_000), torch.ones(4_000_000, dtype=torch.bool), threading.Event()
    may_run, interval = threading.Lock(), sys.getswitchinterval()
    may_run.acquire()
    threading.Thread(target=lambda: (may_run.acquire(), other_ran.set())).start()
    sys.setswitchinterval(60)  # so it runs only where this thread lets go of the GIL
    key = torch._C.DispatchKey.BackendSelect if inference else torch._C.DispatchKey.AutogradCPU
    keys = torch._C.DispatchKeySet(key).add(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.CPU)
    try:
        may_run.release()
        # From the guard on, since the way to it lets go of the GIL too.
        torch.library.get_kernel(torch.ops.aten.index.Tensor, key).call_boxed(keys, values, [mask])
        assert other_ran.is_set()
    finally:
        sys.setswitchinterval(interval)


def test_a_librarys_handler_for_another_type_of_error_does_not_count(guard, tmp_path):
    source = "def attempt(call):\n    try:\n        return call()\n    except RuntimeError:\n        return 'caught'\n"
    (library := tmp_path / "site-packages" / "library.py").parent.mkdir()
    library.write_text(source)
    attempt = runpy.run_path(str(library))["attempt"]
    flags, values, index = guard(), torch.ones(3), torch.tensor([5])
    assert attempt(lambda: values.gather(0, index)) == "caught" and not flags.take()
    assert attempt(lambda: values[index] + values.gather(0, index)).tolist() == [2] and flags.take()
