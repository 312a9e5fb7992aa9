"""Reads torch's Flight Recorder, which is private. tests/cluster/test_stall.py fails when torch changes it."""

import json
from collections.abc import Iterator
from typing import Any

import torch

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")  # NCCL's, and that of the other back ends


def _batch_of(entry: dict[str, Any]) -> tuple[Any, ...]:
    return entry.get("pg_id"), entry.get("p2p_seq_id")


def _unfinished(entries: list[dict[str, Any]]) -> Iterator[str]:
    """The entries that have not finished.

    NCCL lists each part of a `batch_isend_irecv`, and then the whole under the last part's number. Only the whole is
    ever marked as done.
    """
    named = [(entry["profiling_name"].partition(":")[2].split()[0], entry) for entry in entries]
    parts = {(*_batch_of(entry), entry["op_id"]) for name, entry in named if name in ("send", "recv")}
    wholes = [entry for name, entry in named if name == "coalesced" and (*_batch_of(entry), entry["op_id"]) in parts]
    batches, whole_ids = set(map(_batch_of, wholes)), set(map(id, wholes))
    for name, entry in named:
        is_part = name in ("send", "recv") and _batch_of(entry) in batches
        if not (is_part or entry["retired"] or entry["state"] == "completed"):
            yield "batch_isend_irecv" if id(entry) in whole_ids else name


def pending_collectives() -> list[str] | None:
    """The pending collectives.

    Those that this rank has begun and that have not finished, oldest first. None if the recorder is off. A group's own
    counters cannot tell: they mix the numbers of collectives with those of sends and receives.
    """
    module = torch._C._distributed_c10d
    dumps = [json.loads(getattr(module, name)(True, False)) for name in _DUMPS if hasattr(module, name)]
    if not any(dump.get("pg_status") for dump in dumps):
        return None
    return [name for dump in dumps for name in _unfinished(dump.get("entries", []))]
