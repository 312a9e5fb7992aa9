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

from lastgood.batches.refetch import loading
from lastgood.intercept import events, suspension
from lastgood.intercept.boundary import boundary
from lastgood.intercept.threads import is_watched_thread, watched
from lastgood.tensors.cuda_state import is_capturing
from lastgood.tensors.torch_private import (
    PLAIN_MODULE_CALL,
    is_in_backward,
    is_loss_module,
    is_symbolic,
    is_warming_up_graph,
    module_call,
    never_compile,
    stop_validating,
)

Function = Callable[..., Any]
_FAILED = object()
_ABOUT_STEPS = (events.StepMarked, events.Tracked, events.Checked)

replicas: weakref.WeakSet[Any] = weakref.WeakSet()  # every DDP wrapper, even one that the script never calls


@never_compile
def _is_observable(part: events.StepPart = "forward") -> bool:
    if boundary.listener is None or loading.is_active or is_symbolic() or not is_watched_thread(part == "backward"):
        return False
    if is_capturing():
        boundary.emit(events.GraphCapturing(part))
        return False
    return not is_warming_up_graph()


@never_compile
def _call_again(call: Function, failed: events.ForwardFailed) -> Any:
    """With other inputs, if the listener has any. The script is to see the first error or none."""
    if other := boundary.emit(failed):
        with contextlib.suppress(Exception):
            return call(*other.value[0], **other.value[1])
    return _FAILED


def replicated_forward(original: Function) -> Function:
    """DDP's own forward pass talks to the other ranks, so only the model inside it can be called twice."""

    @functools.wraps(original)
    @never_compile
    def run(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        try:
            return original(module, *args, **kwargs)
        except Exception as error:
            failed = events.ForwardFailed(module, error, is_inside_ddp=True)
            if (output := _call_again(functools.partial(original, module), failed)) is _FAILED:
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
    """Our frame takes the place of torch's outermost, so that a recursive module gets as deep as it does bare."""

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
        if watched.busy or is_compiling() or not _is_observable():
            return call_of(self)(*args, **kwargs)
        if replaced := boundary.emit(events.ForwardStarting(self, args, kwargs)):
            args, kwargs = replaced.value["args"], replaced.value["kwargs"]
        watched.busy = True
        try:
            output = call_of(self)(*args, **kwargs)
        except Exception as error:
            output = _call_again(call_of(self), events.ForwardFailed(self, error, is_inside_ddp=False))
            if output is _FAILED:
                raise
        finally:
            watched.busy = False
        if not isinstance(output, Tensor) or is_loss_module(self):
            boundary.emit(events.ForwardDone(self, output))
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
            if not (_is_observable() and boundary.emit(events.DistributionRefused(self))):
                raise
            stop_validating(self)

    return create


def backward(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def run(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if is_compiling() or not _is_observable("backward") or watched.in_backward:
            return original(tensors, *args, **kwargs)
        boundary.emit(events.BackwardStarting(tensors, args[0] if args else kwargs.get("grad_tensors")))
        was_busy, watched.busy, watched.in_backward = watched.busy, True, True  # checkpointing runs modules again
        try:
            original(tensors, *args, **kwargs)
        finally:
            watched.busy, watched.in_backward = was_busy, False
        boundary.emit(events.BackwardDone())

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
            boundary.emit(events.OptimizerCreated(self))

    return create


@never_compile
def optimizer_stepping(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if is_compiling():
        return None
    if watched.in_backward and is_in_backward():  # and not in another thread beside it
        boundary.emit(events.OptimizerInBackward())
    if watched.in_backward or not _is_observable("update"):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if (other := boundary.emit(events.OptimizerStepping(optimizer, closure if callable(closure) else None))) is None:
        return None
    return ((args[0], other.value, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": other.value})


@never_compile
def optimizer_stepped(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    if not is_compiling() and _is_observable():
        boundary.emit(events.OptimizerStepped(optimizer))


def scale(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def scaled(self: Any, outputs: Any) -> Any:
        if not is_compiling() and _is_observable():
            boundary.emit(events.LossScaled(self, outputs))
        return original(self, outputs)

    return scaled


def scaler_step(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_seen = not is_compiling() and self.is_enabled() and _is_observable()
        if is_seen and boundary.emit(events.ScalerStepping(self, optimizer)):
            return None
        return original(self, optimizer, *args, **kwargs)

    return step


def scaler_update(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def update(self: Any, new_scale: Any = None) -> Any:
        kept = not is_compiling() and _is_observable() and boundary.emit(events.ScalerUpdating(self))
        return original(self, kept.value if kept and new_scale is None else new_scale)

    return update


def end_capture(original: Function) -> Function:
    @functools.wraps(original)
    @never_compile
    def end(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        boundary.emit(events.GraphCaptured())

    return end


@never_compile
def send_script_call(call: events.ScriptCall) -> events.Replacement | None:
    if is_compiling() or (isinstance(call, _ABOUT_STEPS) and not _is_observable()):
        return None
    return boundary.emit(call)
