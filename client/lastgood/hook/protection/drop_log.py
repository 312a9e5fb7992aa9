"""Tells of a dropped update. A repeat is counted, and is printed only the 2nd, 10th and 100th time, and so on."""

from collections.abc import Callable, Iterator

from lastgood.batches import naming
from lastgood.faults.suspects import describe_suspects
from lastgood.guards import agreement, causes
from lastgood.guards.gate import Decision
from lastgood.hook.protection.repeats import Repeats
from lastgood.records.drops import Suspects
from lastgood.records.spool import Notice
from lastgood.settings import Settings
from lastgood.steps.tracker import StepTracker
from lastgood.system.warnings import write_line

_MAX_SERIES, _MAX_INDICES, _MAX_NAMES = 3, 64, 3
_PRINTED = (1, 2, *(10**power for power in range(1, 10)))


class DropLog:
    def __init__(self, settings: Settings, tracker: StepTracker, repeats: Repeats, hide: Callable[[str], str]) -> None:
        self._tracker, self._repeats, self._hide = tracker, repeats, hide
        self._namer = naming.Namer(tracker.namers, settings.batch_contents, may_fetch=False)

    def _suspects(self, code: int) -> Iterator[Suspects]:
        repeated = [series for series in self._repeats.series if series.code == code and series.count > 1]
        for series in sorted(repeated, key=lambda series: -series.count)[:_MAX_SERIES]:
            if len(series.keys) <= _MAX_INDICES and (found := self._repeats.samples_of(series)):
                dataset, indices = found
                names = (self._namer.name(dataset, index) for index in indices if len(indices) <= _MAX_NAMES)
                yield Suspects(indices=indices, names=self._hide(", ".join(filter(None, names))), count=series.count)

    def tell(self, decision: Decision, times: int, healed: int) -> Iterator[Notice]:
        """Prints a line on the rank at fault, and yields the notices for the daemon."""
        drop, step = causes.describe(decision.code, healed), self._tracker.steps
        message, suspected = f"dropped the update of step {step}: {drop.cause}", list(self._suspects(decision.code))
        if agreement.place_in_job()[0] == decision.rank and times in _PRINTED:
            own = next((f". Suspect: {describe_suspects(each)}" for each in suspected if each.count == times), "")
            write_line(message + decision.where + (own or f", {times} times now with the same samples" * (times > 1)))
        yield Notice(kind="drop", step=step, message=message, field=drop.key)
        for each in suspected:
            names = each.names[:500]
            yield Notice(
                kind="suspects", step=step, message=names, field=drop.key, samples=each.indices, values=[each.count]
            )
