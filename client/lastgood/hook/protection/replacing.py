"""What `--on-fault skip` gives a training loop in place of an exception from its loader or its model."""

from typing import Any

import torch
from torch.utils.data import IterableDataset

from lastgood.guards.handlers import would_be_caught
from lastgood.guards.rebuild import Rebuilt, rebuild
from lastgood.hook.protection.skips import MAX_NAMED, Skip, Skips
from lastgood.hook.protection.spares import Inputs, Spares
from lastgood.hook.state.batch_writer import plain_indices
from lastgood.intercept import events
from lastgood.records.kinds import Family
from lastgood.records.spool import Notice
from lastgood.steps.errors import describe_error, is_worth_a_replay
from lastgood.steps.tracker import StepTracker
from lastgood.system import frames
from lastgood.system.warnings import warn_once


def _is_transient(error: BaseException | None) -> bool:
    """Such an error is about the way to the sample. A worker's arrives as a new one of the same type."""
    for _ in range(8):
        if error is None or isinstance(error, ConnectionError | TimeoutError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, ConnectionError | TimeoutError)


class Replacer:
    def __init__(self, tracker: StepTracker[Any], skips: Skips) -> None:
        self._tracker, self._skips, self._training = tracker, skips, skips.training
        self._spares = Spares()

    def _may_be_data(self, error: Exception) -> bool:
        found = describe_error(error)
        is_other = found.on_device or found.peer_lost or found.interrupted or found.by_policy
        if is_other or (found.family and not found.family.is_assert) or frames.raised_by_signal_handler(error):
            return False
        is_scripts = would_be_caught(type(error), fetched_at=self._training.fetched_at)
        return is_worth_a_replay(found, good_steps=1) and not is_scripts

    def batch_after(self, failed: events.FetchFailed) -> Rebuilt | None:
        """None leaves the error to the script. Raises BadBatchError once too many samples were skipped."""
        pass_, loader = failed.pass_, failed.pass_.loader()
        indices = plain_indices(failed.envelope.indices if failed.envelope else failed.indices)
        if indices is None or loader is None or isinstance(loader.dataset, IterableDataset):
            return None
        if not (self._training.is_expected(pass_) and self._may_be_data(failed.error)):
            return None
        if (rebuilt := rebuild(loader, indices)) is None:
            return None
        error, step = describe_error(failed.error), self._tracker.steps + 1
        cause = self._skips.hide(f"{error.type}: {error.message.partition(chr(10))[0]}")[:300]
        if named := rebuilt.bad[:MAX_NAMED]:
            notice = Notice(kind="limit", step=step, message=f"step {step}, samples {named}: {cause}", samples=named)
            notice.skipped = len(rebuilt.bad)
            good = rebuilt.indices if isinstance(rebuilt.indices, list) else []
            self._training.note_replacement(pass_, notice.message)
            skip = Skip(pass_, loader, rebuilt.bad, cause, Family.NONE, good, _is_transient(failed.error))
            self._skips.add(skip, notice)
        else:
            warn_once("refetched", f"the batch of step {step} loaded at the second try, after {cause}", about=step)
        return rebuilt

    def before_forward(self, call: events.ForwardStarting) -> None:
        if self._tracker.models.see(call.module):
            self._spares.keep(call.module, (call.args, call.kwargs))

    def inputs_after(self, failed: events.ForwardFailed) -> Inputs | None:
        """Only for a step whose update can then be dropped: elsewhere the output would be taken for this batch's."""
        self._spares.forget_failed(failed.module)
        if (step := self._tracker.step) is None or not self._training.is_expected(step.pass_):
            return None
        is_prediction = not torch.is_grad_enabled() and self._training.is_trained_model(failed.module)
        return self._spares.take(failed) if not is_prediction and self._may_be_data(failed.error) else None
