"""The JSON beside a bundle's batches and weights."""

from dataclasses import dataclass, field
from typing import Any

from lastgood.records.codec import omitted, verbatim

Indices = list[int] | int | None  # a sampler's output; None for a stream, and for keys that are no integers


def as_list(indices: Indices) -> list[int]:
    return [indices] if isinstance(indices, int) else indices or []


@dataclass(kw_only=True)
class TensorEntry:
    name: str
    dtype: str | None = omitted()
    shape: list[int] | None = omitted()
    numpy: bool = omitted(False)
    requires_grad: bool = omitted(False)
    device: str | None = omitted()
    left_out: str | None = omitted()  # why


@dataclass(kw_only=True)
class BatchHeader:
    tensors: list[TensorEntry]
    indices: Indices = None
    structure: Any = verbatim()  # scalars stand for themselves, and {kind: content} for everything else
    plain: bool | None = omitted()  # the structure alone can rebuild the batch
    lacks: str | None = omitted()
    masked: bool = omitted(False)  # some of its text was overwritten, to hide a secret


@dataclass(kw_only=True)
class StageInputs:
    tensors: list[TensorEntry]


@dataclass(kw_only=True)
class WeightEntry:
    name: str
    alias: str | None  # its place in an optimizer
    buffer: bool
    dtype: str
    shape: list[int]
    offset: int = 0
    size: int = 0


@dataclass(kw_only=True)
class WeightsHeader:
    tensors: list[WeightEntry]


@dataclass(kw_only=True)
class ShardsHeader(WeightsHeader):
    """One rank's part of a sharded model. `tensors` are those that it holds whole, such as buffers."""

    shards: list[WeightEntry] = field(default_factory=list)
    rank: int
    ranks: list[int]  # whose shards it gathers
    updates: int  # since the rank started
    first_step: int  # that ran on these weights
    time: float


@dataclass(kw_only=True)
class OptimizerHeader:
    """An optimizer's `state_dict`, in parts like a batch's `structure`."""

    number: int
    kind: str
    groups: list[Any]
    state: dict[str, Any]


@dataclass(kw_only=True)
class OptimizersHeader:
    optimizers: list[OptimizerHeader]
    tensors: list[WeightEntry]
