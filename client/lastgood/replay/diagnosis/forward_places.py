"""Remembers where each node of autograd was made, so that a backward op can be named by its forward op.

Autograd numbers its nodes for each thread apart, and a GPU's backward pass has a thread of its own. So the nodes that
are made in a backward pass, as a checkpoint's are, cannot go by number. They are marked one by one.
"""

import threading
from typing import Any, NamedTuple

import torch

from lastgood.records.places import Place
from lastgood.replay.diagnosis.non_finite import flatten
from lastgood.tensors import torch_private

_MARK = "lastgood"


class Made(NamedTuple):
    place: Place | None
    module: torch.nn.Module | None
    op: str


def is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


class ForwardPlaces:
    def __init__(self) -> None:
        self._by_number: dict[int, Made] = {}
        self._thread = threading.get_ident()  # that those are of
        self._unmarked: tuple[Any, Made] | None = None

    def lacks_newest(self) -> bool:
        return torch_private.next_node_number() - 1 not in self._by_number

    def note_newest(self, made: Made) -> None:
        """Notes where the newest autograd node was made. It exists before a dispatch mode sees its op."""
        self._by_number[torch_private.next_node_number() - 1], self._thread = made, threading.get_ident()

    def note_in_backward(self, outputs: Any, made: Made) -> None:
        """Notes an op of the backward pass. Its outputs get their node later, so call `mark` before the next op."""
        self._unmarked = outputs, made

    def mark(self) -> None:
        if self._unmarked:
            (outputs, made), self._unmarked = self._unmarked, None
            for output in flatten([outputs]):
                if isinstance(output, torch.Tensor) and output.grad_fn:
                    output.grad_fn.metadata.setdefault(_MARK, made)  # type: ignore[attr-defined]

    def of(self, node: Any) -> Made | None:
        number = torch_private.number_of(node)
        may_be_own = threading.get_ident() != self._thread and number < torch_private.next_node_number()
        # No op makes the node of a custom function, so it has no mark.
        return node.metadata.get(_MARK) or (None if may_be_own and is_custom(node) else self._by_number.get(number))
