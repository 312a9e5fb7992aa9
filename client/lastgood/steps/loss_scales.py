"""Finds the loss scale of a scaler other than GradScaler, such as DeepSpeed's, Megatron's or fairseq's.

All of them keep float16 weights, and multiply the loss by a power of two just before the backward pass.
"""

import math
from typing import Any

from torch import Tensor

from lastgood.tensors import torch_private


def scale_of(root: Any, gradients: Any) -> Tensor | float | None:
    """The scale of a backward pass over float16 weights. It is 1 where only a later pipeline stage knows it."""
    if gradients is not None:
        return 1.0
    factor = torch_private.constant_factor(root) if isinstance(root, Tensor) and root.numel() == 1 else None
    if factor is None or (isinstance(factor, Tensor) and not factor.is_cpu):  # which cannot be read without waiting
        return factor
    return float(factor) if factor >= 1 and math.frexp(factor)[0] == 0.5 else None
