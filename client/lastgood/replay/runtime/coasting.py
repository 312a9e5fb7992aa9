"""Leaves out a model's work in the steps that only bring a script to the job's step count."""

from collections.abc import Callable
from typing import Any

import torch

from lastgood.batches import rows
from lastgood.batches.structure import tensors_in
from lastgood.intercept.patch import Patch
from lastgood.steps.models import Models


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return rows.rebuild(value, lambda _, part: change(part) if isinstance(part, torch.Tensor) else rows.KEEP)


class Coasting:
    """Skips a model's work. While it is on, a module answers inputs of one shape as it did the first of them."""

    def __init__(self, models: Models, is_on: Callable[[], bool]) -> None:
        self._models, self._is_on = models, is_on
        self._outputs: dict[object, tuple[Any, list[torch.Tensor]]] = {}
        self._is_inside = False
        Patch("torch.nn:Module.__call__", self._wrap, "leaves out the model's work").apply()

    def _anchors(self, module: torch.nn.Module) -> list[torch.Tensor]:
        """The smallest parameter of each optimizer: GradScaler objects to one that has no gradient at all."""
        own = {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
        optimizers = self._models.optimizers().values()
        held = ([p for group in each.param_groups for p in group["params"] if id(p) in own] for each in optimizers)
        return [min(parameters, key=torch.numel) for parameters in held if parameters]

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_inside or not self._is_on():
                return original(module, *args, **kwargs)
            inputs = list(tensors_in((args, kwargs)))
            key = id(module), module.training, torch.is_grad_enabled(), *(tensor.shape for tensor in inputs)
            if key in self._outputs:
                output, anchors = self._outputs[key]
                sources = [*anchors, *(tensor for tensor in inputs if tensor.requires_grad)]
                zero = sum(source.flatten()[:0].sum() for source in sources)
                return _map_tensors(output, lambda tensor: tensor + zero if tensor.requires_grad else tensor.clone())
            self._is_inside = True
            try:
                output = original(module, *args, **kwargs)
            finally:
                self._is_inside = False
            kept = _map_tensors(output, lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))
            self._outputs[key] = kept, self._anchors(module)
            return output

        return call
