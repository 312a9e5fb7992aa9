"""Takes a bad value out of its tensor for the rest of a trial.

The guard hands the failing op a safe copy. But a metric may check the same labels next, and its error would end the
process, so that every failing trial cost a whole start-up.
"""

import contextlib

import torch

from lastgood.guards.preconditions import Violation


class Mended:
    def __init__(self) -> None:
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, violation: Violation) -> None:
        """Puts zeros in place of the bad values, since 0 is a valid class, index and probability."""
        if violation.mask is not None and not violation.tensor.requires_grad:
            with contextlib.suppress(RuntimeError):  # an expanded view cannot be written to
                tensor = violation.tensor.data  # so autograd does not see the change
                original = tensor.to("cpu", copy=True)
                tensor.masked_fill_(violation.mask, 0)
                self._originals.append((tensor, original))

    def undo(self) -> None:
        """Puts the values back, since the tensors may be part of the dataset or the model."""
        while self._originals:
            tensor, original = self._originals.pop()
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(original)
