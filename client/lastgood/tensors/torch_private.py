"""The private torch APIs that lastgood uses. tests/hook/test_torch_private.py fails when torch changes one."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _push_mode
from torch.utils.data import _utils, dataloader

Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C
_eval_frame = _C._dynamo.eval_frame

set_eval_frame = _eval_frame.set_eval_frame
DisableTorchFunction = _C.DisableTorchFunction
DisableTorchDispatch = _C._DisableTorchDispatch
push_dispatch_mode = _push_mode
dispatch_mode_count = _C._len_torch_dispatch_stack
foreach_norm: Any = torch._foreach_norm
foreach_copy: Any = torch._foreach_copy_

flatten_tensors = _C._nn.flatten_dense_tensors
next_node_number = _C._autograd._get_sequence_nr  # autograd numbers its nodes as each thread makes them
LoaderIterator: Any = dataloader._BaseDataLoaderIter
WorkerIterator: Any = dataloader._MultiProcessingDataLoaderIter
ExceptionWrapper: Any = torch._utils.ExceptionWrapper
worker_module: Any = _utils.worker
pin_memory: Any = _utils.pin_memory.pin_memory

PLAIN_MODULE_CALL = torch.nn.Module._wrapped_call_impl

_is_jit_tracing = _C._is_tracing
_is_transformed = _C._are_functorch_transforms_active
_PLAIN_DISPATCH = _C._disabled_torch_dispatch_impl
_PLAIN_TYPES, _STRIDED = (torch.Tensor, torch.nn.Parameter), torch.strided
_LOSS = torch.nn.modules.loss._Loss


@contextlib.contextmanager
def dispatch_modes_enabled() -> Iterator[None]:
    """Undoes an enclosing `DisableTorchDispatch`."""
    set_excluded, keys = _C._SetExcludeDispatchKeyGuard, _C.DispatchKey
    with set_excluded(keys.Python, False), set_excluded(keys.PythonTLSSnapshot, False):
        yield


def never_compile(function: Function) -> Function:
    """Marks a function that Dynamo may inline, but never compiles as a frame of its own. It needs no dynamo import."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        action = _eval_frame._FrameAction
        _eval_frame.set_code_exec_strategy(
            function.__code__, _eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
        )
    else:
        _eval_frame.skip_code(function.__code__)
    return function


@never_compile
def is_symbolic() -> bool:
    """Whether jit.trace, vmap or their kin are on. Tensors then have no values, and our ops would be traced."""
    return _is_jit_tracing() or _is_transformed()


@never_compile
def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


@never_compile
def is_warming_up_graph() -> bool:
    """Whether torch.compile runs a function in a graph's pool, as it does once before it captures it."""
    trees = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    for device, container in getattr(trees, "tree_manager_containers", {}).items():
        if container.tree_manager and container.tree_manager.stream == torch.cuda.current_stream(device):
            return True
    return False


def are_gradients_in_flight() -> bool:
    """Whether FSDP2 still writes gradients on its own stream, as after `set_is_last_backward(False)`."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    if not states:
        return False
    contexts = (getattr(state() if callable(state) else state, "_state_ctx", None) for state in states.values())
    return not all(getattr(context, "is_last_backward", True) for context in contexts)


def can_start_cuda() -> bool:
    """Whether CUDA can start, which it cannot in a fork of a process that has started it."""
    return not torch.cuda._is_in_bad_fork()


def disable_compiler() -> None:
    """Makes compiled functions run as they are written, also those that are wrapped already."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", TORCH_COMPILE_DISABLE="1")
    if config := sys.modules.get("torch._dynamo.config"):
        config.disable = True  # type: ignore[attr-defined]


def local_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """The dense values that this process holds, or None for a kind of tensor that we cannot read."""
    if type(tensor) not in _PLAIN_TYPES:
        tensor = getattr(tensor, "_local_tensor", tensor)
        if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH or torch.nn.parameter.is_lazy(tensor):
            return None
    if tensor.layout is not _STRIDED or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return None
    # FSDP and offloading free a tensor's memory and leave its shape, and touching that kills the process.
    return tensor if tensor.untyped_storage().nbytes() or not tensor.numel() else None


