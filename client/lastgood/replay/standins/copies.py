"""A process group in which every peer is a copy of this rank. `c10d` makes torch accept it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lastgood.records.kinds import NonFinite
from lastgood.replay.standins import rank_zero
from lastgood.replay.standins.c10d import PythonGroup, finished
from lastgood.replay.standins.traffic import traffic
from lastgood.tensors.torch_private import storage_id


class CopiesGroup(PythonGroup):
    """A process group whose peers are copies of this rank. Where torch has renamed a method, both names are here."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._last_sent: Tensor | None = None

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = _listed(tensors)
        for tensor in tensors:
            self._reduce(tensor, opts)
        return finished(tensors)

    def reduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        return self.allreduce(tensors, opts) if opts.rootRank == self.rank() else finished(tensors)

    def broadcast(self, tensors: Any, opts: Any = None) -> dist.Work:
        is_from_peer = getattr(opts, "rootRank", opts) != self.rank()
        for tensor in _listed(tensors) if is_from_peer else ():
            rank_zero.receive(tensor)
        return finished(_listed(tensors))

    def barrier(self, opts: Any = None) -> dist.Work:
        return finished([])

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        pass

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        for places, tensor in zip(outputs, inputs, strict=False):  # `gather` has no outputs off its root
            for place in places:
                _fill(place, tensor)
        return finished([place for places in outputs for place in places])

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self.allgather(list(zip(*outputs, strict=True)), inputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            _fill(output, tensor)
        return finished(outputs)

    def gather_single(self, output: Tensor | None, tensor: Tensor, opts: Any = None) -> dist.Work:
        is_root = output is not None and opts.rootRank == self.rank()
        return self.all_gather_single_coalesced([output], [tensor]) if is_root else finished([])

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        for output, parts in zip(outputs, inputs, strict=False):  # there are no inputs off the root
            _fill(output, parts[self.rank()])
        return finished(outputs)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        self.scatter(outputs, inputs)
        return self.allreduce(outputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        for tensor in inputs:
            traffic.send(tensor, NonFinite.GRADIENT)  # a NaN may lie in a peer's part alone
        return self.reduce_scatter(outputs, [_raw(tensor).reshape(self.size(), -1) for tensor in inputs], opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        return self.allgather([outputs], [inputs[self.rank()]])

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> dist.Work:
        def parts(whole: Tensor, sizes: list[int]) -> Any:
            return _raw(whole).split(sizes) if sizes else _raw(whole).tensor_split(self.size())

        self.alltoall(parts(output, output_sizes), parts(tensor, input_sizes))
        return finished([output])

    def send(self, tensors: Any, peer: int = 0, tag: int = 0) -> dist.Work:
        traffic.send(tensors[0], NonFinite.OUTPUT)
        self._last_sent = _raw(tensors[0]).clone()
        return finished(tensors)

    def recv(self, tensors: Any, peer: int = 0, tag: int = 0) -> dist.Work:
        return _Receipt(self, tensors[0])

    def recv_anysource(self, tensors: Any, tag: int = 0) -> dist.Work:
        return self.recv(tensors)

    def deliver(self, tensor: Tensor) -> None:
        """A copy of this rank sends what this rank sent. Zeros are safer than uninitialised memory."""
        sent = self._last_sent
        traffic.has_received |= tensor.is_floating_point()
        if sent is not None and (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype):
            _fill(tensor, sent)
        else:
            _raw(tensor).zero_()

    def _reduce(self, tensor: Tensor, opts: Any) -> None:
        operation: Any = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
        if operation == dist.ReduceOp.BXOR and self.size() % 2 == 0:
            _raw(tensor).zero_()
        elif tensor.dtype == torch.bool:
            return
        elif operation == dist.ReduceOp.SUM:
            _raw(tensor).mul_(self.size())
        elif operation == dist.ReduceOp.PRODUCT:
            _raw(tensor).pow_(self.size())
        elif operation == dist.ReduceOp.PREMUL_SUM:
            _raw(tensor).mul_(operation.__getstate__()[1] * self.size())

    allreduce_coalesced = allreduce
    gather = allgather
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


class _Receipt(dist.Work):
    """Delivers when it is waited for, because an exchange may post its receive before its send."""

    def __init__(self, group: CopiesGroup, tensor: Tensor) -> None:
        super().__init__()
        self._group = group
        self._tensor: Tensor | None = tensor

    def wait(self, timeout: Any = None) -> bool:
        if self._tensor is not None:
            self._group.deliver(self._tensor)
            self._tensor = None
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def _source_rank(self) -> int:
        return (self._group.rank() - 1) % self._group.size()


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _raw(tensor: Tensor) -> Tensor:
    """The tensor as a real collective sees it, whose writes autograd does not count as an in-place change."""
    return tensor.detach() if tensor.is_sparse else tensor.data


def _fill(place: Tensor, tensor: Tensor) -> None:
    """Repeats `tensor`, or cuts it short, to fill `place`. The two may overlap."""
    if not (tensor.numel() and place.numel()):
        _raw(place).zero_()
        return
    flat, repeats = _raw(tensor).reshape(-1), -(-place.numel() // tensor.numel())
    if not place.is_contiguous() or place.numel() % len(flat):
        _raw(place).copy_(flat.repeat(repeats)[: place.numel()].view(place.shape))
        return
    rows = _raw(place).view(repeats, -1)  # with no second buffer, for which the job's GPU may have had no room
    own = next((at for at in range(repeats) if rows[at].data_ptr() == flat.data_ptr()), repeats)
    if own == repeats and storage_id(rows) == storage_id(flat):
        flat = flat.clone()
    rows[:own].copy_(flat)
    rows[own + 1 :].copy_(flat)
