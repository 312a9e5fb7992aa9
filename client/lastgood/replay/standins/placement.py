"""Sends every tensor that is meant for some GPU to the one device that the replay has."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lastgood.system.frames import called_from


def map_device(device: Any, target: str) -> Any:
    """The replay's device for `device`, in any of torch's spellings. Anything else is returned as it is."""
    if isinstance(device, torch.device):
        if device.type != "cuda" or (target == "cuda" and not device.index):
            return device
        return _CPU if target == "cpu" else _FIRST_GPU
    if isinstance(device, str) and device.partition(":")[0] == "cuda":
        return "cpu" if target == "cpu" else "cuda:0" if ":" in device else device
    if type(device) is int and device >= 0:
        return "cpu" if target == "cpu" else 0
    return device


_CPU, _FIRST_GPU = torch.device("cpu"), torch.device("cuda", 0)
_TAKE_DEVICE_SECOND = (torch.Tensor.to, torch.Tensor.cuda)
_PARSE_MODULE_TO = torch._C._nn._parse_to  # how Module.to reads its arguments


def map_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], target: str
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The call to make in place of `function(*args, **kwargs)`."""
    if "device" in kwargs:
        kwargs = {**kwargs, "device": map_device(kwargs["device"], target)}
    if len(args) > 1 and function in _TAKE_DEVICE_SECOND:
        args = (args[0], map_device(args[1], target), *args[2:])
    elif args and function is _PARSE_MODULE_TO:
        args = (map_device(args[0], target), *args[1:])
    if target == "cpu":
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return torch.Tensor.cpu, args[:1], {key: kwargs[key] for key in kwargs if key == "memory_format"}
        if function is torch.Tensor.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("torch.cuda.", "torch."), *args[2:])
    return function, args, kwargs


class _Placement(TorchFunctionMode):
    """The mode that maps devices. Wrapping each factory function would hide it from TorchScript and Dynamo."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self._target = target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.device:
            device = func(*args, **(kwargs or {}))
            # Scripts compare a tensor's device with their own. torch's constants must stay as they are.
            if torch.compiler.is_compiling() or called_from("torch"):
                return device
            return map_device(device, self._target)
        func, args, kwargs = map_call(func, args, kwargs or {}, self._target)
        return func(*args, **kwargs)


def place_tensors(target: str) -> None:
    _Placement(target).__enter__()
    _place_in_new_threads(target)
    _place_in_backward(target)
    _place_loaded_storage(target)
    _place_generators(target)
    # The default device is filled in by a mode that runs after ours.
    set_default = torch.set_default_device
    torch.set_default_device = lambda device: set_default(map_device(device, target))


def _place_in_new_threads(target: str) -> None:
    """A mode belongs to one thread, and prefetchers move batches in another."""
    start = threading.Thread.start

    def start_placed(thread: Any) -> None:
        run = thread.run

        def run_placed() -> None:
            del thread.run
            with _Placement(target):
                run()

        thread.run = run_placed
        start(thread)

    threading.Thread.start = start_placed  # type: ignore[method-assign,assignment]


def _place_in_backward(target: str) -> None:
    """Maps devices in `backward` too, where torch takes modes off and checkpointed blocks run again."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def run_placed(*args: Any, **kwargs: Any) -> Any:
        with _Placement(target):
            return run(*args, **kwargs)

    autograd._engine_run_backward = run_placed


def _place_loaded_storage(target: str) -> None:
    restore = torch.serialization.default_restore_location
    torch.serialization.default_restore_location = lambda storage, location: restore(
        storage, map_device(location, target)
    )
    to_gpu = torch.UntypedStorage.cuda

    def cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:  # for map_location functions
        return storage if target == "cpu" else to_gpu(storage, map_device(device, target), non_blocking)

    torch.UntypedStorage.cuda = cuda  # type: ignore[method-assign,assignment]


def _place_generators(target: str) -> None:
    native: Any = torch.Generator

    class StandsForNative(type(native)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, native)

    class Generator(native, metaclass=StandsForNative):
        def __new__(cls, device: Any = "cpu") -> Any:
            return native(map_device(device, target))

    torch.Generator = Generator  # type: ignore[misc]
