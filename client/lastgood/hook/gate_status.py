"""What the recorder needs to know of the gate. Only the protector writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lastgood.records.captures import ErrorReport


class Gating(NamedTuple):
    """What the gate has made of a step."""

    code: Tensor | float = 0.0  # of a cause that its loss may not show
    update: int = 0  # the same for the steps behind one optimizer step
    feeds_update: bool = True
    has_passed: bool = False  # its update was let through
    is_left_to_script: bool = False  # it skipped the step or ended in it, so the gate has had no say
    error: ErrorReport | None = None  # that the script was spared


@dataclass
class GateStatus:
    policy: str = "record"  # as `--on-fault`, until an update has gone round the gate
    has_guards: bool = False
    reads_gradients: bool = False  # at the update, for the recorder too
    buffer_before_step: Callable[[str, Tensor], Tensor] | None = None
    healed: int = 0  # blamed samples that are left out by now
    of_step: Gating | None = None  # that is ending
