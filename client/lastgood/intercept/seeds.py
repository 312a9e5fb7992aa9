"""The randomness that a process gets from the system. A job notes it, and its replay is given the same."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lastgood.intercept.patch import Patch
from lastgood.system import frames
from lastgood.system.imports import when_imported
from lastgood.system.warnings import warn_once

_MAX_KEYS, _MAX_DRAWS = 64, 256
_GO_BETWEENS = ("random", __name__)
_NEVER_REPEATED = ("tempfile", "lastgood")  # they draw at other moments in a replay

drawn: dict[str, list[Any]] = {}
_given: dict[str, list[Any]] = {}


def _draw(generator: str, fresh: Any) -> Any:
    """Draws are told apart by the module that asks, so one that the replay lacks does not shift the others."""
    modules = (frame.module for frame in frames.stack())
    asker = next((module for module in modules if module not in _GO_BETWEENS), "")
    if asker.partition(".")[0] in _NEVER_REPEATED:
        return fresh
    key = f"{generator} for {asker}"
    if _given.get(key):
        return _given[key].pop(0)
    if len(drawn.get(key, ())) < _MAX_DRAWS and (key in drawn or len(drawn) < _MAX_KEYS):
        drawn.setdefault(key, []).append(fresh)
    return fresh


def _python_seed(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        original(self, _draw("random", int.from_bytes(os.urandom(32), "little")) if a is None else a, version)

    return seed


def _numpy_entropy(original: Callable[[int], int]) -> Callable[[int], int]:
    return lambda bits: _draw("numpy", original(bits))


def _torch_seed(original: Callable[[], int]) -> Callable[[], int]:
    @functools.wraps(original)
    def seed() -> int:
        if (chosen := _draw("torch", fresh := original())) != fresh:
            sys.modules["torch"].manual_seed(chosen)
        return chosen

    return seed


_PURPOSE = "notes a seed from the system"
PATCHES = (
    Patch("random:Random.seed", _python_seed, _PURPOSE, is_optional=True),
    Patch("random:seed", lambda bound: bound.__self__.seed, _PURPOSE, is_optional=True),
    Patch("numpy.random.bit_generator:randbits", _numpy_entropy, _PURPOSE, is_optional=True),
    Patch("torch.random:seed", _torch_seed, _PURPOSE, is_optional=True),
    Patch("torch:seed", lambda _: sys.modules["torch.random"].seed, _PURPOSE, is_optional=True),
)


def _python_state(random: Any, given: Any) -> Any:
    if given:
        random.setstate((given[0], tuple(given[1]), given[2]))
    return random.getstate()


def _numpy_state(random: Any, given: Any) -> Any:
    if given:
        random.set_state(tuple(given))
    state = random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return None
    return ["MT19937", state["state"]["key"].tolist(), state["state"]["pos"], state["has_gauss"], state["gauss"]]


def _torch_state(torch: Any, given: Any) -> Any:
    if given:
        torch.set_rng_state(torch.frombuffer(bytearray.fromhex(given), dtype=torch.uint8))
    return bytes(torch.get_rng_state().tolist()).hex()


def _first_state(exchange: Callable[[Any, Any], Any], module: ModuleType) -> None:
    key = f"{module.__name__} at first"
    try:
        drawn[key] = [exchange(module, _given.get(key, [None])[0])]
    except Exception as error:  # it would fail the script's import
        warn_once("seeds", f"cannot keep the first state of {module.__name__}: {error!r}")


def install(given: dict[str, list[Any]] | None = None) -> None:
    """Starts to note the seeds that libraries draw. A replay passes what its job has `drawn`."""
    _given.update(given or {})
    for patch in PATCHES:
        patch.apply()
    for name, exchange in (("random", _python_state), ("numpy.random", _numpy_state), ("torch", _torch_state)):
        when_imported(name, functools.partial(_first_state, exchange))
