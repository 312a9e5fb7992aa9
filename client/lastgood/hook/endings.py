"""Places the exception that ends a script among its batches, and says whether one of them may have caused it."""

from lastgood.batches.sources import Fetch
from lastgood.batches.structure import take_apart
from lastgood.hook.state.intake import Intake
from lastgood.records.captures import ErrorReport
from lastgood.records.kinds import Family
from lastgood.steps.errors import is_plain, is_worth_a_replay
from lastgood.steps.tracker import StepTracker


def _came_before_forward(described: ErrorReport, error: BaseException, tracker: StepTracker, is_refused: bool) -> bool:
    """Whether the error struck between a fetch and that batch's step. The newest batch may have been refused."""
    is_of_peers = described.peer_lost or described.family == Family.COLLECTIVE_TIMEOUT  # so no batch has a part in it
    if described.on_device or is_of_peers or not tracker.binder.pending:
        return False
    newest, step = tracker.binder.pending[-1], tracker.step
    if newest.pass_.ended and newest.pass_.bound and not (newest.pass_.in_order or newest.pass_.held):
        return False  # the script has asked for another batch since, so it has skipped this one
    if step is None or (described.by_policy and is_refused):
        return True
    is_between_steps = step.optimized and newest.fresh and not newest.pass_.in_order  # as an evaluation is
    return is_between_steps or tracker.being_prepared(error) is not None


def _may_be_data(described: ErrorReport, tracker: StepTracker) -> bool:
    """Whether a plain exception is worth a replay of the batch that it came with."""
    fetches = tracker.binder.pending[-1:] if described.before_forward else tracker.step.fetches if tracker.step else []
    return bool(fetches) and is_worth_a_replay(described, fetches[0].pass_.source.ended_steps)


class ErrorPlacer:
    """Remembers the fetches that went wrong, to say which batch the script's last error belongs to."""

    def __init__(self, tracker: StepTracker, intake: Intake, *, may_replay: bool) -> None:
        self._tracker, self._intake, self._may_replay = tracker, intake, may_replay
        self._failed: Fetch | None = None  # the newest
        self._refused: Fetch | None = None

    def fetch_failed(self, fetch: Fetch) -> None:
        self._failed = Fetch(fetch.pass_, None, fetch.indices, built_with=fetch.built_with or fetch.pass_.payload.rng)

    def refuse(self, fetch: Fetch) -> None:
        self._refused = fetch
        self._tracker.add_refused(fetch)

    def place(self, described: ErrorReport, error: BaseException) -> None:
        """Fills in whether the error came before its batch's forward pass, and whether data may have caused it."""
        tracker, may_replay = self._tracker, self._may_replay and is_plain(described)
        is_unbuilt = (may_replay or bool(described.pool)) and described.in_loader and self._keep_unbuilt()
        is_refused = tracker.binder.pending[-1:] == [self._refused]
        described.before_forward = is_unbuilt or _came_before_forward(described, error, tracker, is_refused)
        described.after_backward = bool(tracker.step and tracker.step.backwards and not described.before_forward)
        if may_replay and is_unbuilt == described.in_loader and _may_be_data(described, tracker):
            described.family = Family.HOST_ERROR

    def _keep_unbuilt(self) -> bool:
        """Records what was to go into the batch whose loader raised. False if it could not be fetched again."""
        if (fetch := self._failed) is None or (fetch.pass_.has_indices and fetch.indices is None):
            return False
        self._intake.store(fetch, take_apart(None), 0.0).record["unbuilt"] = True
        self._tracker.add_refused(fetch)
        return True
