"""`lastgood replay --pdb`: stops before the failing op runs, so that the GPU's tensors can still be read."""

import pdb
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Pass
from lastgood.guards.preconditions import Violation
from lastgood.records.captures import ErrorReport
from lastgood.records.conclusions import Failure, FirstNonFinite
from lastgood.records.kinds import Family, Phase
from lastgood.records.replays import ConfirmPlan
from lastgood.replay.diagnosis.guard import Guard, OpCall
from lastgood.replay.runtime.confirm import Confirm
from lastgood.replay.runtime.feeder import Supply
from lastgood.replay.runtime.recorded import Recorded
from lastgood.replay.verdict import AVERTED
from lastgood.steps.errors import describe_error
from lastgood.system import frames
from lastgood.tensors.torch_private import DisableTorchDispatch


class Debugger(Confirm):
    def __init__(self, plan: ConfirmPlan, recorded: Recorded, folder: Path) -> None:
        super().__init__(plan, recorded, folder)
        assert plan.pdb
        self.guard = Guard(self, self.models.path_of)
        self._stop_at, self._stopped = plan.pdb, False

    def supply(self, loader: Loader, pass_: Pass) -> Supply:
        for batch, delivery in super().supply(loader, pass_):
            self.guard.trails.mark_fields(batch)
            yield batch, delivery

    def failed(self, error: BaseException) -> NoReturn:
        self._debug_error(error)
        super().failed(error)

    def broke(self, error: Exception) -> None:
        if describe_error(error).on_device:
            self._debug_error(error)
        super().broke(error)

    def _debug(self, headline: str, stack: Iterable[frames.Frame]) -> None:
        self._stopped, observers = True, self.tracker.observers
        self.tracker.set_observers()
        print(f"\nlastgood: {headline}")
        with DisableTorchDispatch():
            pdb.post_mortem(frames.traceback_to_user(list(stack)))
        self.tracker.set_observers(*observers)

    def _debug_error(self, error: BaseException) -> None:
        if not self._stopped:
            described = describe_error(error)
            self._debug(f"{described.type}: {described.message}", frames.raised_through(error))

    def is_watching(self) -> bool:
        return not self._stopped and self.active_delivery().step is not None

    def violated(self, violation: Violation, failure: Failure, call: OpCall | None) -> bool:
        if violation.tensor.is_cpu and (failure.file, failure.line) in self._stop_at.tolerated:
            return False  # the script catches this one
        if violation.fails_on_cuda or violation.fails_on_cpu:
            message = f"{violation.op} got {violation.values} as {violation.argument}; allowed: {violation.allowed}"
            self._debug(message, frames.stack())
            step = self.active_delivery().step
            self.result.error_step = step.step if step else None
            error = ErrorReport(type=AVERTED, message=message, family=violation.family, place=failure)
            self.finish(error=error)
        return True

    def made_non_finite(self, first: FirstNonFinite) -> None:
        known, step = self._stop_at.first, self.active_delivery().step
        is_due = self.plan.family == Family.NON_FINITE and step and (self.reruns or step.step >= self._stop_at.step)
        if is_due and first.phase == Phase.BATCH:
            self._debug(f"{first.field} holds {first.value}", frames.stack())
        elif is_due and (not known or (known.op, known.phase) == (first.op, first.phase)):
            self._debug(f"{first.op} ({first.phase}) made {first.value}", frames.stack())
