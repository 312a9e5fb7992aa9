"""Whether the job's updates come to the gate. Only then may a guard change a value, since the step can be dropped."""

from lastgood.records.kinds import SourceKind
from lastgood.steps.observer import Step, StepPart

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

    def follow(self, decisions: int) -> None:
        """Takes the count of all the decisions that the gate has made."""
        if decisions != self._decisions:
            self._decisions, self._doubt, self._steps_in_doubt, self._was_reached = decisions, None, 0, True

    def graph_capturing(self, part: StepPart) -> None:
        if part == "update":
            self.bypass = "the optimizer steps inside a CUDA graph"
        elif part == "backward":  # an update that is written by hand may follow in the graph
            self._doubt = "no optimizer step has followed the CUDA graph's backward pass so far"

    def step_ended(self, step: Step) -> None:
        """Notes whether a step reached the gate. With `torch.autograd.grad` and an update by hand, none does."""
        self._was_reached |= step.backwards > 0
        source = step.pass_.source
        is_dry_run = source.kind == SourceKind.INPUTS and source.ended_steps <= _DRY_RUNS
        if step.training and not (self._was_reached or is_dry_run):
            self._doubt = self._doubt or "it has seen no backward pass or optimizer step so far"
        self._steps_in_doubt += bool(self._doubt)
