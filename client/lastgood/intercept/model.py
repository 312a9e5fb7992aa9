"""Wrappers for forward passes, backward passes, optimizers and GradScaler.

`Module.__call__` is wrapped because global module hooks slow every layer and end up in compiled graphs.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from lastgood.batches import rows
from lastgood.batches.refetch import loading
from lastgood.intercept import suspension
from lastgood.intercept.boundary import boundary
from lastgood.intercept.threads import is_watched_thread, watched
from lastgood.steps.observer import Inputs, Observer, StepPart
from lastgood.system import frames
from lastgood.tensors.cuda_state import is_capturing
from lastgood.tensors.torch_private import (
    PLAIN_MODULE_CALL,
    is_in_backward,
    is_loss_for_weights,
    is_loss_module,
    is_symbolic,
    is_warming_up_graph,
    module_call,
    never_compile,
    stop_validating,
)

Function = Callable[..., Any]
_FAILED = object()
replicas: weakref.WeakSet[Any] = weakref.WeakSet()  # every DDP wrapper, even one that the script never calls


@never_compile
def is_observable(part: StepPart = "forward") -> bool:
    """Whether this call is the watched thread's, and really runs."""
    if (
        not boundary.tracker.observers
        or loading.is_active
        or is_symbolic()
        or not is_watched_thread(part == "backward")
    ):
        return False
    if not torch.cuda.is_initialized():
        return True
    if is_capturing():
        boundary.run(boundary.tracker.graph_capturing, part)
        return False
    return not is_warming_up_graph()


@never_compile
def _call_again(call: Function, module: torch.nn.Module, inputs: Inputs, error: Exception, is_inside_ddp: bool) -> Any:
    """Calls the module with other inputs, if an observer has any. The script is to see the first error or none."""
    if other := boundary.tell(Observer.forward_failed, module, error, is_inside_ddp):
        with contextlib.suppress(Exception):
            frames.release_variables(error)
            return rows.resized(call(*other[0], **other[1]), other, inputs)
    return _FAILED


def replicated_forward(original: Function) -> Function:
    """Wraps the model inside DDP. Only that can be called twice, since DDP itself talks to the other ranks."""

    @functools.wraps(original)
    @never_compile
    def run(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        try:
            return original(module, *args, **kwargs)
        except Exception as error:
            output = _call_again(functools.partial(original, module), module, (args, kwargs), error, True)
            if output is _FAILED:
                raise
            return output

    return run


@never_compile
def _call_without_mode(call: Function, mode: suspension.Mode, /, *args: Any, **kwargs: Any) -> Any:
    boundary.run(mode.turn, False)
    try:
        return call(*args, **kwargs)
    finally:
        boundary.run(mode.turn, True)


def forward(original: Function) -> Function:
    """Wraps `Module.__call__`. It replaces torch's outer frame, so a recursive module gets as deep as it does bare."""

    @never_compile
    def call_of(module: torch.nn.Module) -> Function:
        call = module_call(module) if original is PLAIN_MODULE_CALL else functools.partial(original, module)
        if (mode := suspension.state.mode) is not None and mode.is_on and suspension.needs_no_mode(module):
            return functools.partial(_call_without_mode, call, mode)
        return call

    @never_compile
    def _wrapped_call_impl(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Every layer passes here. Dynamo must not see the flag, and asking it is cheaper than `is_compiling`.
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        if watched.busy or is_compiling() or not is_observable():
            return call_of(self)(*args, **kwargs)
        args, kwargs = boundary.run(boundary.tracker.forward_starting, self, (args, kwargs)) or (args, kwargs)
        watched.busy = True
        try:
            output = call_of(self)(*args, **kwargs)
        except Exception as error:
            output = _call_again(call_of(self), self, (args, kwargs), error, False)
            if output is _FAILED:
                raise
        finally:
            watched.busy = False
        if not isinstance(output, Tensor) or is_loss_module(self):
            boundary.run(boundary.tracker.forward_done, output)
        return output

    return _wrapped_call_impl


def new_distribution(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def create(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_compiling():
            return original(self, *args, **kwargs)
        try:
            original(self, *args, **kwargs)
        except ValueError:
            if not (is_observable() and boundary.tell(Observer.distribution_refused, self)):
                raise
            stop_validating(self)

    return create


def backward(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def run(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if is_compiling() or not is_observable("backward") or watched.in_backward:
            return original(tensors, *args, **kwargs)
        boundary.run(boundary.tracker.backward_starting, tensors, args[0] if args else kwargs.get("grad_tensors"))
        was_busy, watched.busy, watched.in_backward = watched.busy, True, True  # checkpointing runs modules again
        try:
            original(tensors, *args, **kwargs)
        finally:
            watched.busy, watched.in_backward = was_busy, False
        boundary.run(boundary.tracker.backward_done)

    return run


def run_engine(original: Function) -> Function:
    """Wraps what `torch.autograd.grad` calls. Dynamo knows that function itself by its identity."""

    @functools.wraps(original)
    @never_compile
    def run(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_scripts = not (watched.busy or is_compiling()) and is_loss_for_weights(outputs, *args, **kwargs)
        if is_scripts and is_observable("backward"):
            boundary.run(boundary.tracker.gradients_taken, outputs[0])
        return original(outputs, *args, **kwargs)

    return run


def new_replica(original: Function) -> Function:
    @functools.wraps(original)
    def create(self: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        replicas.add(self)

    return create


def new_optimizer(original: Function) -> Function:
    @functools.wraps(original)
    def create(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_compiling():
            boundary.run(boundary.tracker.optimizer_created, self)

    return create


def load_optimizer(original: Function) -> Function:
    @functools.wraps(original)
    def load(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        boundary.run(boundary.tracker.optimizer_loaded, self)

    return load


@never_compile
def optimizer_stepping(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if is_compiling():
        return None
    if watched.in_backward and is_in_backward():  # and not in another thread beside it
        boundary.tell(Observer.optimizer_in_backward)
    if watched.in_backward or not is_observable("update"):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        if (step := boundary.tracker.step) and not step.backwards:
            boundary.run(boundary.tracker.gradients_found)
        return boundary.run(boundary.tracker.audience.optimizer_stepping, optimizer)
    if (other := boundary.tell(Observer.closure_given, optimizer, closure)) is None:
        return None
    return ((args[0], other, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": other})


@never_compile
def optimizer_stepped(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if not is_compiling() and is_observable():
        boundary.run(boundary.tracker.optimizer_stepped, optimizer)


def scale(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def scaled(self: Any, outputs: Any) -> Any:
        if not is_compiling() and is_observable():
            boundary.run(boundary.tracker.loss_scaled, self, outputs)
        return original(self, outputs)

    return scaled


def scaler_step(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_seen = not is_compiling() and self.is_enabled() and is_observable()
        if is_seen and boundary.tell(Observer.scaler_stepping, self, optimizer):
            return None
        return original(self, optimizer, *args, **kwargs)

    return step


def scaler_update(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def update(self: Any, new_scale: Any = None) -> Any:
        kept = boundary.tell(Observer.scaler_updating, self) if not is_compiling() and is_observable() else None
        return original(self, kept if new_scale is None else new_scale)

    return update


def end_capture(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def end(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        boundary.tell(Observer.graph_captured)

    return end
