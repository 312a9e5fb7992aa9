"""Whether the job's updates come to the gate. Only then may a guard change a value, since the step can be dropped."""

from typing import Any

from lastgood.intercept import events
from lastgood.records.kinds import SourceKind
from lastgood.steps.tracker import Step

_DRY_RUNS = 8  # on inputs from no loader, as when a library finds a model's shapes


class GateReach:
    def __init__(self) -> None:
        self.bypass: str | None = None  # how an update has gone round the gate, which is for good
        self._doubt: str | None = None  # the same, until an update does come
        self._was_reached = False
        self._decisions = self._steps_in_doubt = 0

    @property
    def can_hold_back(self) -> bool:
        return not (self.bypass or self._doubt)

    @property
    def reason_to_tell(self) -> str | None:
        """A doubt that one step settles is not worth a line."""
        return self.bypass or (self._doubt if self._steps_in_doubt > 1 else None)

    def follow(self, event: events.Event, decisions: int) -> None:
        """Once the gate has dealt with the event. `decisions` counts all that it has made."""
        if decisions != self._decisions:
            self._decisions, self._doubt, self._steps_in_doubt, self._was_reached = decisions, None, 0, True
        match event:
            case events.GraphCapturing("update"):
                self.bypass = "the optimizer steps inside a CUDA graph"
            case events.OptimizerInBackward():
                self.bypass = "an optimizer steps inside the backward pass"
            case events.GraphCapturing("backward"):  # an update that is written by hand may follow in the graph
                self._doubt = "no optimizer step has followed the CUDA graph's backward pass so far"

    def step_ended(self, step: Step[Any]) -> None:
        """With `torch.autograd.grad` and an update by hand, nothing of a step's end can be seen."""
        self._was_reached |= step.backwards > 0
        source = step.pass_.source
        is_dry_run = source.kind == SourceKind.INPUTS and source.ended_steps <= _DRY_RUNS
        if step.training and not (self._was_reached or is_dry_run):
            self._doubt = self._doubt or "it has seen no backward pass or optimizer step so far"
        self._steps_in_doubt += bool(self._doubt)
