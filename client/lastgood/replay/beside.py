"""Keeps a replay that runs beside its job from taking the job's memory. One kill may take the whole container."""

from lastgood.system.memory import free_memory, memory_limit

_LEAST_RESERVE, _RESERVE_SHARE = 512 << 20, 0.1
_NEED_PER_RANK_BYTE = 1.5  # the script's own set-up
_NEED_PER_CAPTURE_BYTE = 3  # weights, their gradients, and the copy for trials


def room() -> int:
    """The bytes that a replay may take now."""
    return free_memory() - max(_LEAST_RESERVE, int(_RESERVE_SHARE * memory_limit()))


def lack_of_room(rank_bytes: float, capture_bytes: int) -> str | None:
    """Why a replay of a rank of this size must not start."""
    needed = int(_NEED_PER_RANK_BYTE * rank_bytes + _NEED_PER_CAPTURE_BYTE * capture_bytes)
    spare = max(0, room())
    if needed < spare:
        return None
    return (
        f"there is no room beside the job: a replay needs about {needed >> 20} MiB, and {spare >> 20} MiB can be spared"
    )
