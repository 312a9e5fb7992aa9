"""Finds out what a stalled rank is fetching, and where its loader or that loader's worker stands."""

import contextlib
from dataclasses import replace

import psutil

from lastgood.records.positions import Fetching
from lastgood.records.spool import FetchNote
from lastgood.relay import positions
from lastgood.relay.stall import read_stack
from lastgood.spool import layout
from lastgood.spool.reader import SpoolReader
from lastgood.spool.ring import RingReader

_IN_RANK, _IN_WORKER = "/lastgood/batches/refetch.py", "/lastgood/intercept/loaders/workers.py"


def _is_in(stack: str, file: str, function: str) -> bool:
    return any(file in line and line.endswith(f" in {function}") for line in stack.splitlines())


def find(reader: SpoolReader, pid: int, stack: str) -> tuple[Fetching, FetchNote] | None:
    """None unless the rank's stack is inside a loader."""
    note = reader.fetching.record(reader.fetching.newest())
    if note is None or not _is_in(stack, _IN_RANK, "load"):
        return None
    stuck = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True) if note.workers else ():
            folder = reader.folder / layout.WORKERS / str(child.pid)
            ring = RingReader(folder, "fetching", FetchNote)
            if (its := ring.record(ring.newest())) and its.record.source == note.record.source:
                with contextlib.suppress(OSError):
                    if _is_in(its_stack := read_stack(child, folder), _IN_WORKER, "fetch"):
                        stuck.append((its, its_stack))
    if not stuck:
        return Fetching(place=None if note.workers else positions.place_in(stack)), note
    its, its_stack = min(stuck, key=lambda pair: pair[0].worker != note.position % note.workers)  # they take turns
    return Fetching(worker=its.worker, place=positions.place_in(its_stack)), replace(note, indices=its.indices)
