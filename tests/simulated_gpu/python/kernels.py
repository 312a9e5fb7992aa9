"""Gives CUDA tensors their values.

Each op's real host code runs first, with its checks, allocations and waits. The ops that it calls are simulated in the
same way. If it launches a kernel of its own, which does nothing, the CPU's kernel then computes on the same memory.
"""

import contextlib
import functools
import itertools
import threading
import warnings

import torch

from simulated_gpu import asserts, cuda_only, runtime
from simulated_gpu.runtime import host_view

Tensor, _C = torch.Tensor, torch._C
_NEVER_LAUNCH = ("empty", "resize", "set_", "record_stream", "is_set_to", "_local_scalar_dense", "_fused_sdp_choice")
_COMPOSITES = ("copy_", "convolution")  # they launch kernels although they are registered for every device
# Their host code would go by what a kernel has counted.
_COUNTING = ("nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
_WITHOUT_HOST_CODE = (*_COUNTING, "convolution", "convolution_backward", "_grouped_mm")
_aten = torch.ops.aten
_SPARSE = (_aten.index_select.default, _aten._coalesce.default, _aten.add.Tensor, _aten.add_.Tensor)
_NARROW = (torch.float16, torch.bfloat16)
_graph_draws, _drawing = itertools.count(), threading.RLock()
_library = torch.library.Library("aten", "IMPL")


class CannotSimulateError(NotImplementedError):
    pass


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return [_mapped(change, item) for item in value]
    return change(value) if isinstance(value, Tensor) else value


def _flat(value):
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list | tuple) else [value]


def _like(structure, leaves):
    if isinstance(structure, list | tuple):
        return type(structure)([_like(item, leaves) for item in structure])
    return next(leaves)


def _holding(tensor, value):
    if not runtime.capturing.value:  # else its memory may still be one of the graph's inputs
        host_view(tensor).copy_(value)
    return tensor


@contextlib.contextmanager
def _seeded(seed):
    """The host's generator draws for the GPU's, for one thread at a time, and is then left as it was."""
    with _drawing, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(next(_graph_draws) if seed is None else seed)
        yield


class Kernel:
    def __init__(self, op):
        self.op, self.name, self.real = op, op._opname, torch.library.get_kernel(op, "CUDA")

    @functools.cached_property
    def arguments(self):
        return self.op._schema.arguments

    @functools.cached_property
    def numbers_at(self):
        """Python is given a wrapped number as a number, and a boxed call wants the tensor back."""
        return [at for at, argument in enumerate(self.arguments) if str(argument.type) == "Tensor"]

    @functools.cached_property
    def on_cpu(self):
        """None if nothing can compute this op."""
        if own := cuda_only.KERNELS.get(self.name):
            return own
        if _C._dispatch_has_computed_kernel_for_dispatch_key(self.op.name(), "CPU"):
            return self.op
        from torch._decomp import decomposition_table

        return decomposition_table.get(self.op)

    @functools.cached_property
    def is_random(self):
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @functools.cached_property
    def widens(self):
        """A GPU accumulates narrow types in float32, and mixes the two where the CPU would refuse."""
        is_exact = torch.Tag.pointwise in self.op.tags or self.name in ("copy_", "fill_")
        return not is_exact and (not self.is_random or self.name in cuda_only.KERNELS)

    def wrapped(self, args):
        args = list(args)
        for at in self.numbers_at:
            if at < len(args) and isinstance(args[at], int | float | complex):
                args[at] = torch.tensor(args[at], device="cpu")
        return args

    def __call__(self, keys, *args, **kwargs):
        thread, compiling = runtime.local.thread, _C._dynamo.eval_frame.set_eval_frame(None)
        try:
            with _C.DisableTorchFunction():
                if thread.launches:  # the calling op will be computed as a whole
                    return self.real.call_boxed(keys, *self.wrapped(args), **kwargs)
                return self._simulate(thread, keys, args, kwargs)
        finally:
            _C._dynamo.eval_frame.set_eval_frame(compiling)

    def _simulate(self, thread, keys, args, kwargs):
        result, has_outputs = None, False
        thread.depth += 1
        try:
            if self.name not in _WITHOUT_HOST_CODE:
                result, has_outputs = self.real.call_boxed(keys, *self.wrapped(args), **kwargs), True
        except RuntimeError:
            if not thread.launches:  # else it has met a missing library, or a value that was not computed yet
                raise
        finally:
            thread.depth -= 1
            launches, thread.launches = thread.launches, 0
        if has_outputs and not launches:
            return result
        if self.on_cpu is None and thread.depth and has_outputs:
            thread.launches = launches  # the calling op may have a kernel for the CPU
            return result
        if self.on_cpu is None:
            raise CannotSimulateError(f"the simulated GPU cannot compute {self.op}")
        call = Call(self, args, kwargs)
        result = call.fill(result) if has_outputs else call.compute_and_place()
        if runtime.asserted.value:
            torch.cuda.default_stream().query()  # raises if the device has got to it
        return result


