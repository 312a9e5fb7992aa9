"""Turns the script's calls into steps, and tells its observers of them."""

import itertools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from lastgood.batches.loaders import Loader
from lastgood.batches.script_namers import ScriptNamers
from lastgood.batches.sources import Envelope, Fetch, Pass, plain_indices
from lastgood.batches.structure import stored_entries, tensors_in
from lastgood.records.kinds import SourceKind
from lastgood.steps.binding import Binder
from lastgood.steps.errors import describe_error
from lastgood.steps.histories import Histories, steps_taken
from lastgood.steps.loss_scales import scale_of
from lastgood.steps.models import Models, Root
from lastgood.steps.observer import Inputs, Step, StepEnd, StepPart, Subject
from lastgood.steps.sources import Sources
from lastgood.steps.unused_losses import named_loss, unused_loss
from lastgood.system import frames, pools
from lastgood.tensors import cuda_state, torch_private

_MAX_PENDING = 128
_MAX_BACKWARDS_PER_BATCH = 32
_IDENTIFYING_TENSORS = 8


def _loop_loss() -> Tensor | None:
    """The variable `loss` of the loop that is fetching. Progress bars and generators may lie in between."""
    return named_loss(itertools.islice(frames.callers(), 4))


class StepTracker(Subject):
    """The patches call its methods, through the boundary."""

    def __init__(self) -> None:
        super().__init__()
        self.models, self.sources, self.namers = Models(), Sources(), ScriptNamers()
        self.binder = Binder(lambda fetch: self.audience.fetch_dropped(fetch))
        self.histories = Histories(self.models)
        self.regrouped: Pass | None = None  # the newest pass, if its rows are what the steps get
        self.step: Step | None = None
        self.steps = 0
        self.seconds = 0.0  # that the boundary has spent on it
        self.updates = 0  # steps in which an optimizer stepped, whichever model's
        self.is_graphed = self._has_other_trainer = self._marks_steps = False
        # As the script has declared them.
        self.epoch: int | None = None
        self.limits: dict[str | int, tuple[float | None, float | None, float | None]] = {}

    def start_over(self) -> None:
        """Counts steps and passes from here. Models and optimizers stay known."""
        for source in self.sources.by_key.values():
            source.is_forgotten = True
        self.sources, self.binder.pending = Sources(), []
        self.step, self.steps, self.updates, self._marks_steps = None, 0, 0, False
        self.histories, self.regrouped = Histories(self.models), None

    def _follow_task(self) -> None:
        """Counts passes from here if a pool's worker has gone on to another task, since a replay runs only one."""
        if (task := pools.current_task()) != self.sources.task:
            self.end_step("loader")
            self.binder.drop(self.binder.pending)
            self.sources = Sources(task)

    # Loaders

    def open_pass(self, loader: Loader, held: bool) -> Pass:
        """Opens a pass. It is `held` by a wrapper that fetches ahead, and that will call `handed_over`."""
        self._follow_task()
        self.audience.batches_coming()
        pass_ = self.sources.new_pass(loader, held)
        # A prefetcher over an endless loop still holds the last batch of the pass before.
        left = [fetch for fetch in self.binder.pending if fetch.pass_.source is pass_.source]
        self.binder.drop([fetch for fetch in left if not (fetch.pass_.ended and fetch.pass_.in_order)])
        self.models.refresh()
        pass_.epoch = None if self.histories.may_change else self.histories.current.epoch_of(pass_)
        self.audience.pass_opened(pass_, loader)
        return pass_

    def fetch_starting(self, pass_: Pass) -> None:
        if not pass_.bound and len(pass_.callers) < 2:
            pass_.callers += frames.fetching_call()
            pass_.new_loss(_loop_loss())
        if not (pass_.bound or pass_.held or pass_.is_regrouped):
            self.binder.notice_regrouping(pass_)
            self.regrouped = pass_ if pass_.is_regrouped else self.regrouped
        if (step := self.step) and not pass_.in_order:
            is_own = step.pass_ is pass_
            if is_own and not step.backwards and step.loss is None and not pass_.at_fetch:
                step.loss = pass_.new_loss(_loop_loss())  # an evaluation, or a script that skips a NaN loss
                if step.loss is None and step.training and pass_.source.trains:
                    step.loss = unused_loss(step.first_node, just_made=True)
            if (is_own and (step.backwards or not step.training or pass_.at_fetch)) or (
                step.backwards and any(fetch.pass_ is pass_ for fetch in step.fetches)
            ):
                self.end_step("loader")
        self.audience.fetch_starting(pass_)

    def fetched(self, pass_: Pass, batch: Any, known: Envelope, error: Exception | None = None) -> Any:
        """Returns the batch that the script is to get. After an `error` that is None, unless an observer has one."""
        indices = plain_indices(known.indices) if pass_.has_indices else None
        fetch = Fetch(pass_, batch, indices, known.payload, known.rng)
        if error and not self.audience.fetch_failed(fetch, error):
            return None
        self.audience.fetched(fetch)
        return self.add_fetch(fetch)

    def add_fetch(self, fetch: Fetch) -> Any:
        """Returns its batch, and lets go of it."""
        pass_, batch, fetch.batch = fetch.pass_, fetch.batch, None
        if pass_.endless_epoch:
            pass_.epoch = pass_.told_epoch = 1 + pass_.source.batches // pass_.endless_epoch
        pass_.fetched += 1
        pass_.source.batches += 1
        if pass_.held:
            pass_.ahead.append(fetch)
        else:
            self._hand_over(fetch, batch)
        return batch

    def add_refused(self, fetch: Fetch) -> None:
        """Puts a batch that the script will not get next in line, before any that the loop has fetched ahead."""
        pass_, in_order = fetch.pass_, fetch.pass_.in_order
        pass_.held = pass_.at_fetch = pass_.in_order = False
        self.add_fetch(fetch)
        pass_.in_order = in_order

    def handed_over(self, pass_: Pass, batch: Any) -> None:
        """A wrapper that stays one fetch ahead yields `batch`. It has skipped any that are older."""
        if waiting := pass_.ahead if pass_.ended else pass_.ahead[:-1]:
            pass_.ahead = pass_.ahead[len(waiting) :]
            self.binder.drop(waiting[:-1])
            self._hand_over(waiting[-1], batch)

    def _hand_over(self, fetch: Fetch, batch: Any) -> None:
        fetch.tensors = list(map(weakref.ref, torch_private.view_bases(tensors_in(batch)[:_IDENTIFYING_TENSORS])))
        self.binder.pending.append(fetch)
        self.audience.delivered(fetch)
        if fetch.pass_.is_regrouped and batch is not None:
            return self.binder.drop([fetch])
        if not fetch.pass_.bound and torch.cuda.is_initialized() and (calls := frames.fetching_call()):
            fetch.asked = calls[0], cuda_state.allocations()
        if len(self.binder.pending) > _MAX_PENDING:
            self.binder.drop(self.binder.pending[:1])
        if fetch.pass_.at_fetch or self.is_graphed:
            fetch.pass_.at_fetch = True
            self._bind(None, None, True, "loader")

    def pass_ended(self, pass_: Pass) -> None:
        pass_.source.trained_passes += not pass_.ended and pass_.bound > 0 and pass_.source.trains
        pass_.ended = True
        is_used_up = not (pass_.ahead or pass_.in_order or self.binder.of_pass(pass_))
        if is_used_up and self.step and self.step.pass_ is pass_:
            self.end_step("loader")
        self.audience.pass_ended(pass_)

    # Steps

    def forward_starting(self, module: torch.nn.Module, inputs: Inputs) -> Inputs:
        """Returns the inputs that the module is to get."""
        if self.histories.current.newest is None and any(each.is_meta for each in tensors_in(inputs)):
            return inputs  # it only asks for shapes, as Keras does to build a model
        generation = self.models.generation
        name = (root := self.models.see(module)).name
        if generation != self.models.generation:
            self._follow_task()
        step = self.step
        is_over = step is None or step.backwards > 0 or step.first_module == id(module)
        if not (self.binder.pending and self._bind(inputs, module, is_over, "model")):
            if step and step.first_module == id(module):
                step.pass_.revisits = True
            if name and is_over and not (self._marks_steps or self._feeds_on_loader()):
                key = f"inputs of {name.partition('#')[0]} in {'training' if is_grad_enabled() else 'evaluation'}"
                given = {"args": inputs[0], "kwargs": inputs[1]}
                given = self._begin_loose(Fetch(self.sources.loose_pass(key, SourceKind.INPUTS), given), module)
                inputs = given["args"], given["kwargs"]
        if generation != self.models.generation:
            self.audience.model_seen()
        if name and (step := self.step):
            if root.history is not self.histories.current or root.placed_at != self.models.generation:
                self._follow_model(step, root, module)
            step.has_model |= root.history is not None and is_grad_enabled()
        self.audience.forward_starting(module, inputs)
        return inputs

    def _follow_model(self, step: Step, root: Root, module: torch.nn.Module) -> None:
        if self.histories.called(root, module, step.has_model and is_grad_enabled()):
            for pass_ in (*(fetch.pass_ for fetch in step.fetches), self.epoch_pass(step)):
                pass_.epoch = self.histories.current.epoch_of(pass_)
            self.audience.model_changed()

    def epoch_pass(self, step: Step) -> Pass:
        """The pass that gives a step its epoch."""
        return step.pass_ if step.pass_.source.kind is SourceKind.LOADER else self.regrouped or step.pass_

    def _feeds_on_loader(self) -> bool:
        if self.step is None or (pass_ := self.step.pass_).source.kind != SourceKind.LOADER:
            return False
        return self.step.backwards < _MAX_BACKWARDS_PER_BATCH and not (pass_.is_over and self.step.optimized)

    def _bind(self, inputs: Any, module: torch.nn.Module | None, step_is_over: bool, by: StepEnd) -> bool:
        """Begins a step, if the inputs belong to a batch that is waiting."""
        fetches = self.binder.bind(inputs, self.step.fetches if self.step else [], step_is_over)
        if fetches:
            if self.step:
                self.end_step(by)
            self._begin(fetches, module, inputs)
        return bool(fetches)

    def _begin_loose(self, fetch: Fetch, module: torch.nn.Module | None) -> Any:
        self.end_step("model")
        self.audience.batches_coming()
        self.audience.fetched(fetch)
        batch, fetch.batch = fetch.batch, None
        fetch.pass_.fetched += 1
        self.audience.delivered(fetch)
        self._begin([fetch], module, batch)
        return batch

    def _begin(self, fetches: list[Fetch], module: torch.nn.Module | None, inputs: Any) -> None:
        self.steps += 1
        pass_, first_module = fetches[0].pass_, None if module is None else id(module)
        self.step = Step(self.steps, fetches, pass_, is_grad_enabled(), torch_private.next_node_number(), first_module)
        for fetch in fetches if pass_.bound == 1 else ():
            fetch.pass_.epoch = self.histories.current.epoch_of(fetch.pass_)
        if pass_.in_order:
            self.step.began_at = frames.calls(frames.stack())
        self.audience.step_began(self.step, inputs)

    def _begin_unseen_step(self) -> Step | None:
        """Begins a step whose forward pass ran inside compiled code, or in no module at all."""
        if self.step is None and self.binder.pending and self.binder.pending[-1].fresh:
            pass_ = self.binder.pending[-1].pass_
            pass_.at_fetch = True
            self._bind(None, None, True, "loader")
            pass_.at_fetch = not pass_.in_order
        return self.step

    def being_prepared(self, error: BaseException | None = None) -> Fetch | None:
        """The next batch of a loop that fetches ahead, if the loop is, or raised, before its forward pass."""
        if self.step is None or self.step.began_at is None:
            return None
        pass_ = self.step.pass_
        if pass_.revisits or not self.binder.of_pass(pass_):
            return None
        now = frames.calls(frames.stack()) if error is None else frames.calls(frames.raised_through(error))
        return self.binder.next_up(pass_) if frames.has_come_round(self.step.began_at, now) else None

    def end_step(self, by: StepEnd) -> None:
        step, self.step = self.step, None
        if step is not None:
            for fetch in step.fetches:
                fetch.pass_.source.ended_steps += 1
            self.audience.step_ending(step, by)
            self.audience.step_ended(step)

    def forward_done(self, output: Any) -> None:
        """Takes a loss module's tensor, or any module's output that is no tensor."""
        if self.step is None or self.step.backwards:
            return
        loss = output if isinstance(output, Tensor) else (stored_entries(output) or {}).get("loss")
        if isinstance(loss, Tensor) and loss.dim() == 0 and loss.is_floating_point():
            self.step.loss = loss.detach()

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        if (step := self._begin_unseen_step()) and scaler.is_enabled():
            step.scaler, step.unscaled = weakref.ref(scaler), loss.detach() if isinstance(loss, Tensor) else None
            self.audience.loss_scaled(scaler)

    def backward_starting(self, root: Any, gradients: Any = None) -> None:
        if step := self.step or self._begin_unseen_step():
            loss, step.unscaled = root if step.unscaled is None else step.unscaled, None
            if isinstance(loss, (list, tuple)) and len(loss) == 1:
                loss = loss[0]
            step.loss, step.training = loss if isinstance(loss, Tensor) and loss.numel() == 1 else None, True
            if step.scaler:
                step.scale = torch_private.loss_scale(step.scaler())
            elif self.models.has_float16 and (scale := scale_of(loss, gradients)) is not None:
                step.scale, step.loss = scale, None if step.loss is None else step.loss.detach().float() / scale
        self.audience.backward_starting(gradients)
        if step:
            step.loss = None  # it would keep the graph alive

    def backward_done(self) -> None:
        if step := self.step:
            step.backwards += 1
            if (
                self.histories.current.newest is not step.pass_
                or self.histories.last_trained is not self.histories.current
            ):
                self._note_training(step)
        self.audience.backward_done()

    def _note_training(self, step: Step) -> None:
        histories, pass_ = self.histories, self.epoch_pass(step)
        if histories.last_trained is not histories.current:
            histories.last_trained, histories.current.since = histories.current, step.number
        for each in (*(fetch.pass_ for fetch in step.fetches), pass_):
            each.source.trains = each.has_trained = True
            histories.current.trained_on(each)

    def gradients_taken(self, loss: Tensor) -> None:
        """The script has asked `torch.autograd.grad` for its weights' gradients, which stay in its own hands."""
        if step := self.step:
            step.loss = loss.detach()
            self.audience.loss_found(step)
            self._note_training(step)

    def gradients_found(self) -> None:
        """An optimizer steps with no backward pass behind it, so the script has put the gradients there itself."""
        if (step := self.step) and step.training and not step.pass_.at_fetch:
            self.backward_starting(step.loss)
            self.backward_done()

    def optimizer_created(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._has_other_trainer:
            self.models.add_optimizer(optimizer)
            self.histories.may_change = self.histories.current.newest is not None
        self.audience.optimizer_created()

    def optimizer_loaded(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer.state:
            self.histories.resume(optimizer)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self.models.see_optimizer(optimizer)
        if (step := self.step or self._begin_unseen_step()) and not step.optimized:
            self._count_update(step, optimizer)
        self.audience.optimizer_stepped(optimizer)

    def _count_update(self, step: Step, optimizer: torch.optim.Optimizer) -> None:
        if (reference := weakref.ref(optimizer)) is not self.histories.current.optimizer:
            self.histories.stepped(optimizer)
        history = self.histories.current
        history.updates = history.updates + 1 if history.updates else steps_taken(optimizer)
        history.optimizer, step.optimized = reference, True
        self.updates = self.updates + 1 if self.updates else history.updates

    def graph_capturing(self, part: StepPart) -> None:
        self.is_graphed = True
        self.audience.graph_capturing(part)

    def other_thread_trains(self) -> None:
        """Forgets the optimizers, since that thread's gradients must not be read. Ours show again as they step."""
        self.binder.drop([fetch for fetch in self.binder.pending if fetch.thread == threading.get_ident()])
        self._has_other_trainer = True
        self.models.forget_optimizers()
        self.audience.other_thread_trains()

    def giving_up(self, error: BaseException | None) -> None:
        """Looks for the loss in the script's variables, since one that stops at a NaN never calls backward."""
        step, described = self.step, error and describe_error(error)
        if step is None or step.backwards or (described and (described.family or described.on_device)):
            return
        named = named_loss(frames.raised_through(error) if error else frames.stack())
        for loss in (step.loss, named, unused_loss(step.first_node, just_made=False)):
            step.loss = loss
            self.audience.loss_found(step)
        step.loss = None

    # The script's own calls

    def mark_step(self, batch: Any, indices: Any) -> Any:
        """Returns the batch that the script is to train on."""
        self._marks_steps = True
        may_be_fetched = self.binder.pending and (indices is None or self.binder.match(batch))
        if may_be_fetched and self._bind(batch, None, True, "model"):
            return batch
        pass_ = self.sources.loose_pass("marked steps", SourceKind.MARKED)
        return self._begin_loose(Fetch(pass_, batch, plain_indices(indices)), None)

    def collated(self, batch: Any) -> Any:
        """Takes a batch that the script has made of a pass's rows. Returns the one to train on."""
        self._marks_steps = True
        if self.regrouped:
            self.regrouped.bound += 1
        key = f"collated again in {'training' if is_grad_enabled() else 'evaluation'}"
        fetch = Fetch(self.sources.loose_pass(key, SourceKind.MARKED), batch)
        self.end_step("loader")
        self.binder.drop(self.binder.of_pass(fetch.pass_))  # one that the loop has skipped is no step
        self.audience.batches_coming()
        self.audience.fetched(fetch)
        return self.add_fetch(fetch)

    def check(self, condition: Tensor | bool, message: str) -> None:
        if self.step is None and self.binder.pending:
            self._bind(None, None, True, "model")  # it is about the batch that was just fetched
        elif self.step is None:
            self._begin_loose(Fetch(self.sources.loose_pass("checks outside steps", SourceKind.MARKED), None), None)
        if self.step:
            self.audience.checked(condition, message)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = int(epoch)

    def declare_limit(self, field: str | int, low: float | None, high: float | None, ignore: float | None) -> None:
        self.limits[field] = low, high, ignore
        self.audience.limit_declared()
