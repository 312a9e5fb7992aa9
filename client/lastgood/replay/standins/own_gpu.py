"""Keeps a replay on the GPU that it was given. Another may be in use by somebody else's job."""

import os
from typing import Any

import torch

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def pin(visible: str) -> None:
    """Keeps CUDA_VISIBLE_DEVICES fixed. Scripts set it themselves, and CUDA reads it at its first use."""
    os.environ[_VISIBLE] = visible
    usual: Any = type(os.environ)

    class Pinned(usual):
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, visible if name == _VISIBLE else value)

        def __delitem__(self, name: str) -> None:
            if name != _VISIBLE:
                super().__delitem__(name)

        def clear(self) -> None:
            for name in list(self):
                del self[name]

    os.environ.__class__ = Pinned


def mismatch(visible: str | None) -> str | None:
    """Says so if another GPU is in use, as when a library has started CUDA. MIG may report its parent's UUID."""
    if not (visible and visible.startswith("GPU-") and torch.cuda.is_initialized()):
        return None
    uuid = getattr(torch.cuda.get_device_properties(0), "uuid", None)
    if uuid is None or f"GPU-{uuid}".startswith(visible):
        return None
    return f"the script has moved the replay from {visible} to GPU-{uuid}"
