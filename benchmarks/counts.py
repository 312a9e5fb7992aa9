"""What one step makes the hook do on a GPU, counted without one: the CUDA code runs on host tensors that stand in.

On a GPU the hook's cost is its kernel launches and its Python, so these counts are what it can be judged by.
"""

import contextlib
import itertools
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset, default_collate

from benchmarks.harness import ROOT, Row, scratch

CASES = {
    "on_host": "2 layers on the CPU, with the copy of their weights",
    "small": "2 layers",
    "deep": "400 layers",
    "mixed": "weights of three types, and GradScaler",
    "two_losses": "two backward passes a step",
    "resident": "a batch of 2 tensors that is already on the GPU",
}
_WARM_UP, _STEPS = 24, 64
_HOST: dict[int, torch.Tensor] = {}  # kept alive, or a storage's address would be reused


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    _HOST[tensor.untyped_storage().data_ptr()] = tensor
    return tensor


def is_on_device(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() not in _HOST


def stand_in() -> Any:
    from lastgood.hook.device.devices import CudaDevice

    class StandIn(CudaDevice):
        holds = staticmethod(is_on_device)

        def share(self, pages: torch.Tensor) -> bool:
            return on_host(pages) is pages

    cuda = SimpleNamespace(
        get_device_properties=lambda _: SimpleNamespace(name="stand-in"),
        device_count=lambda: 1,
        get_rng_state=lambda _: on_host(torch.zeros(16, dtype=torch.uint8)),
        current_stream=lambda _: SimpleNamespace(query=lambda: False),
    )
    return StandIn(torch.device("cpu", 0), cuda)


class Counting(TorchDispatchMode):
    """Counts what goes on behind the boundary. A view launches no kernel, and a `foreach` call counts as one."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.counts_calls = False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(map(is_on_device, given)) or op is torch.ops.aten.arange.start:
            self.operations[op.overloadpacket.__name__] += not op.is_view
        elif given:
            for each in tree_leaves(result):
                _ = isinstance(each, torch.Tensor) and on_host(each)
        return result

    def _note_call(self, frame: Any, event: str, _argument: Any) -> None:
        self.calls[frame.f_code.co_name] += event == "call"

    def around(self, work: Any, *arguments: Any) -> Any:
        with contextlib.nullcontext() if self.counts_calls else self:
            sys.setprofile(self._note_call if self.counts_calls else None)
            try:
                return work(*arguments)
            finally:
                sys.setprofile(None)


class Typed(nn.ModuleList):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return sum(layer(inputs.to(layer.weight.dtype)).float() for layer in self)


def count(case: str) -> dict[str, Any]:
    from lastgood.hook import memory
    from lastgood.hook.device import devices
    from lastgood.hook.install import install
    from lastgood.hook.state.weights import WeightCopier
    from lastgood.intercept.boundary import boundary

    if case != "on_host":
        device, WeightCopier.keep = stand_in(), lambda *_, **__: None
        memory.gpu_use, memory.gpu_limit = lambda _: (0, 0), lambda _: 1 << 30
        devices.device_for = lambda tensor: device if is_on_device(tensor) else None
    counting, run = Counting(), boundary.run
    boundary.run = lambda work, *arguments: run(counting.around, work, *arguments)
    install(str(Path.cwd()), {}, {}, by_watch=True)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(400 if case == "deep" else 2)))
    if case == "mixed":
        model = Typed(nn.Linear(4, 4, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float64))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler("cpu", enabled=case == "mixed")
    size = _WARM_UP + 2 * _STEPS + 1
    collate = default_collate if case == "resident" else lambda rows: list(map(on_host, default_collate(rows)))
    loader = DataLoader(TensorDataset(torch.rand(size, 4), torch.randint(4, (size,))), collate_fn=collate)
    totals = []
    for step, (inputs, targets) in enumerate(loader):
        totals.append(counting.calls.total())
        if step == _WARM_UP:
            counting.operations.clear()
        counting.counts_calls = _WARM_UP + _STEPS <= step < size - 1
        if step == _WARM_UP + _STEPS:
            operations = dict(+counting.operations)
        for _ in range(2 if case == "two_losses" else 1):
            scaler.scale(nn.functional.cross_entropy(model(inputs.clone()), targets.clone())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert boundary.tracker.observers
    operations, calls = ({name: n / _STEPS for name, n in each.items()} for each in (operations, +counting.calls))
    # The mean has chores that are due by the clock, so a slower machine has more of them in a step.
    fewest = min(after - before for before, after in itertools.pairwise(totals[-_STEPS:]))
    return {"operations": operations, "calls": sum(calls.values()), "fewest_calls": fewest, "by_function": calls}


def counted(case: str) -> dict[str, Any]:
    """In a process of its own, since it patches torch."""
    with scratch() as (_, variables):
        command = [sys.executable, "-m", "benchmarks.counts", case]
        return json.loads(subprocess.run(command, env=variables, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def measure(_quick: bool = False) -> Iterator[Row]:
    for case, name in CASES.items():
        found = counted(case)
        total, copies = (sum(n for op, n in found["operations"].items() if word in op) for word in ("", "copy"))
        measured = f"{total:.1f}, of which {copies:.0f} copies; {found['calls']:.0f} Python calls"
        if case == "on_host":
            yield f"Python calls in a step: {name}", f"{found['calls']:.0f}", "100"
        else:
            yield f"Device operations in a step: {name}", measured, "12; 100 for 2 layers"


if __name__ == "__main__":
    print(json.dumps(count(sys.argv[1])))
