"""What the script has asked of CUDA that lastgood's own work must respect: graphs, and sync debug mode."""

import contextlib
from collections.abc import Iterator

import torch

from lastgood.tensors.torch_private import is_warming_up_graph, never_compile


@never_compile
def is_capturing() -> bool:
    try:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # the device has failed; the script's own next call will say so
        return False


@never_compile
def is_in_graph_pool() -> bool:
    """Whether new memory would belong to a CUDA graph, which reuses it. Nothing lasting may be allocated then."""
    return is_capturing() or is_warming_up_graph()


@contextlib.contextmanager
def waiting_allowed() -> Iterator[None]:
    """Allows a read that is meant to wait. Sync debug mode is for finding the script's own."""
    if not (mode := torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()):
        yield
        return
    torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def allocations() -> int:
    """How many blocks torch has handed out on the current GPU so far. 0 if it does not count them."""
    return torch.cuda.memory_stats_as_nested_dict().get("allocation", {}).get("all", {}).get("allocated", 0)
