"""Turns events into steps, and tells an observer of them."""

import itertools
import threading
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import torch
from torch import Tensor, is_grad_enabled

from lastgood.batches.script_namers import ScriptNamers
from lastgood.batches.sources import Fetch, Pass, Payload, Source, endless_epoch, loader_key, sampler_epoch
from lastgood.batches.structure import stored_entries
from lastgood.intercept import events
from lastgood.intercept.events import Replacement
from lastgood.records.kinds import SourceKind
from lastgood.steps.binding import Binder
from lastgood.steps.errors import describe_error
from lastgood.steps.models import Models
from lastgood.steps.unused_losses import named_loss, unused_loss
from lastgood.system import frames
from lastgood.tensors import torch_private

MAX_PENDING = 128
_MAX_BACKWARDS_PER_BATCH = 32
_MAX_SOURCES = 4096
_MAX_ALIKE = 32


@dataclass(eq=False, slots=True)
class Step(Generic[Payload]):
    number: int
    fetches: list[Fetch[Payload]]
    training: bool
    first_node: int  # of autograd
    first_module: int | None = None
    backwards: int = 0
    optimized: bool = False
    loss: Tensor | None = None  # what a loss module or the model returned, until backward says better
    unscaled: Tensor | None = None
    scaler: "weakref.ref[Any] | None" = None
    began_at: list[frames.Call] | None = None  # only in a loop that fetches ahead

    @property
    def pass_(self) -> Pass:
        return self.fetches[0].pass_


class StepObserver(Protocol[Payload]):
    """One step is open at a time: it ends before the next begins."""

    def delivered(self, fetch: Fetch[Payload]) -> None:
        """The script now has this batch."""

    def loose_batch(self, pass_: Pass, batch: Any, indices: Any) -> tuple[Payload, Any]:
        """A batch that came from no loader. Returns its payload, and a batch to use instead or None."""

    def step_began(self, step: Step[Payload], inputs: Any) -> None: ...

    def loss_known(self, step: Step[Payload]) -> None:
        """`step.loss` may be None. The observer clears it."""

    def gradients_known(self, step: Step[Payload]) -> None: ...

    def step_ended(self, step: Step[Payload]) -> None: ...


def _loop_loss() -> Tensor | None:
    """Progress bars and generators lie between a loop and its loader."""
    return named_loss(itertools.islice(frames.callers(), 4))


def _steps_taken(optimizer: torch.optim.Optimizer) -> int:
    """Just after its first step in this process. A count on the device cannot be read without waiting."""
    state = next(iter(getattr(optimizer, "state", {}).values()), None)
    count = state.get("step") if isinstance(state, dict) else None
    if type(count) is Tensor and count.is_cpu and count.numel() == 1:
        count = int(count)
    return max(count, 1) if type(count) is int else 1


