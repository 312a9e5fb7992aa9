"""Classifies an exception by its type's name and its message."""

import re
from dataclasses import dataclass

from lastgood.faults import error_texts
from lastgood.faults.lookup import ops_by_cpu_error
from lastgood.faults.matching import normalize
from lastgood.records.kinds import Family, Pool

_MESSAGE_LIMIT = 16 << 10
_FROM_WORKER = re.compile(r"Caught [\w.]{1,100} in DataLoader worker")
_FROM_DEVICE = re.compile(r"(?:CUDA|HIP|cuDNN|MIOpen|CUDA driver) error: |cuda runtime error|Error \[(?:CUDA|HIP)\]")
_BROKEN_SOCKET = re.compile(r"Broken pipe|Connection (?:reset|refused|closed)|[Ff]ailed to (?:recv|send)")
_WORKERS_MEMORY = (*error_texts.SHARED_MEMORY.texts, *error_texts.HOST_ALLOCATOR.texts)
_POOLS: dict[str | None, Pool] = {"gpu": Pool.GPU, "host": Pool.PROCESS}
_DISTRIBUTED_TYPES = ("DistError", "DistBackendError", "DistNetworkError", "DistStoreError")


@dataclass(frozen=True)
class ErrorClass:
    """What an exception shows.

    `family` is None for an ordinary bug, and for a device error that does not show its cause. `on_device` means that
    the GPU's runtime raised it, so the device may be unreadable and the traceback late. `peer_lost` means that another
    rank went away first.
    """

    family: Family | None
    on_device: bool = False
    peer_lost: bool = False
    pool: Pool | None = None  # that ran out, where lastgood measures it


def classify_error(type_name: str, message: str) -> ErrorClass:
    """Classifies an exception. `type_name` may be qualified, as in "torch.AcceleratorError"."""
    name, message = type_name.rpartition(".")[2], message[:_MESSAGE_LIMIT]
    if _FROM_WORKER.search(message) and not any(text in message for text in _WORKERS_MEMORY):
        return ErrorClass(None)
    text = normalize(f"{name}: {message}")
    peer_lost = _is_peer_lost(name, message)
    for known_error in error_texts.KNOWN_ERRORS:
        if any(normalize(literal) in text for literal in known_error.texts):
            return ErrorClass(known_error.family, known_error.on_device, peer_lost, _POOLS.get(known_error.memory))
    if name == "AcceleratorError" or _FROM_DEVICE.search(message):
        return ErrorClass(None, True, peer_lost)
    if name in ("RuntimeError", "IndexError") and (ops := ops_by_cpu_error(message)):
        return ErrorClass(ops[0].family)
    if name in ("RuntimeError", *_DISTRIBUTED_TYPES) and message.startswith("Operation timed out!"):
        return ErrorClass(Family.COLLECTIVE_TIMEOUT)
    return ErrorClass(None, False, peer_lost)


def _is_peer_lost(name: str, message: str) -> bool:
    # A download in the user's code can lose its peer too, but that raises an OSError.
    if name != "RuntimeError" and name not in _DISTRIBUTED_TYPES:
        return False
    if any(known in message for known in error_texts.PEER_LOST):
        return True
    return (name != "RuntimeError" or "gloo" in message) and _BROKEN_SOCKET.search(message) is not None
