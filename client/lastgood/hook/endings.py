"""Places the exception that ends a script among its batches, and says whether one of them may have caused it."""

from lastgood.records.captures import ErrorReport
from lastgood.steps.errors import is_worth_a_replay
from lastgood.steps.tracker import StepTracker


def came_before_forward(described: ErrorReport, error: BaseException, tracker: StepTracker, is_refused: bool) -> bool:
    """Whether the error struck between a fetch and that batch's step. The newest batch may have been refused."""
    if described.on_device or not tracker.binder.pending:
        return False
    newest, step = tracker.binder.pending[-1], tracker.step
    if step is None or (described.by_policy and is_refused):
        return True
    is_between_steps = step.optimized and newest.fresh and not newest.pass_.in_order  # as an evaluation is
    return is_between_steps or tracker.being_prepared(error) is not None


def may_be_data(described: ErrorReport, tracker: StepTracker) -> bool:
    """Whether a plain exception is worth a replay of the batch that it came with."""
    fetches = tracker.binder.pending[-1:] if described.before_forward else tracker.step.fetches if tracker.step else []
    return bool(fetches) and is_worth_a_replay(described, fetches[0].pass_.source.ended_steps)