class StepTracker(Generic[Payload]):
    """Its owner answers PassOpening with `new_pass`, and gives each batch a payload in `add_fetch`."""

    def __init__(self, observer: StepObserver[Payload]) -> None:
        self.observer = observer
        self.models = Models()
        self.binder: Binder[Payload] = Binder()
        self.sources: dict[str, Source] = {}
        self._of_kind: Counter[SourceKind] = Counter()
        self.step: Step[Payload] | None = None
        self.steps = 0
        self.updates = 0  # steps in which an optimizer stepped, with those before a checkpoint where it counts them
        self.epoch: int | None = None  # set by the script
        self.namers = ScriptNamers()
        self._marks_steps = False
        self.is_graphed = self._has_other_trainer = False
        self._loose_passes: dict[str, Pass] = {}

    def handle(self, event: events.Event) -> Replacement | None:
        match event:
            case events.FetchStarting(pass_):
                self.before_fetch(pass_)
            case events.ForwardStarting(module, args, kwargs):
                return self.forward(module, args, kwargs)
            case events.ForwardDone(module, output):
                self.forward_done(module, output)
            case events.BackwardStarting(root):
                self.backward_starting(root)
            case events.BackwardDone():
                self.backward_done()
            case events.OptimizerStepped(optimizer):
                self.optimizer_stepped(optimizer)
            case events.LossScaled(scaler, loss):
                self.loss_scaled(scaler, loss)
            case events.Supplied(pass_, batch, payload):
                self.add_fetch(pass_, batch, payload)
            case events.HandedOver(pass_, batch):
                self.handed_over(pass_, batch)
            case events.PassStarted(pass_, iterator):
                pass_.iterator = weakref.ref(iterator)
            case events.PassEnded(pass_):
                self.pass_ended(pass_)
            case events.OptimizerCreated(optimizer) if not self._has_other_trainer:
                self.models.add_optimizer(optimizer)
            case events.GraphCapturing():
                self.is_graphed = True
            case events.ThreadChanged():
                self.end_step()
            case events.OtherThreadTrains():
                self.other_thread_trains()
            case events.GivingUp(error):
                self.giving_up(error)
            case events.StepMarked(batch, indices):
                return self.mark_step(batch, indices)
            case events.EpochSet(epoch):
                self.epoch = int(epoch)
            case events.SamplesNamed(dataset, namer):
                self.namers.add(dataset, namer)
        return None

    def start_over(self) -> None:
        """Steps and passes count from here. Models and optimizers stay known."""
        for source in self.sources.values():
            source.is_forgotten = True
        self.sources, self._loose_passes, self.binder.pending, self.binder.dropped = {}, {}, [], []
        self._of_kind.clear()
        self.step, self.steps, self.updates, self._marks_steps = None, 0, 0, False

    # Fetches

    def source(self, key: str, kind: SourceKind) -> Source:
        if key not in self.sources:
            if len(self.sources) >= _MAX_SOURCES:
                self._of_kind[self.sources.popitem()[1].kind] -= 1
            self.sources[key] = Source(key, kind, self._of_kind[kind])
            self._of_kind[kind] += 1
        return self.sources[key]

    def _source_of(self, loader: Any) -> Source:
        """Loaders of one shape are one source, as when each epoch builds its own, unless they are read side by side."""
        shape = loader_key(loader)
        keys = (shape, *(f"{shape}#{number}" for number in range(2, _MAX_ALIKE)))
        alike = [self.sources[key] for key in itertools.takewhile(self.sources.__contains__, keys)]
        fitting = [source for source in alike if source.belongs_to(loader)] or [s for s in alike if not s.is_open]
        return fitting[0] if fitting else self.source(keys[min(len(alike), len(keys) - 1)], SourceKind.LOADER)

    def new_pass(self, loader: Any, held: bool) -> Pass:
        source = self._source_of(loader)
        source.passes += 1
        # A prefetcher over an endless loop still holds the last batch of the pass before.
        left = [fetch for fetch in self.binder.pending if fetch.pass_.source is source]
        self.binder.drop([fetch for fetch in left if not (fetch.pass_.ended and fetch.pass_.in_order)])
        self.models.refresh()
        told = sampler_epoch(loader)  # 0 for ever, if the script never calls `set_epoch`
        epoch = source.passes if told is None else told or source.trained_passes
        pass_ = Pass(source, source.passes, epoch, held, source.batches, endless_epoch(loader))
        source.latest = weakref.ref(loader), weakref.ref(pass_)
        pass_.loader = source.latest[0]
        return pass_

    def before_fetch(self, pass_: Pass) -> None:
        if not pass_.bound and len(pass_.callers) < 2:
            pass_.callers += frames.fetching_call()
            pass_.new_loss(_loop_loss())
        step = self.step
        if step is None or pass_.in_order or all(fetch.pass_ is not pass_ for fetch in step.fetches):
            return
        if not step.backwards and step.loss is None and not pass_.at_fetch and step.pass_ is pass_:
            step.loss = pass_.new_loss(_loop_loss())  # an evaluation, or a script that skips a NaN loss
            if step.loss is None and step.training and pass_.source.trains:
                step.loss = unused_loss(step.first_node, just_made=True)
        if step.backwards or (step.pass_ is pass_ and (not step.training or pass_.at_fetch)):  # zipped ones end it too
            self.end_step()

    def add_fetch(self, pass_: Pass, batch: Any, payload: Payload) -> None:
        fetch = Fetch(pass_, payload)
        if pass_.endless_epoch:
            pass_.epoch = 1 + pass_.source.batches // pass_.endless_epoch
        pass_.fetched += 1
        pass_.source.batches += 1
        if pass_.held:
            pass_.ahead.append(fetch)
        else:
            self._hand_over(fetch, batch)

    def handed_over(self, pass_: Pass, batch: Any) -> None:
        """A wrapper that stays one fetch ahead yields `batch`. It has skipped any that are older."""
        if waiting := pass_.ahead if pass_.ended else pass_.ahead[:-1]:
            pass_.ahead = pass_.ahead[len(waiting) :]
            self.binder.dropped += waiting[:-1]
            self._hand_over(waiting[-1], batch)

    def _hand_over(self, fetch: Fetch[Payload], batch: Any) -> None:
        fetch.remember(batch)
        self.binder.pending.append(fetch)
        self.observer.delivered(fetch)
        if len(self.binder.pending) > MAX_PENDING:
            self.binder.drop(self.binder.pending[:1])
        if fetch.pass_.at_fetch or self.is_graphed:
            fetch.pass_.at_fetch = True
            self._bind(None, None, step_is_over=True)

    def pass_ended(self, pass_: Pass) -> None:
        pass_.source.trained_passes += not pass_.ended and pass_.bound > 0 and pass_.source.trains
        pass_.ended = True
        if not (pass_.ahead or pass_.in_order or self.binder.of_pass(pass_)) and self._is_stepping_on(pass_):
            self.end_step()

    def _is_stepping_on(self, pass_: Pass) -> bool:
        return self.step is not None and self.step.pass_ is pass_

    def _loose_pass(self, key: str, kind: SourceKind) -> Pass:
        if key not in self._loose_passes:
            self._loose_passes[key] = Pass(self.source(key, kind), 1, 0)
        return self._loose_passes[key]

    # Steps

    def forward(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replacement | None:
        name, step = self.models.see(module), self.step
        is_over = step is None or step.backwards > 0 or step.first_module == id(module)
        if self.binder.pending and self._bind((args, kwargs), module, is_over):
            return None
        if step and step.first_module == id(module):
            step.pass_.revisits = True
        if name is None or self._marks_steps or not is_over or self._feeds_on_loader():
            return None
        mode = "training" if is_grad_enabled() else "evaluation"
        pass_ = self._loose_pass(f"inputs of {name.partition('#')[0]} in {mode}", SourceKind.INPUTS)
        return self._begin_loose(pass_, {"args": args, "kwargs": kwargs}, None, module)

    def _feeds_on_loader(self) -> bool:
        if self.step is None or (pass_ := self.step.pass_).source.kind != SourceKind.LOADER:
            return False
        return self.step.backwards < _MAX_BACKWARDS_PER_BATCH and not (pass_.is_over and self.step.optimized)

    def _bind(self, inputs: Any, module: torch.nn.Module | None, step_is_over: bool) -> bool:
        fetches = self.binder.bind(inputs, self.step.fetches if self.step else [], step_is_over)
        if fetches:
            if self.step:
                self.end_step()
            self._begin(fetches, module, inputs)
        return bool(fetches)

    def _begin_loose(self, pass_: Pass, batch: Any, indices: Any, module: torch.nn.Module | None) -> Replacement | None:
        self.end_step()
        payload, replacement = self.observer.loose_batch(pass_, batch, indices)
        pass_.fetched += 1
        fetch = Fetch(pass_, payload)
        self.observer.delivered(fetch)
        self._begin([fetch], module, batch)
        return None if replacement is None else Replacement(replacement)

    def _begin(self, fetches: list[Fetch[Payload]], module: torch.nn.Module | None, inputs: Any) -> None:
        self.steps += 1
        self.step = Step(
            self.steps,
            fetches,
            is_grad_enabled(),
            torch_private.next_node_number(),
            None if module is None else id(module),
        )
        if fetches[0].pass_.in_order:
            self.step.began_at = frames.calls(frames.stack())
        self.observer.step_began(self.step, inputs)

    def being_prepared(self, error: BaseException | None = None) -> Fetch[Payload] | None:
        """In a loop that fetches ahead: the next batch, if the loop is, or raised, before its forward pass."""
        if self.step is None or self.step.began_at is None:
            return None
        pass_ = self.step.pass_
        if pass_.revisits or not self.binder.of_pass(pass_):
            return None
        now = frames.calls(frames.stack()) if error is None else frames.calls(frames.raised_through(error))
        return self.binder.next_up(pass_) if frames.has_come_round(self.step.began_at, now) else None

    def end_step(self) -> None:
        step, self.step = self.step, None
        if step is not None:
            for fetch in step.fetches:
                fetch.pass_.source.ended_steps += 1
            self.observer.step_ended(step)

    def forward_done(self, module: torch.nn.Module, output: Any) -> None:
        if self.step is None or self.step.backwards:
            return
        loss = output if torch_private.is_loss_module(module) else None
        loss = (stored_entries(output) or {}).get("loss", loss)
        if isinstance(loss, Tensor) and loss.dim() == 0 and loss.is_floating_point():
            self.step.loss = loss.detach()

    def _begin_unseen_step(self) -> Step[Payload] | None:
        """The forward pass ran inside compiled code, or in no module at all."""
        if self.step is None and self.binder.pending and self.binder.pending[-1].fresh:
            pass_ = self.binder.pending[-1].pass_
            pass_.at_fetch = True
            self._bind(None, None, step_is_over=True)
            pass_.at_fetch = not pass_.in_order
        return self.step

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        self._begin_unseen_step()
        if self.step and scaler.is_enabled():
            self.step.scaler = weakref.ref(scaler)
            self.step.unscaled = loss.detach() if isinstance(loss, Tensor) else None

    def backward_starting(self, root: Any) -> None:
        if (step := self.step or self._begin_unseen_step()) is None:
            return
        loss, step.unscaled = root if step.unscaled is None else step.unscaled, None
        if isinstance(loss, (list, tuple)) and len(loss) == 1:
            loss = loss[0]
        step.loss = loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
        step.training = True
        try:
            self.observer.loss_known(step)
        finally:
            step.loss = None  # it would keep the graph alive

    def backward_done(self) -> None:
        if self.step:
            self.step.backwards += 1
            self.step.pass_.source.trains = True
            self.observer.gradients_known(self.step)

    def giving_up(self, error: BaseException | None) -> None:
        """A script that stops at a NaN loss never calls backward, so its loss is looked for in its variables."""
        step, described = self.step, error and describe_error(error)
        if step is None or step.backwards or (described and (described.family or described.on_device)):
            return
        self.observer.loss_known(step)
        for loss in (
            named_loss(frames.raised_through(error) if error else frames.stack()),
            unused_loss(step.first_node, just_made=False),
        ):
            step.loss = loss
            self.observer.loss_known(step)

    def other_thread_trains(self) -> None:
        """It is about to write gradients, which must not be read meanwhile. Our optimizers show as they step."""
        self.binder.drop([fetch for fetch in self.binder.pending if fetch.thread == threading.get_ident()])
        self._has_other_trainer = True
        self.models.forget_optimizers()

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.models.knows(optimizer):
            self.models.add_optimizer(optimizer)
        if step := self.step or self._begin_unseen_step():
            if not step.optimized:
                self.updates = self.updates + 1 if self.updates else _steps_taken(optimizer)
            step.optimized = True

    def mark_step(self, batch: Any, indices: Any) -> Replacement | None:
        self._marks_steps = True
        if self.binder.pending and (indices is None or self.binder.match(batch)) and self._bind(batch, None, True):
            return None
        return self._begin_loose(self._loose_pass("marked steps", SourceKind.MARKED), batch, indices, None)

    def begin_step_for_check(self) -> None:
        if self.step is None and self.binder.pending:
            self._bind(None, None, step_is_over=True)  # it is about the batch that was just fetched
        elif self.step is None:
            self._begin_loose(self._loose_pass("checks outside steps", SourceKind.MARKED), None, None, None)
