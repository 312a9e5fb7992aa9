"""Keeps the learner's function mode away from code that a mode would change."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from lastgood.tensors.torch_private import is_compiled

_FAST_PATHS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


class Mode(Protocol):
    @property
    def is_on(self) -> bool: ...

    def turn(self, on: bool) -> None: ...


class _State:
    mode: Mode | None = None
    compiles_functions = False  # we cannot see one being entered, and a mode on the stack would make it recompile


state = _State()


def needs_no_mode(module: torch.nn.Module) -> bool:
    return is_compiled(module) or isinstance(module, _FAST_PATHS)


def compile_(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile_unseen(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, torch.nn.Module) and not _is_torchs_own(model):
            state.compiles_functions = True
            if state.mode is not None:
                state.mode.turn(False)
        return original(model, *args, **kwargs)

    return compile_unseen


def _is_torchs_own(function: Any) -> bool:
    """Whether it is a function such as the `_call_impl` that `Module.compile` passes. `needs_no_mode` covers that."""
    return getattr(function, "__name__", "") == "_call_impl"
