"""What `--on-fault skip` gives a training loop in place of an exception from its loader or its model."""

from collections.abc import Callable

import torch

from lastgood.batches.sources import Fetch
from lastgood.guards.handlers import would_be_caught
from lastgood.guards.rebuild import rebuild
from lastgood.guards.spares import Spares
from lastgood.hook.protection.skips import MAX_NAMED, Skip, Skips
from lastgood.records.kinds import Family, Pool
from lastgood.records.memory import Growth
from lastgood.records.spool import Notice
from lastgood.steps.errors import describe_error, is_worth_a_replay
from lastgood.steps.observer import Inputs
from lastgood.steps.tracker import StepTracker
from lastgood.system import frames
from lastgood.system.text import size_text
from lastgood.system.warnings import warn_once

_SPARE_BYTES = 256 << 20


def _is_transient(error: BaseException | None) -> bool:
    """Whether the error is about the way to the sample. A worker's arrives as a new one of the same type."""
    for _ in range(8):
        if error is None or isinstance(error, ConnectionError | TimeoutError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, ConnectionError | TimeoutError)


class Replacer:
    def __init__(self, tracker: StepTracker, skips: Skips, growth_of: Callable[[Pool], Growth | None]) -> None:
        self._growth_of = growth_of
        self._tracker, self._skips, self._training = tracker, skips, skips.training
        self._spares = Spares(_SPARE_BYTES)

    def _may_be_data(self, error: Exception) -> bool:
        found = describe_error(error)
        is_other = found.on_device or found.peer_lost or found.interrupted or found.by_policy
        is_other |= bool(found.family and not found.family.is_assert and (found.in_loader or not found.pool))
        if is_other or frames.raised_by_signal_handler(error):
            return False
        is_scripts = would_be_caught(type(error), fetched_at=self._training.fetched_at)
        return not is_scripts and (self._may_be_too_large(found.pool) if found.pool else is_worth_a_replay(found, 1))

    def _may_be_too_large(self, pool: Pool) -> bool:
        """Whether the batch may be at fault, and not a leak, which dropping batches would only hide."""
        if growth := self._growth_of(pool):
            rise = f"has grown by {size_text(growth.per_step)} a step since step {growth.from_step}"
            warn_once("leak", f"this step does not fit, and is not skipped: the use of {pool.noun} {rise}")
        return growth is None

    def mend(self, fetch: Fetch, error: Exception) -> bool:
        """Puts a batch in the fetch, or leaves the error to the script. Raises BadBatchError over the budget."""
        pass_, loader = fetch.pass_, fetch.pass_.loader()
        if (
            fetch.indices is None
            or loader is None
            or not (self._training.is_expected(pass_) and self._may_be_data(error))
        ):
            return False
        if (rebuilt := rebuild(loader, fetch.indices)) is None:
            return False
        described, step = describe_error(error), self._tracker.steps + 1
        cause = self._skips.hide(f"{described.type}: {described.message.partition(chr(10))[0]}")[:300]
        if named := rebuilt.bad[:MAX_NAMED]:
            notice = Notice(kind="limit", step=step, message=f"step {step}, samples {named}: {cause}", samples=named)
            notice.skipped = len(rebuilt.bad)
            good = rebuilt.indices if isinstance(rebuilt.indices, list) else []
            self._training.note_replacement(pass_, notice.message)
            self._skips.add(Skip(pass_, loader, rebuilt.bad, cause, Family.NONE, good, _is_transient(error)), notice)
        else:
            warn_once("refetched", f"the batch of step {step} loaded at the second try, after {cause}", about=step)
        fetch.batch, fetch.indices, fetch.built_with = rebuilt.batch, rebuilt.indices, None
        return True

    def before_forward(self, module: torch.nn.Module, inputs: Inputs) -> None:
        if self._tracker.models.see(module):
            self._spares.keep(module, inputs)

    def inputs_after(self, module: torch.nn.Module, error: Exception, is_inside_ddp: bool) -> Inputs | None:
        """Spare inputs for a module that raised. Only if the update can be dropped, or its output would be trusted."""
        self._spares.forget_failed(module)
        if (step := self._tracker.step) is None or not self._training.is_expected(step.pass_):
            return None
        is_prediction = not torch.is_grad_enabled() and self._training.is_trained_model(module)
        return self._spares.take(module, is_inside_ddp) if not is_prediction and self._may_be_data(error) else None
