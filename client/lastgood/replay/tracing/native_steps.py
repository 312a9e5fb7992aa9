"""Shows a flow the steps that Python's tracing cannot see into: torch ops and OpenCV calls."""

import re
import sys
import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

from lastgood.batches import opened_files
from lastgood.replay.tracing.flow import Flow
from lastgood.tensors.torch_private import TorchDispatchMode

_OPENCV_MODES = {0: "nearest", 1: "bilinear", 2: "bicubic", 3: "area", 4: "lanczos", 5: "bilinear", 6: "nearest"}
_OPENCV_MODE_AT = {"resize": 5, "warpAffine": 4, "warpPerspective": 4, "remap": 3}  # among the arguments
_OPENCV_TRACED = (*_OPENCV_MODE_AT, "GaussianBlur", "blur", "copyMakeBorder")
_GRID_MODES = ("bilinear", "nearest", "bicubic")


class TorchOps(TorchDispatchMode):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, mode = op.overloadpacket.__name__, None
        if name.startswith(("empty", "new_empty", "set_", "resize", "_local")):  # their memory holds anything
            return op(*args, **(kwargs or {}))
        if resampling := re.search(r"upsample_([a-z]+)", name):
            name, mode = "interpolate", resampling[1]
        elif name.startswith("grid_sampler"):
            name, mode = "grid_sample", _GRID_MODES[args[2]]
        listed = (item for arg in args[name == "copy_" :] for item in (arg if type(arg) is list else [arg]))
        tensors = [item for item in listed if isinstance(item, torch.Tensor)]
        # Only this op takes a tensor that no other has made. Any other tensor that is new to the flow was stored.
        operands = self._flow.watching(self._flow.passed, tensors, name.startswith("lift_fresh"))
        result = op(*args, **(kwargs or {}))
        self._flow.watching(self._flow.op_ended, name, mode, operands, result)
        return result


def opencv_traced(flow: Flow) -> AbstractContextManager[None]:
    """Traces OpenCV's functions. They are written in C, so a trace would not show their arguments."""
    thread = threading.get_ident()

    def traced(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        operands = flow.watching(flow.passed, args[0] if args else kwargs.get("src"))
        result = original(*args, **kwargs)
        mode = None
        if at := _OPENCV_MODE_AT.get(name):
            flags = args[at] if len(args) > at else kwargs.get("interpolation", kwargs.get("flags"))
            mode = _OPENCV_MODES.get(1 if flags is None else int(flags) & 7)
        flow.watching(flow.op_ended, f"cv2.{name}", mode, operands, result)
        return result

    return opened_files.wrapped(sys.modules.get("cv2"), _OPENCV_TRACED, traced)
