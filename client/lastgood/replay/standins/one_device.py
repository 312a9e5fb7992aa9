"""Runs a script that was recorded on some GPU of many on the replay's one device."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from lastgood.intercept.patch import Patch
from lastgood.replay.standins import no_cuda
from lastgood.replay.standins.placement import map_device, place_tensors
from lastgood.replay.standins.rebinding import rebind
from lastgood.system.frames import called_from

# Told of GPUs on a machine that has none, these would choose to use them.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers")


def use_one_device(recorded_index: int | None, device_count: int, target: str) -> None:
    """Map every CUDA device onto `target`: "cuda", the one visible GPU, or "cpu".

    `recorded_index` and `device_count` are what the rank saw. A CPU job has no index and is left alone.
    Call once, in the main thread, before the script uses a device.
    """
    if target not in ("cuda", "cpu"):
        raise ValueError(f"unknown replay device {target!r}: choose cuda or cpu")
    if recorded_index is None:
        return
    torch.cuda.set_sync_debug_mode = lambda debug_mode: None  # a replay waits for the device all the time
    if target == "cuda" and recorded_index == 0 and device_count <= 1:
        return
    place_tensors(target)
    _report_count(max(device_count, recorded_index + 1), target)
    for wrapper in (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel):
        _map_device_ids(wrapper, target)
    fsdp = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.__init__"
    Patch(fsdp, functools.partial(_mapping_device_id, target), "maps its device", is_optional=True).apply()
    if target == "cpu":
        no_cuda.stand_in_for_cuda()
    else:
        _map_cuda_functions(recorded_index)


def _report_count(recorded: int, target: str) -> None:
    # torch itself loops over the devices, to seed them for instance, and must hear the truth.
    truthful_to = ("torch", *_FRAMEWORKS) if target == "cpu" else ("torch",)

    def reporting(real: Callable[[], int]) -> Callable[[], int]:
        @functools.wraps(real)
        def device_count() -> int:
            return real() if called_from(*truthful_to) else recorded

        return device_count

    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        if module is not None:
            module.device_count = reporting(module.device_count)  # type: ignore[union-attr]


def _map_device_ids(wrapper: Any, target: str) -> None:
    original = wrapper.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("device_ids"):
            call.arguments["device_ids"] = None if target == "cpu" else [0]
        call.arguments["output_device"] = None
        original(*call.args, **call.kwargs)

    wrapper.__init__ = __init__


def _mapping_device_id(target: str, original: Callable[..., None]) -> Callable[..., None]:
    """Wraps FSDP1, which makes a device of a number inside torch, where constants must stay as they are."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if target == "cpu" or call.arguments.get("device_id") is not None:
            call.arguments["device_id"] = torch.device("cpu" if target == "cpu" else "cuda:0")
        original(*call.args, **call.kwargs)

    return __init__


def _map_cuda_functions(recorded_index: int) -> None:
    # set_device, device, synchronize, streams and the memory statistics all read their argument through this.
    for package in (torch.cuda, getattr(torch, "accelerator", None)):
        if package is not None:
            _first_device_only(package)

    get_state, set_state = torch.cuda.get_rng_state, torch.cuda.set_rng_state

    def set_all_states(new_states: Any) -> None:
        if states := list(new_states):
            set_state(states[min(recorded_index, len(states) - 1)])

    rebind(get_state, lambda device="cuda": get_state(map_device(device, "cuda")), "torch.cuda")
    rebind(set_state, lambda new_state, device="cuda": set_state(new_state, map_device(device, "cuda")), "torch.cuda")
    rebind(torch.cuda.set_rng_state_all, set_all_states, "torch.cuda")


def _first_device_only(package: Any) -> None:
    original = package._get_device_index

    @functools.wraps(original)
    def index_of(*args: Any, **kwargs: Any) -> int:
        return min(original(*args, **kwargs), 0)  # a negative index means "leave the device as it is"

    rebind(original, index_of, package.__name__)
