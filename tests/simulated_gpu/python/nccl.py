"""NCCL's collectives, for the real ProcessGroupNCCL. Ranks exchange files in the machine's folder.

Unlike NCCL's, a call does not return before the peers have made theirs.
"""

import ctypes
import functools
import os
import sys
import threading
import time
import traceback
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from simulated_gpu import runtime

_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")
_REDUCTIONS = [torch.sum, torch.prod, torch.amax, torch.amin, torch.mean]  # and each premultiplied sum that is made
_INTERNAL_ERROR = 3
_communicators, _in_one_thread = [None], set()


class _Group(threading.local):
    depth = 0
    receives = ()  # they come last, or two ranks could each wait for the other
    of_all_ranks = ()  # under DataParallel, one thread makes the calls of every rank, and they run side by side


_group = _Group()


def _int(word):
    return ctypes.c_int(word).value


def _buffer(address, count, kind):
    dtype = getattr(torch, _TYPES[_int(kind)])
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype) if count else torch.empty(0, dtype=dtype)


class Communicator:
    def __init__(self, name, size, rank):
        self.name, self.size, self.rank, self._counts = name, size, rank, Counter()

    def _next_file(self, *route):
        self._counts[route] += 1
        return Path(os.environ["SIMULATED_GPU_MACHINE"], "-".join(map(str, (self.name, *route, self._counts[route]))))

    def send(self, values, peer, kind="p2p"):
        path = self._next_file(kind, self.rank, peer)
        path.with_suffix(".draft").write_bytes(values.view(torch.uint8).numpy().tobytes())
        path.with_suffix(".draft").rename(path)

    def receive(self, target, peer, kind="p2p"):
        path = self._next_file(kind, peer, self.rank)
        while not path.exists():
            time.sleep(0.001)
        data = path.read_bytes()
        path.unlink()
        if len(data) != target.nbytes:
            raise ValueError(f"rank {self.rank} wants {target.nbytes} bytes, and rank {peer} has sent {len(data)}")
        ctypes.memmove(target.data_ptr(), data, len(data))
        return target

    def exchange(self, parts):
        """Each rank gets its own of `parts`. Returns what each has sent here."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        for peer in peers:
            self.send(parts[peer], peer, "all")
        received = torch.stack([parts[self.rank]] * self.size)
        for peer in peers:
            self.receive(received[peer], peer, "all")
        return received

    def gather(self, values):
        return self.exchange([values] * self.size)


def _reduced(values, operation):
    return _REDUCTIONS[_int(operation)](values, 0)


class Traffic:
    """Each takes the arguments of the C function of its name."""

    def ncclAllReduce(source, target, count, kind, operation, own, _):
        gathered = _communicators[own].gather(_buffer(source, count, kind))
        _buffer(target, count, kind).copy_(_reduced(gathered, operation))

    def ncclReduce(source, target, count, kind, operation, root, own):
        gathered = _communicators[own].gather(_buffer(source, count, kind))
        if _communicators[own].rank == _int(root):
            _buffer(target, count, kind).copy_(_reduced(gathered, operation))

    def ncclBroadcast(source, target, count, kind, root, own, _):
        _buffer(target, count, kind).copy_(
            _communicators[own].gather(_buffer(source or target, count, kind))[_int(root)]
        )

    def ncclBcast(buffer, count, kind, root, own, *_):
        Traffic.ncclBroadcast(buffer, buffer, count, kind, root, own, 0)

    def ncclAllGather(source, target, count, kind, own, *_):
        gathered = _communicators[own].gather(_buffer(source, count, kind))
        _buffer(target, gathered.numel(), kind).copy_(gathered.flatten())

    def ncclReduceScatter(source, target, count, kind, operation, own, _):
        parts = _buffer(source, count * _communicators[own].size, kind).view(-1, count)
        _buffer(target, count, kind).copy_(_reduced(_communicators[own].exchange(parts), operation))

    def ncclAlltoAll(source, target, count, kind, own, *_):
        parts = _buffer(source, count * _communicators[own].size, kind).view(-1, count)
        _buffer(target, parts.numel(), kind).copy_(_communicators[own].exchange(parts).flatten())

    def ncclSend(source, count, kind, peer, own, *_):
        _communicators[own].send(_buffer(source, count, kind), _int(peer))

    def ncclRecv(target, count, kind, peer, own, *_):
        _communicators[own].receive(_buffer(target, count, kind), _int(peer))


def _add(handle, communicator):
    ctypes.c_long.from_address(handle).value = len(_communicators)
    _communicators.append(communicator)


def _split(parent, colour, key, handle):
    asked = parent.gather(torch.tensor([colour, key, parent.rank, parent._counts.total()])).tolist()
    members = [rank for _, rank in sorted((its_key, rank) for its, its_key, rank, _ in asked if its == colour)]
    if colour >= 0:
        _add(handle, Communicator(f"{parent.name}x{asked[0][3]}x{colour}", len(members), members.index(parent.rank)))


def _call(name, words):
    match name, words:
        case "ncclCommInitRank", [handle, size, text, rank, *_]:
            _add(handle, Communicator(ctypes.string_at(text).decode(), size, rank))
        case "ncclCommInitAll", [handles, size, *_]:
            shared = uuid.uuid4().hex
            for rank in range(_int(size)):
                _add(handles + 8 * rank, Communicator(shared, _int(size), rank))
                _in_one_thread.add(len(_communicators) - 1)
        case ("ncclBcast", [_, _, _, _, own, *_]) | ("ncclReduce", [*_, own]) if own in _in_one_thread:
            _group.of_all_ranks += (functools.partial(getattr(Traffic, name), *words),)
        case "ncclCommSplit", [own, colour, key, handle, *_]:
            _split(_communicators[own], _int(colour), _int(key), handle)
        case "ncclCommCount" | "ncclCommUserRank", [own, answer, *_]:
            wanted = "size" if name == "ncclCommCount" else "rank"
            ctypes.c_int.from_address(answer).value = getattr(_communicators[own], wanted)
        case "ncclRedOpCreatePreMulSum", [answer, factor, kind, *_]:
            ctypes.c_int.from_address(answer).value, factor = len(_REDUCTIONS), _buffer(factor, 1, kind).clone()
            _REDUCTIONS.append(lambda values, dim: (values * factor).sum(dim))
        case "ncclGroupStart", _:
            _group.depth += 1
        case "ncclGroupEnd", _:
            _group.depth -= 1
        case "ncclRecv", _:
            runtime.library.queue_work()
            _group.receives += (functools.partial(Traffic.ncclRecv, *words),)
        case _:
            runtime.library.queue_work()
            runtime.run_or_record(functools.partial(getattr(Traffic, name), *words))
    if _group.of_all_ranks and not _group.depth:
        calls, _group.of_all_ranks = _group.of_all_ranks, ()
        with ThreadPoolExecutor(len(calls)) as pool:
            list(pool.map(lambda call: call(), calls))
    while _group.receives and not _group.depth:
        receive, _group.receives = _group.receives[0], _group.receives[1:]
        runtime.run_or_record(receive)


def _answer(name, words):
    compiling = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        with runtime.on_host():
            _call(name.decode(), words[:7])
    except Exception:
        traceback.print_exc(file=sys.stderr)
        return _INTERNAL_ERROR
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(compiling)
    return 0


def install():
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_long))
    runtime.set_callback("sim_nccl", signature, _answer)
