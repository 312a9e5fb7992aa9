"""Writes a script that calls one op on the inputs that it rejected."""

import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lastgood.guards.preconditions import Violation, schemas
from lastgood.guards.preconditions.schemas import OpOverload
from lastgood.tensors.pieces import unexpanded

_SCRIPT = '''"""{summary}"""

import os
from pathlib import Path

os.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # So that the failing op itself raises.

import torch
from safetensors.torch import load_file

{device}
inputs = load_file(Path(__file__).with_name("repro.safetensors"), device=device)
{body}
'''
_ANY_DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
_CPU_ONLY = 'device = "cpu"  # CUDA does not check this.'
_CUDA_ONLY = """if not torch.cuda.is_available():
    raise SystemExit("This needs a GPU: the CPU does not check these inputs and may crash on them.")
device = \"cuda\""""
_NO_DEVICE = """raise SystemExit("No kernel checks these inputs, and they may crash it. Remove this line to try.")
device = \"cpu\""""


def write_repro(
    folder: Path,
    op: OpOverload | str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    violation: Violation,
    max_bytes: int = 64 << 20,
) -> None:
    """Writes folder/repro.py and folder/repro.safetensors. Call it before the op runs.

    Operands that do not fit in max_bytes become zeros of their shape; of the offending operand, the
    offending elements are kept. Masks and counts whose every element matters are kept whatever their
    size. The script never hands bad values to a CPU kernel that does not check them: it exits with
    a message instead.
    """
    if isinstance(op, str):
        function, names = f"torch.nn.functional.{op}", ["tensor", "num_classes"]
    else:
        function, names = f"torch.ops.{op}", schemas.argument_names(op)
    inputs = _Inputs(violation, max_bytes)
    arguments = [f"{inputs.source(name, value)},  # {name}" for name, value in zip(names, args, strict=False)]
    arguments += [f"{name}={inputs.source(name, value)}," for name, value in kwargs.items()]
    body = [*inputs.setup, f"{function}(", *(f"    {argument}" for argument in arguments), ")"]
    if violation.fails_on_cpu:
        device = _ANY_DEVICE if violation.fails_on_cuda else _CPU_ONLY
    else:
        device = _CUDA_ONLY if violation.fails_on_cuda else _NO_DEVICE
    values = ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in violation.values)
    summary = f"{violation.op} rejects its {violation.argument}: found {values}, allowed {violation.allowed}."

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "repro.safetensors").write_bytes(safetensors.torch.save(inputs.tensors))
    (folder / "repro.py").write_text(_SCRIPT.format(summary=summary, device=device, body="\n".join(body)), "utf-8")


class _Inputs:
    """Turns arguments into Python source, and collects the tensors that the source refers to."""

    def __init__(self, violation: Violation, max_bytes: int) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.setup: list[str] = []
        self._violation = violation
        self._max_bytes = max_bytes
        # The offending operand has the first claim on the space, wherever it stands in the call.
        reserved = unexpanded(violation.tensor).nbytes
        self._room = max_bytes - reserved if reserved <= max_bytes else max_bytes // 2

    def source(self, name: str, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._tensor(name, value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.source(f'{name}.{place}', item) for place, item in enumerate(value))}]"
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, torch.Generator):
            return "None"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return repr(value)

    def _tensor(self, name: str, tensor: torch.Tensor) -> str:
        shape = list(tensor.shape)
        if tensor.is_sparse:
            tensor = tensor.detach().coalesce()
            parts = self._tensor(f"{name}.indices", tensor.indices()), self._tensor(f"{name}.values", tensor.values())
            return f"torch.sparse_coo_tensor({parts[0]}, {parts[1]}, {shape}, check_invariants=True)"
        compact = unexpanded(tensor)
        if tensor is self._violation.tensor:
            if compact.nbytes > self._max_bytes and self._violation.mask is not None:
                return self._offending_elements(name, tensor, self._violation.mask)
        elif tensor.is_complex() or (compact.nbytes > self._room and tensor.dtype != torch.bool):
            return f"torch.zeros({shape}, dtype={tensor.dtype}, device=device)"
        else:
            self._room -= compact.nbytes
        return self._save(name, compact) + ("" if compact.shape == tensor.shape else f".expand({shape})")

    def _offending_elements(self, name: str, tensor: torch.Tensor, mask: torch.Tensor) -> str:
        # A whole row at the least, since a row of zeros offends only as a whole.
        positions = (
            mask.flatten().nonzero().flatten()[: max(self._max_bytes // 32, tensor.size(-1) if tensor.dim() else 1)]
        )
        fill = "ones" if tensor.is_floating_point() else "zeros"
        saved = self._save(f"{name}.positions", positions), self._save(f"{name}.values", tensor.flatten()[positions])
        self.setup += [
            f"# {name} was too large to save, so only offending elements are real.",
            f"offending = torch.{fill}({list(tensor.shape)}, dtype={tensor.dtype}, device=device)",
            f"offending.view(-1)[{saved[0]}] = {saved[1]}",
        ]
        return "offending"

    def _save(self, name: str, tensor: torch.Tensor) -> str:
        # A copy, because safetensors refuses views and tensors that share memory.
        self.tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return f'inputs["{name}"]'
