"""A dispatch mode that checks each op's precondition itself, and passes safe values on.

No kernel asserts, so the CUDA context survives and one process can run many trials.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from lastgood.batches.refetch import loading
from lastgood.guards import preconditions
from lastgood.intercept.patch import Patch
from lastgood.records.codec import fields_of
from lastgood.records.conclusions import Failure, FirstNonFinite
from lastgood.records.kinds import Phase
from lastgood.records.places import Place, Site
from lastgood.replay.diagnosis import causes, non_finite
from lastgood.replay.diagnosis.forward_places import ForwardPlaces, Made, is_custom
from lastgood.replay.diagnosis.non_finite import Trail, Trails
from lastgood.system import frames
from lastgood.tensors import torch_private
from lastgood.tensors.pieces import is_finite

_WRAPPERS = ("DTensor", "AsyncCollectiveTensor")
OpCall = tuple[Any, tuple[Any, ...], dict[str, Any]]  # the op, its arguments and its keywords


class GuardObserver(Protocol):
    def is_watching(self) -> bool: ...

    def violated(self, violation: preconditions.Violation, failure: Failure, call: OpCall | None) -> bool:
        """Hears of a bad operand. Returns True to go on with safe values, and False to let the op fail."""

    def made_non_finite(self, first: FirstNonFinite) -> None: ...


def _calling_module() -> torch.nn.Module | None:
    owners = frames.owners_in_replay("forward")
    return next((owner for owner in owners if isinstance(owner, torch.nn.Module)), None)


def _in_optimizer() -> bool:
    for code in frames.running_code():
        if "/torch/optim/" in code.co_filename:
            return True
        if code.co_name in ("closure", "forward", "training_step"):
            break
    return False


class Guard(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: GuardObserver, name_of: Callable[[torch.nn.Module], str]) -> None:
        super().__init__()
        self.trails = Trails()
        self.follows_non_finite = True
        self.checks_loaders = False
        self.on_checked: Callable[[Site, torch.Tensor], None] | None = None
        self._observer = observer
        self._name_of = name_of
        self._places = ForwardPlaces()

    def install(self) -> None:
        """Call it before the script's own code runs, so that the guard lies below any mode of the script's own."""
        torch_private.push_dispatch_mode(self)
        Patch("torch.nn.functional:one_hot", self._guarding_one_hot, "checks its classes").apply_everywhere()
        Patch("torch.distributions:Distribution.__init__", self._guarding_distribution, "checks its parameters").apply()

    def _guarding_distribution(self, original: Callable[..., None]) -> Callable[..., None]:
        """Wraps a distribution, which checks its parameters in Python and raises ValueError on any device."""

        def create(distribution: Any, *args: Any, **kwargs: Any) -> None:
            try:
                original(distribution, *args, **kwargs)
            except ValueError:
                with torch_private.DisableTorchDispatch():
                    violation = preconditions.check_distribution(distribution) if self._is_on() else None
                    if not (violation and self._reports_violation(violation, None)):
                        raise
                torch_private.stop_validating(distribution)

        return create

    def _guarding_one_hot(self, original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        """Wraps `one_hot`. On the CPU it checks its classes above the dispatcher, where no mode sees it."""

        def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
            if self._is_on():
                with torch_private.DisableTorchDispatch():
                    violation = preconditions.check_one_hot(tensor, num_classes)
                    if violation and self._reports_violation(violation, ("one_hot", (tensor, num_classes), {})):
                        tensor, num_classes = violation.safe_args
            return original(tensor, num_classes)

        return one_hot

    def _reports_violation(self, violation: preconditions.Violation, call: OpCall | None) -> bool:
        failure = Failure(**vars(self._site(violation.op)), operand=violation.bad_operand())
        failure.op = violation.op  # even in a backward pass
        return self._observer.violated(violation, failure, call)

    def _is_on(self) -> bool:
        return self.checks_loaders or (not loading.is_active and self._observer.is_watching())

    def _made(self, op: str, node: Any) -> Made:
        """Where an op was called. A backward op is named by the forward op that it differentiates."""
        if node is None or (torch.is_grad_enabled() and is_custom(node)):  # which runs a checkpoint's forward ops again
            return Made(frames.here(), _calling_module(), op)
        return self._places.of(node) or Made(frames.here(), None, op)

    def _site(self, op: str) -> Site:
        place, module, op = self._made(op, node := torch_private.backward_node())
        phase = Phase.BACKWARD if node is not None else Phase.OPTIMIZER if _in_optimizer() else Phase.FORWARD
        path = None if module is None else self._name_of(module)
        return Site(**vars(place or Place()), op=op, phase=phase, module=path)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._places.mark()
        if not hasattr(op, "overloadpacket") or not self._is_on():
            return op(*args, **kwargs)
        if any(hasattr(kind, "_local_tensor") or kind.__name__ in _WRAPPERS for kind in types):
            return NotImplemented  # it comes back as ops on plain tensors
        name = op.overloadpacket.__name__
        if self.on_checked:
            for operand in preconditions.operands(op, args, kwargs):
                self.on_checked(self._site(name), operand)
        if violation := preconditions.check(op, args, kwargs):
            if self._reports_violation(violation, (op, args, kwargs)):
                args, kwargs = violation.safe_args, violation.safe_kwargs
        elif torch.is_inference_mode_enabled() and op.namespace == "aten" and not op.is_view:
            with self:  # composite ops arrive whole here, and may hold a checked one
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if not self.follows_non_finite:
            return op(*args, **kwargs)
        node, has_gradient = torch_private.backward_node(), torch.is_grad_enabled()
        is_tracked = has_gradient or any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        if node is None and is_tracked and self._places.lacks_newest():
            self._places.note_newest(self._made(name, None))
        result = op(*args, **kwargs) if op.is_view else self._run_and_follow(op, name, args, kwargs)
        if node is not None and has_gradient and name != "detach":
            self._places.note_in_backward(result, self._made(name, node))
        return result

    def _run_and_follow(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = non_finite.flatten([*args, *(value for key, value in kwargs.items() if key != "out")])
        written = non_finite.float_tensors(torch_private.written_arguments(op, args, kwargs))
        inputs = non_finite.float_tensors(given[1:] if name in ("copy_", "fill_") else given)
        early = None
        # BatchNorm writes to its running statistics, though its schema does not say so.
        statistics = [tensor for tensor in inputs if tensor.dim() == 1] if "batch_norm" in name else []
        if statistics or (written and not all(map(is_finite, written))):
            early = self.trails.inherited(inputs, given, self._site(name))
        result = op(*args, **kwargs)
        for output in {id(t): t for t in [*non_finite.float_tensors([result]), *written]}.values():
            if name.startswith(non_finite.UNINITIALISED):
                self.trails.mark(output, non_finite.GARBAGE)
            elif not is_finite(output):
                site = self._site(name)
                unwritten = [tensor for tensor in inputs if not any(tensor is other for other in written)]
                inherited = self.trails.inherited(unwritten, given, site) if early is None else early
                trail = self.trails.trail_for(output, inherited, unwritten, site)
                if trail.first and not inherited:
                    trail = Trail(replace(trail.first, cause=causes.of(op, name, args, kwargs, output)))
                elif trail.first and not trail.first.masked_at and causes.multiplies_nan_by_zero(name, args):
                    trail = Trail(replace(trail.first, masked_at=Place(**fields_of(site, Place))))
                for spoiled in (output, *(tensor for tensor in statistics if not is_finite(tensor))):
                    self.trails.mark(spoiled, trail)
                if trail.first:
                    self._observer.made_non_finite(trail.first)
            elif output.nbytes >= output.untyped_storage().nbytes():
                self.trails.forget(output)
        return result
