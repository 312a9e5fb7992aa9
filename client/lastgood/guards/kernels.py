"""Guards: kernels that stand before those of the table's ops, mend a bad operand and raise a flag.

Each op is guarded above autograd, so that its backward pass gets the mended operand too, and again below it, for
inference mode. The lower one also lets go of the GIL, which a boxed call would keep while the op waits for its device.
On a device a guard reads no value, and always passes the mended operand on.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from lastgood.batches.refetch import loading
from lastgood.guards import causes
from lastgood.guards.flags import Flags
from lastgood.guards.handlers import OP_ERRORS, Line, would_be_caught
from lastgood.guards.preconditions import mends, schemas
from lastgood.guards.preconditions.checker import CHECKS, OpCheck, has_values
from lastgood.guards.preconditions.schemas import OpOverload
from lastgood.tensors import torch_private
from lastgood.tensors.cuda_state import is_capturing
from lastgood.tensors.pieces import unexpanded
from lastgood.tensors.torch_private import never_compile

_Call = tuple[OpOverload, tuple[Any, ...], dict[str, Any]]
_NOTE = "note_bad_index"
_CACHE_TAG = "lastgood-guards-2"  # graphs with guards and without them must not be taken for each other
# An op that is made of others is guarded in those. But one_hot checks on the host before it calls any.
_CHECKS = {
    op: checks for op, checks in CHECKS.items() if schemas.has_own_kernel(op) or checks[0].entry.name == "one_hot"
}


class _Thread(threading.local):
    is_inside = False  # a guarded op, which calls others


_thread = _Thread()


def are_available() -> bool:
    return hasattr(torch.library, "get_kernel")


def _listed(operand: Any) -> list[Any]:
    return list(operand) if isinstance(operand, list | tuple) else [operand]


def _checks_on(op: OpOverload, checks: list[OpCheck], backend: str) -> list[OpCheck]:
    return [check for check in checks if getattr(check.precondition, backend.lower()) and schemas.runs_on(op, backend)]


def _raises(call: _Call, errors: tuple[type[Exception], ...]) -> bool:
    """Tries the op on the host, and leaves no trace of that."""
    op, args, kwargs = call
    copies = {id(each): each.clone() for each in torch_private.written_arguments(*call) if isinstance(each, Tensor)}
    args, kwargs = tuple(copies.get(id(a), a) for a in args), {k: copies.get(id(a), a) for k, a in kwargs.items()}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            op(*args, **kwargs)
    except OP_ERRORS as error:
        return isinstance(error, errors)
    return False


class Guards:
    """The kernels that stand before the checked ops, from this object's making until `remove`."""

    present: ClassVar["Guards | None"] = None

    def __init__(self, flags: Flags, covers_host: Callable[[], bool], fetched_at: Collection[Line] = ()) -> None:
        """An op on the host raises an ordinary error, so it is guarded only while `covers_host()`, and if no handler
        lies between it and the loop that is `fetched_at`."""
        if Guards.present:  # a forked rank has its parent's
            Guards.present.remove()
        self._flags, self._covers_host, Guards.present = flags, covers_host, self
        self._fetched_at = fetched_at
        self._libraries = aten, own = torch.library.Library("aten", "IMPL"), torch.library.Library("lastgood", "DEF")
        own.define(f"{_NOTE}(Tensor is_bad) -> Tensor")
        own.impl(_NOTE, self._note, "CompositeExplicitAutograd")
        own.impl(_NOTE, torch.empty_like, "Meta")
        torch.compiler.config.cache_key_tag += _CACHE_TAG
        backends = ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
            for op, checks in _CHECKS.items():
                self._guard(aten, op, {each: _checks_on(op, checks, each) for each in backends})
        schemas.forget_kernels(_CHECKS)

    def _guard(self, aten: torch.library.Library, op: OpOverload, checks: dict[str, list[OpCheck]]) -> None:
        for backend in filter(checks.get, checks):
            key = f"Autograd{backend}"
            kernel = torch.library.get_kernel(op, key).call_boxed
            kernel = kernel if schemas.has_own_kernel(op) else functools.partial(torch_private.call_composite, op)
            aten.impl(op, functools.partial(self._call, op, kernel, checks[backend]), key, with_keyset=True)
        below = functools.partial(self._call_below, op, functools.partial(torch_private.call_backend, op), checks)
        if any(checks.values()):
            aten.impl(op, below, "BackendSelect", with_keyset=True)

    def remove(self) -> None:
        Guards.present = None
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")
        for library in self._libraries:
            torch_private.destroy_library(library)
        schemas.forget_kernels(_CHECKS)

    @never_compile
    def _call_below(
        self, op: OpOverload, kernel: Any, checks: dict[str, list[OpCheck]], keys: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if _thread.is_inside or not (of_backend := checks.get(torch_private.backend_in(keys))):
            return kernel(keys, *args, **kwargs)
        return self._call(op, kernel, of_backend, keys, *args, **kwargs)

    @never_compile
    def _call(self, op: OpOverload, kernel: Any, checks: list[OpCheck], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside:
            return kernel(keys, *args, **kwargs)
        _thread.is_inside, compiling = True, torch_private.set_eval_frame(None)
        try:
            with torch_private.DisableTorchFunction():  # the script's modes and subclasses have had their turn
                if mended := self._mend(op, checks, args, kwargs):
                    args = tuple(map(mended.get, schemas.argument_names(op), args))
                    kwargs = {name: mended.get(name, value) for name, value in kwargs.items()}
                return kernel(keys, *args, **kwargs)
        finally:
            _thread.is_inside = False
            torch_private.set_eval_frame(compiling)

    def _mend(
        self, op: OpOverload, checks: list[OpCheck], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        if torch_private.is_symbolic() or torch_private.is_computing_gradients() or loading.is_active:
            return {}
        bound, mended = schemas.bind(op, args, kwargs), {}
        for check in checks:
            names = check.precondition.arguments
            given = _listed(bound[names[0]])
            tensors = [item for item in given if item is not None]
            is_traced = not has_values(tensors)
            if not tensors or (is_traced and not self._is_traced_in(tensors[0])):
                continue
            if not (is_traced or self._is_on_for(tensors)):
                continue
            try:
                safe = getattr(mends, check.precondition.rule)(*(bound[name] for name in names))
            except (RuntimeError, TypeError, IndexError):  # a wrong call, which torch is about to refuse
                continue
            if safe is not None:
                code, call = causes.of_op(check.entry), (op, args, kwargs)
                choose = self._trace if is_traced else functools.partial(self._choose, code, call)
                chosen = [
                    old if new is old else choose(old, new) for old, new in zip(given, _listed(safe), strict=True)
                ]
                mended[names[0]] = chosen if isinstance(safe, list) else chosen[0]
        return mended

    def _is_on_for(self, tensors: list[Tensor]) -> bool:
        if any(map(self._flags.lags, tensors)):
            return self._flags.is_armed or is_capturing()
        return self._flags.is_armed and self._covers_host()

    def _choose(self, code: int, call: _Call, given: Tensor, safe: Tensor) -> Tensor:
        both = unexpanded(safe), unexpanded(given)
        is_bad = torch.ne(*both).any()
        if self._flags.lags(given) and is_capturing():  # the graph may turn out to hold the update too
            return torch.where(self._flags.raise_if_armed(is_bad, code), *both).expand_as(safe)
        if self._flags.lags(given):
            return safe if self._flags.raise_if(is_bad, code) else given
        if not is_bad or self._is_scripts(call):
            return given
        self._flags.raise_on_host(code)
        return safe

    def _is_scripts(self, call: _Call) -> bool:
        """Whether a handler would get the error. Its type matters to a library's, such as for running out of memory."""
        if self._flags.is_raised_on_host:  # without lastgood the step would have ended before this op
            return False
        caught = tuple(error for error in OP_ERRORS if would_be_caught(error, fetched_at=self._fetched_at))
        return caught == OP_ERRORS or (bool(caught) and _raises(call, caught))

    @staticmethod
    def _is_traced_in(operand: Tensor) -> bool:
        """Whether a guard belongs in compiled code.

        Only indices get asserts in compiled kernels. An exported graph must not need lastgood. A single index is left
        alone: it may be in a function of elements, such as flex_attention's `score_mod`, which becomes part of another
        kernel and has no room for a reduction or a call.
        """
        return operand.dim() > 0 and not operand.is_floating_point() and torch_private.is_traced_for_compile(operand)

    @staticmethod
    def _trace(given: Tensor, safe: Tensor) -> Tensor:
        """The compiler drops an op whose result is unused, so the one that raises the flag also picks the operand."""
        return torch.where(torch.ops.lastgood.note_bad_index((safe != given).any()), safe, given)

    @never_compile
    def _note(self, is_bad: Tensor) -> Tensor:
        return self._flags.raise_if_armed(is_bad, causes.of_op(causes.IN_COMPILED_CODE))
