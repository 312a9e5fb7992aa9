"""`python device.py late|abort SCRIPT` runs a script on the CPU with the symptoms that a GPU gives a failed assert.

Under `late` the op seems to work, and the error comes with a later step's first op. Under `abort` the process dies
at once. With CUDA_LAUNCH_BLOCKING=1 the CPU's own error stands in for the GPU's.
"""

import os
import resource
import runpy
import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ASSERTS = {  # by op: the kernel, its condition, and the place of the operand that it checks
    "nll_loss_forward": ("Loss.cu:250: nll_loss_forward_reduce_cuda_kernel_2d", "t >= 0 && t < n_classes", 1),
    "embedding": ("Indexing.cu:1553: indexSelectLargeIndex", "srcIndex < srcSelectDimSize", 1),
    "binary_cross_entropy": ("Loss.cu:95: operator()", "target_val >= zero && target_val <= one", 1),
}
_ERROR = "CUDA error: device-side assert triggered"


class Gpu(TorchDispatchMode):
    def __init__(self, aborts: bool) -> None:
        super().__init__()
        self.has_failed, self._aborts = False, aborts

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if self.has_failed and name in ("addmm", "nll_loss_backward", "embedding_dense_backward"):
            raise RuntimeError(_ERROR)
        try:
            return op(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            if name not in _ASSERTS:
                raise
        kernel, condition, at = _ASSERTS[name]
        where = f"/pytorch/aten/src/ATen/native/cuda/{kernel}: block: [0,0,0], thread: [1,0,0]"
        print(f"{where} Assertion `{condition}` failed.", file=sys.stderr, flush=True)
        if self._aborts:
            os.abort()
        self.has_failed = True
        return op(*args[:at], torch.zeros_like(args[at]), *args[at + 1 :], **(kwargs or {}))


def main() -> None:
    _, symptom, *sys.argv = sys.argv
    sys.argv[0] = os.path.abspath(sys.argv[0])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        runpy.run_path(sys.argv[0], run_name="__main__")
        return
    with Gpu(aborts=symptom == "abort") as gpu:
        runpy.run_path(sys.argv[0], run_name="__main__")
    if gpu.has_failed:
        raise RuntimeError(_ERROR)


if __name__ == "__main__":
    main()
