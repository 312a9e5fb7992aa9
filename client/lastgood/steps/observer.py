"""What an observer hears of a script, and how it is told. The recorder, the gate and a replay's player are such."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lastgood.batches.loaders import Loader
from lastgood.batches.sources import Envelope, Fetch, Pass
from lastgood.errors import BadBatchError
from lastgood.steps.errors import describe_error
from lastgood.system import frames
from lastgood.system.warnings import warn_once

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # a module's arguments and keyword arguments
StepPart = Literal["forward", "backward", "update"]
StepEnd = Literal["loader", "model", "exit"]  # what the script has turned to


@dataclass(eq=False, slots=True)
class Step:
    number: int
    fetches: list[Fetch]
    pass_: Pass  # of the first
    training: bool
    first_node: int  # of autograd
    first_module: int | None = None
    backwards: int = 0
    optimized: bool = False
    loss: Tensor | None = None  # what a loss module or the model returned, until backward says better
    unscaled: Tensor | None = None
    scaler: "weakref.ref[Any] | None" = None
    scale: Tensor | float | None = None  # of the loss, under any scaler
    has_model: bool = False  # a module that an optimizer trains has run with gradients
    began_at: list[frames.Call] | None = None  # only in a loop that fetches ahead


class Observer:
    """Hears of a script's batches and steps.

    Each method does nothing by default. One that raises is told `broke`, and then only how the process ends.
    BadBatchError is the exception: it reaches the script.
    """

    def first_call(self) -> None:
        """Comes before anything else that the script does."""

    def batches_coming(self) -> None:
        """Comes before each pass, and before each batch that belongs to none."""

    def pass_opened(self, pass_: Pass, loader: Loader) -> None: ...

    def indices_drawn(self, pass_: Pass, indices: Any) -> Any:
        """Returns other indices, or None. Only for a pass that `edits_indices`."""

    def fetch_starting(self, pass_: Pass) -> None: ...

    def fetched(self, fetch: Fetch) -> None:
        """A batch has left its loader, or has reached a model or `lastgood.step` without one."""

    def fetch_failed(self, fetch: Fetch, error: Exception) -> bool | None:
        """Returns True after putting a batch in `fetch`. Else the script gets the error, and may yet catch it."""

    def delivered(self, fetch: Fetch) -> None:
        """The script now has this batch."""

    def fetch_dropped(self, fetch: Fetch) -> None:
        """No step will have this batch."""

    def pass_ended(self, pass_: Pass) -> None: ...

    def worker_fetching(self, envelope: Envelope) -> None: ...

    def worker_fetched(self, envelope: Envelope) -> None: ...

    def step_began(self, step: Step, inputs: Any) -> None:
        """One step is open at a time: it ends before the next begins."""

    def model_seen(self) -> None:
        """The script calls a module with parameters for the first time."""

    def model_changed(self) -> None:
        """The open step turns out to be another model's than the step before."""

    def forward_starting(self, module: Module, inputs: Inputs) -> None:
        """The script itself is about to call this module."""

    def forward_failed(self, module: Module, error: Exception, is_inside_ddp: bool) -> Inputs | None:
        """Returns inputs to call the module with instead, or None."""

    def distribution_refused(self, distribution: Any) -> bool | None:
        """Returns True to let the script have a distribution whose parameters are invalid."""

    def loss_scaled(self, scaler: Any) -> None: ...

    def backward_starting(self, gradients: Any) -> None:
        """A backward pass begins. Its root is the open step's `loss` if that is one number; else see `gradients`."""

    def backward_done(self) -> None: ...

    def loss_found(self, step: Step) -> None:
        """The script ends before the step's backward pass, and `step.loss` may be why."""

    def optimizer_created(self) -> None: ...

    def optimizer_stepping(self, optimizer: Optimizer) -> None: ...

    def closure_given(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any] | None:
        """Comes in place of `optimizer_stepping`, before the gradients. Returns another closure, or None."""

    def optimizer_stepped(self, optimizer: Optimizer) -> None: ...

    def optimizer_in_backward(self) -> None:
        """An optimizer steps from a hook of the backward pass."""

    def scaler_stepping(self, scaler: Any, optimizer: Optimizer) -> bool | None:
        """Returns True to leave the step out."""

    def scaler_updating(self, scaler: Any) -> float | None:
        """Returns the new scale, or None to leave that to the scaler."""

    def graph_capturing(self, part: StepPart) -> None:
        """Comes in place of that part's own calls, since it is being captured and does not run."""

    def graph_captured(self) -> None: ...

    def step_ending(self, step: Step, by: StepEnd) -> None:
        """The step is about to end. All observers hear this before any hears `step_ended`."""

    def step_ended(self, step: Step) -> None: ...

    def tracked(self, name: str, tensor: Tensor) -> None: ...

    def checked(self, condition: Tensor | bool, message: str) -> None: ...

    def limit_declared(self) -> None: ...

    def other_thread_trains(self) -> None:
        """Comes on that thread, before its first backward pass."""

    def failed(self, error: BaseException) -> None:
        """This exception ends the script. It may be told twice."""

    def exiting(self) -> None: ...

    def part_ended(self, error: BaseException | None) -> None:
        """An IPython cell has ended, or a pool's task has failed. The process lives on, and is watched afresh."""

    def broke(self, error: Exception) -> None:
        """This observer or the tracker has raised, or the device has failed."""

    def other_broke(self, error: Exception) -> None: ...


class _AllOf:
    """Stands for several observers, or none: each of its methods tells them all."""

    def __init__(self, subject: "Subject") -> None:
        self._subject = subject

    def __getattr__(self, name: str) -> Callable[..., Any]:
        setattr(self, name, method := functools.partial(self._subject.tell, getattr(Observer, name)))
        return method


class Subject:
    """Tells its observers in turn, and goes on without one that fails."""

    def __init__(self) -> None:
        self.stopped: tuple[Observer, ...] = ()
        self.set_observers()

    def set_observers(self, *observers: Observer) -> None:
        """Sets who is told. A sole observer is its own `audience`, and the boundary then catches its errors."""
        self.observers = observers
        self.audience = observers[0] if len(observers) == 1 else cast(Observer, _AllOf(self))

    def replace(self, old: Observer, *new: Observer) -> None:
        self.set_observers(*(each for other in self.observers for each in (new if other is old else [other])))

    def tell(
        self, event: Callable[Concatenate[Any, Arguments], Answer], *args: Arguments.args, **_: Arguments.kwargs
    ) -> Answer | None:
        """Calls that method of each observer that has it. Returns the last answer that is not None."""
        answer = None
        for observer in self.observers:
            try:
                if (method := getattr(observer, event.__name__, None)) and (own := method(*args)) is not None:
                    answer = own
            except Exception as error:
                self.fail(error, observer)
        return answer

    def stop(self, *observers: Observer) -> tuple[Observer, ...]:
        """Stops those observers, by default all. Returns the ones that were still listening."""
        leaving = tuple(each for each in self.observers if each in (observers or self.observers))
        self.set_observers(*(each for each in self.observers if each not in leaving))
        self.stopped += leaving
        return leaving

    def fail(self, error: Exception, *observers: Observer) -> None:
        """Stops the observers that an error has come from, by default all. Raises one that is meant for the script."""
        if isinstance(error, BadBatchError) or frames.raised_by_signal_handler(error):
            raise error
        for observer in self.stop() if describe_error(error).on_device else self.stop(*observers):
            try:
                observer.broke(error)
            except BadBatchError:
                raise
            except Exception:
                warn_once("broke", f"stopped recording; training goes on: {error!r}")
        self.tell(Observer.other_broke, error)