def by_device_and_type(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups = _C._group_tensors_by_device_and_dtype([tensors], False) if tensors else {}
    return [lists[0] for lists, _ in groups.values()]


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is sharded by DTensor, by FSDP1 with or without `use_orig_params`, or by DeepSpeed."""
    is_flat = getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False)
    return hasattr(tensor, "_local_tensor") or is_flat or hasattr(tensor, "ds_id")


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values()


def version(tensor: torch.Tensor) -> int:
    """Counts in-place changes."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_versions(parameters: list[torch.Tensor]) -> list[tuple[int, int]]:
    """Changes when a gradient is replaced, or changed in place other than through `.data`."""
    return [(id(gradient), gradient._version) for each in parameters if (gradient := each.grad) is not None]


def node_number(tensor: torch.Tensor) -> int:
    return -1 if tensor.grad_fn is None else tensor.grad_fn._sequence_nr()


def backward_node() -> Any:
    """The node that autograd is running, or None."""
    return _C._current_autograd_node()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def saved_tensors(node: Any) -> list[torch.Tensor]:
    """What an autograd node still keeps for its backward pass."""
    found: list[Any] = []
    for name in _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):  # that pass has freed it
            found += value if isinstance(value := getattr(node, name), tuple) else [value]
    return [value for value in found if isinstance(value, torch.Tensor)]


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [
        name.removeprefix("_raw")
        for name in dir(kind)
        if name.startswith("_raw_saved_") and name != "_raw_saved_tensors"
    ]


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    return [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def view_bases(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor if tensor._base is None else tensor._base for tensor in tensors]


def loss_scale(scaler: Any) -> torch.Tensor | None:
    return getattr(scaler, "_scale", None)


def set_loss_scale(scaler: Any, scale: float) -> None:
    if scaler._scale is None:
        scaler._init_scale = scale
    else:
        scaler._scale.fill_(scale)


def push_only_function_mode(mode: Any) -> bool:
    if _C._len_torch_function_stack():
        return False
    _C._push_on_torch_function_stack(mode)
    return True


def remove_function_mode(mode: Any) -> bool:
    """Takes a mode off the stack. Returns False if it is not there, as while torch is calling it."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            _C._push_on_torch_function_stack(other)
    return any(other is mode for other in stack)


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_loss_module(module: torch.nn.Module) -> bool:
    return isinstance(module, _LOSS)


def state_slots(module: torch.nn.Module) -> list[tuple[dict[str, Any], str, bool]]:
    """The table and key of each parameter and persistent buffer, and whether it is a buffer.

    Looking there finds a tensor that was reassigned, and is far cheaper than `state_dict`.
    """
    passing = getattr(module, "_non_persistent_buffers_set", ())
    parameters, buffers = module._parameters, module._buffers  # TorchScript's are no dicts, and cannot be iterated
    slots = [(parameters, name, False) for name, _ in parameters.items()]
    return [*slots, *((buffers, name, True) for name, _ in buffers.items() if name not in passing)]


@never_compile
def module_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What torch's own `Module.__call__` calls."""
    return module._compiled_call_impl or module._call_impl


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP, DataParallel and torch.compile."""
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._modules["_orig_mod"]  # type: ignore[assignment]
        else:
            return module


def fetch_batch(dataset: Any, is_batched: bool, collate: Callable[[Any], Any], indices: Any) -> Any:
    """Builds a batch as a DataLoader does."""
    return _utils.fetch._MapDatasetFetcher(dataset, is_batched, collate, False).fetch(indices)


def is_batched(iterator: Any) -> bool:
    """Whether the iterator's loader has a batch sampler, and collates the samples."""
    return getattr(iterator, "_auto_collation", True)


def has_usual_iterator(loader: Any) -> bool:
    return type(loader)._get_iterator is dataloader.DataLoader._get_iterator


def iterator_module(loader: Any) -> str:
    """Where the code lies that makes the loader's iterator."""
    return type(loader)._get_iterator.__module__


def stop_validating(distribution: Any) -> None:
    distribution._validate_args = False


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()


@never_compile
def is_computing_gradients() -> bool:
    """Whether a backward pass runs, and not a forward pass that checkpointing runs again."""
    return is_in_backward() and not torch.is_grad_enabled()


def is_traced_for_compile(tensor: torch.Tensor) -> bool:
    is_compile = torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()
    return is_compile and torch._subclasses.fake_tensor.is_fake(tensor) and not is_sharded(tensor)


def has_uneven_inputs(replicated: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether DDP is under `join`, where a rank without data answers DDP's own collectives and no others."""
    return replicated._join_config.enable


def averages_all_gradients(replicated: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether DDP averages all gradients over all the job's ranks, in its own way."""
    if replicated._comm_hooks or replicated.parameters_to_ignore or has_uneven_inputs(replicated):
        return False
    return torch.distributed.is_initialized() and replicated.process_group.size() == torch.distributed.get_world_size()


def reduced_parameters(replicated: torch.nn.parallel.DistributedDataParallel) -> list[str]:
    """The names of the parameters that DDP reduces, in the order in which it numbers them."""
    named = replicated.module.named_parameters()
    return [name for name, each in named if each.requires_grad and name not in replicated.parameters_to_ignore]


@never_compile
def call_backend(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls an op from its kernel for BackendSelect. Unlike a boxed call, this lets other threads run meanwhile."""
    with DisableTorchFunction():  # the script's modes and subclasses have had their turn
        return op.redispatch(keys.remove(_C.DispatchKey.BackendSelect), *args, **kwargs)


@never_compile
def call_composite(op: Any, _keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The kernel of an op that only calls others. It too lets other threads run."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@never_compile
def backend_in(keys: Any) -> str:
    """Whose kernel comes after BackendSelect: "CPU", "CUDA", "SparseCUDA" and so on."""
    return keys.remove(_C.DispatchKey.BackendSelect).highestPriorityTypeId().name


def shortest_timeout() -> float | None:
    """The shortest timeout of this rank's process groups, in seconds."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    backends = (group._get_backend(device) for group in groups for device in group._device_types)
    timeouts = (getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends)
    return min((timeout.total_seconds() for timeout in timeouts if timeout), default=None)


def sharding_groups(sharded: Any) -> tuple[Any, ...]:
    """The groups of an FSDP1 module. Its hybrid strategies also replicate over a second group."""
    return tuple(filter(None, (sharded.process_group, getattr(sharded, "_inter_node_pg", None))))


def constant_factor(tensor: torch.Tensor) -> torch.Tensor | float | None:
    """The single number without a gradient that a tensor was last multiplied by, if that was its last op."""
    node: Any = tensor.grad_fn
    if type(node).__name__ != "MulBackward0" or all(inner for inner, _ in node.next_functions):
        return None
    factor = node._saved_other if node.next_functions[0][0] else node._saved_self
    return None if isinstance(factor, torch.Tensor) and factor.numel() != 1 else factor


def is_split_into_rows(tensor: torch.Tensor) -> bool:
    """Whether as many views of a tensor are alive as it has rows."""
    return tensor.dim() > 0 and 1 < len(tensor) < tensor._use_count()  # type: ignore[attr-defined]


@never_compile
def is_loss_for_weights(outputs: Any, *args: Any, accumulate_grad: bool = True, **_: Any) -> bool:
    """Whether these arguments of `_engine_run_backward` ask for one number's final gradients by parameters."""
    if accumulate_grad or len(args) < 4 or args[2] or len(outputs) != 1 or not args[3]:
        return False
    return type(outputs[0]) is torch.Tensor and outputs[0].dim() == 0 and type(args[3][0]) is torch.nn.Parameter


def leave_idle(iterator: Any, loader: Any) -> None:
    """Gives an iterator whose `__init__` has not run what its `__len__` and `__del__` need."""
    iterator._index_sampler, iterator._shutdown = loader._index_sampler, True


@contextlib.contextmanager
def as_worker(number: int, count: int, dataset: Any) -> Iterator[None]:
    """Makes `get_worker_info` answer as in that worker of a loader."""
    worker_module._worker_info = worker_module.WorkerInfo(id=number, num_workers=count, seed=number, dataset=dataset)
    try:
        yield
    finally:
        worker_module._worker_info = None
