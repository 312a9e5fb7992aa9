"""Whether the script hands each backward pass's gradients straight to its optimizer. One reading then serves for both.

The gate always reads them at the update. A script that clips or accumulates them needs another reading after each
backward pass, for their true norm and for the step that spoiled them.
"""

from lastgood.steps.models import Models
from lastgood.tensors import torch_private

_UPDATES_TO_SHOW_IT = 2


class GradientUse:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._direct_updates = 0
        self._is_indirect = False  # for good
        self._after_backward: list[tuple[int, int]] | None = None  # until the update

    @property
    def is_direct(self) -> bool:
        return not self._is_indirect and self._direct_updates >= _UPDATES_TO_SHOW_IT

    def backward_starting(self, *, is_scaled: bool) -> None:
        self._is_indirect |= is_scaled or self._after_backward is not None

    def backward_done(self) -> None:
        self._after_backward = None if self._is_indirect else torch_private.gradient_versions(self._models.trained())

    def optimizer_stepping(self) -> None:
        if self._after_backward is not None:
            self._is_indirect |= torch_private.gradient_versions(self._models.trained()) != self._after_backward
            self._direct_updates, self._after_backward = self._direct_updates + 1, None