class Call:
    """One call of an op, as the CPU sees it. A graph may keep it, so it holds no CUDA tensor once it has returned."""

    def __init__(self, kernel, args, kwargs):
        self.kernel, self.count = kernel, len(args)
        self.given = dict(zip((argument.name for argument in kernel.arguments), args, strict=False)) | kwargs
        tensors = [leaf for leaf in _flat(list(self.given.values())) if isinstance(leaf, Tensor)]
        self.device = next((tensor.device for tensor in tensors if tensor.is_cuda), None) or kwargs.get("device")
        self.narrow = (
            next((tensor.dtype for tensor in tensors if tensor.dtype in _NARROW), None) if kernel.widens else None
        )
        self.strangers = [tensor.device for tensor in tensors if tensor.dim() and tensor.device != self.device]
        self.seed = self._seed() if kernel.is_random else None
        with runtime.on_host():
            self.named = {name: _mapped(host_view, value) for name, value in self.given.items()}
        self.named |= {name: other for name, other in cuda_only.FOR_THE_CPU.items() if self.named.get(name) is not None}

    def _seed(self):
        default = torch.cuda.default_generators[torch.cuda._get_device_index(self.device or "cuda", optional=True)]
        generator = self.given.get("generator") or default
        return None if runtime.capturing.value else hash((generator.initial_seed(), generator.get_offset()))

    def compute(self):
        """Returns the CPU's outputs, or None after an assert."""
        kernel, named = self.kernel, self.named
        if self.narrow:
            widen = functools.partial(_mapped, lambda tensor: tensor.float() if tensor.dtype in _NARROW else tensor)
            named = {name: torch.float32 if name == "input_dtype" else widen(value) for name, value in named.items()}
        values = list(named.values())
        args, kwargs = values[: self.count], dict(list(named.items())[self.count :])
        args = args if _C._should_allow_numbers_as_tensors(kernel.name) else kernel.wrapped(args)
        with _seeded(self.seed) if kernel.is_random else contextlib.nullcontext():
            outputs = asserts.checked(kernel.name, named, lambda: kernel.on_cpu(*args, **kwargs))
        for argument in kernel.arguments if self.narrow else ():
            is_written = argument.alias_info and argument.alias_info.is_write
            if (is_written or argument.name.startswith("running_")) and argument.name in named:
                for view, wide in zip(_flat(self.named[argument.name]), _flat(named[argument.name]), strict=True):
                    if view is not wide:
                        view.resize_(wide.shape).copy_(wide) if view.shape != wide.shape else view.copy_(wide)
        return outputs

    def fill(self, result):
        """Into the outputs that the host code has allocated. The CPU's scratch goes along if its shape differs."""
        outputs, own = _flat(result), set(map(id, _flat(list(self.given.values()))))
        with runtime.on_host():
            views = [host_view(each) if isinstance(each, Tensor) and id(each) not in own else None for each in outputs]
        others, self.given = {}, None

        def work():
            for at, (view, value) in enumerate(zip(views, _flat(self.compute()), strict=False)):
                if view is not None and value is not None and view.shape != value.shape:
                    others[at] = value
                elif view is not None:
                    view.zero_() if value is None else view.copy_(value)

        with runtime.on_host():
            runtime.run_or_record(work)
            placed = [self._placed(others[at], each.dtype) if at in others else each for at, each in enumerate(outputs)]
        return _like(result, iter(placed))

    def _placed(self, value, dtype):
        return _holding(torch.empty_like(value, device=self.device, dtype=dtype), value)

    def compute_and_place(self):
        """For an op whose host code could not finish. In a capture this gives the shapes, from whatever is there."""
        if self.strangers:
            devices = f"{self.device} and {self.strangers[0]}"
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {devices}!"
            )
        if self.kernel.name in _COUNTING:
            torch.cuda.current_stream(self.device).synchronize()
        runtime.library.queue_work()
        written = [each.name for each in self.kernel.arguments if each.alias_info and each.alias_info.is_write]
        is_in_place = any(not each.is_out for each in self.kernel.arguments if each.name in written)
        with runtime.on_host():
            if is_in_place:
                return self.fill(self.given[written[0]] if self.kernel.op._schema.returns else None)
            self.named |= {name: self.named[name].new_empty(0) for name in written}
            values = self.compute()
            leaves = _flat(values)
            for at, value in enumerate(leaves):
                if at < len(written):
                    leaves[at] = _holding(self.given[written[at]].resize_(value.shape), value)
                elif isinstance(value, Tensor):
                    leaves[at] = self._placed(value, (value.dtype == torch.float32 and self.narrow) or value.dtype)
        result, self.given = _like(values, iter(leaves)), {}
        return self.fill(result) if runtime.capturing.value else result


class SparseKernel(Kernel):
    """The CPU computes on copies."""

    def __init__(self, op):
        self.op, self.name, self.real = op, op._opname, torch.library.get_kernel(op, "SparseCUDA")

    def _simulate(self, _thread, _keys, args, kwargs):
        device = next(leaf.device for leaf in _flat(args) if isinstance(leaf, Tensor) and leaf.is_cuda)
        copies = _mapped(Tensor.cpu, self.wrapped(args))
        given = dict(zip((argument.name for argument in self.arguments), copies, strict=False))
        result = asserts.checked(f"sparse {self.name}", given, lambda: self.op(*copies, **kwargs))
        torch.cuda.current_stream(device).synchronize()
        return args[0].copy_(result) if self.name.endswith("_") else result.to(device)


def install():
    frames = _C._dynamo.eval_frame
    never_compiled = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(Kernel.__call__.__code__, never_compiled)
    names = [name for name in _C._dispatch_get_registrations_for_dispatch_key("CUDA") if name.startswith("aten::")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
        for name in (*(name.removeprefix("aten::") for name in names), *_COMPOSITES):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not (packet.startswith(_NEVER_LAUNCH) or op.is_view):
                _library.impl(op, Kernel(op), "CUDA", with_keyset=True)
        for op in _SPARSE:
            _library.impl(op, SparseKernel(op), "SparseCUDA", with_keyset=True)
