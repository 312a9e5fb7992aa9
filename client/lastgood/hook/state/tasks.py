"""Sorts training steps into tasks, within which losses can be compared: one model, optimizer, loader and loss."""

import contextlib
import weakref
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from lastgood.batches.sources import Source
from lastgood.faults.spikes import Curve
from lastgood.records.kinds import SourceKind
from lastgood.records.spikes import RateChange
from lastgood.steps.histories import History
from lastgood.steps.models import Models
from lastgood.steps.observer import Step

_SETTLED = 32  # steps
_MAX_TASKS, _FEW_GRAPHS, _MAX_GRAPHS = 8, 8, 64
_JUMP = 2.0


@dataclass(eq=False)
class Task:
    curve: Curve
    graphs: set[object] = field(default_factory=set)  # the kinds of autograd graph that its losses have had
    graphs_since: int = 0  # no new kind has come after this many training steps
    last: int = 0  # likewise counted
    rate_change: RateChange | None = None  # the newest

    def runs_beside(self, newest: "Task") -> bool:
        return newest.last - self.last <= _SETTLED


@dataclass(eq=False)
class _Model:
    tasks: dict[Source, Task] = field(default_factory=dict)
    optimizer: object = None
    steps: int = 0
    other_calls: int = 0  # on inputs from no loader, which trained nothing
    is_adversarial: bool = False
    rate: float | None = None
    top_rate: float = 0.0
    first_loss: float = 0.0


class Tasks:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._of_history: WeakKeyDictionary[History, _Model] = WeakKeyDictionary()
        self._datasets: WeakKeyDictionary[Source, weakref.ref[object]] = WeakKeyDictionary()
        self._history: History | None = None
        self._model, self._steps = _Model(), 0

    def pass_opened(self, source: Source, dataset: object) -> None:
        """Another dataset is another task, even in a loader of the same shape."""
        known = self._datasets.pop(source, None)
        if known and known() is not dataset:
            self._model.tasks.pop(source, None)
        with contextlib.suppress(TypeError):  # a list has no weak reference
            self._datasets[source] = weakref.ref(dataset)

    def of(self, step: Step, history: History, graph: object, rate: float | None) -> Task | None:
        """The task of a step that has ended. None if it did not train, or if its loss wanders by design."""
        if history is not self._history:
            self._history, self._model = history, self._of_history.setdefault(history, _Model())
        model, source = self._model, step.pass_.source
        if not step.backwards:
            model.other_calls += source.kind is SourceKind.INPUTS
            return None
        model.steps, self._steps = model.steps + 1, self._steps + 1
        model.is_adversarial |= step.backwards > 1 and len(self._models.optimizers()) > 1
        if model.is_adversarial or 2 * model.other_calls > model.steps:  # a policy acts between its updates
            return None
        if history.optimizer is not model.optimizer or len(model.tasks) > _MAX_TASKS:
            model.optimizer, model.rate, model.top_rate, model.tasks = history.optimizer, None, 0.0, {}
        task = model.tasks.get(source)
        if task is None or self._steps - task.last > _SETTLED or graph not in task.graphs:
            task = model.tasks[source] = self._after_change(task, graph)
        task.last, model.first_loss = self._steps, max(model.first_loss, task.curve.first)
        if rate != model.rate:
            self._follow_rate(task, step.number, rate)
        return task

    def _after_change(self, task: Task | None, graph: object) -> Task:
        """Another graph means another loss, unless the graph keeps changing, as a recurrent model's does."""
        model = self._model
        had_settled = task and len(task.graphs) <= _FEW_GRAPHS and self._steps - task.graphs_since > _SETTLED
        if task is None or had_settled or self._steps - task.last > _SETTLED:
            task = Task(Curve(model.first_loss), task.graphs if task and had_settled else set())
        if len(task.graphs) < _MAX_GRAPHS:
            task.graphs.add(graph)
        task.graphs_since = self._steps
        return task

    def _follow_rate(self, task: Task, step: int, rate: float | None) -> None:
        model = self._model
        before, model.rate = model.rate, rate
        if before is None or rate is None:
            model.top_rate = rate or 0.0
        elif before < rate <= 1.01 * model.top_rate and before < 0.9 * model.top_rate:
            task.curve.expect_restart()
        elif rate < 0 <= before or (rate > _JUMP * before > 0 and task.curve.count > _SETTLED):
            task.rate_change = RateChange(step=step, before=before, after=rate)
        model.top_rate = max(model.top_rate, rate or 0.0)
