"""Notes what a rank or a loader worker is fetching, before it does so. A fetch that hangs leaves no other trace."""

import contextlib
import faulthandler
import os
from pathlib import Path
from typing import Any

from lastgood.batches.sources import plain_indices
from lastgood.spool import layout
from lastgood.spool.packing import pack
from lastgood.spool.ring import RingWriter


def write(ring: RingWriter, note: dict[str, Any], indices: Any) -> None:
    """Writes a FetchNote. The indices give way if they are too many."""
    if not ring.put(ring.last + 1, pack({**note, "indices": plain_indices(indices)})):
        ring.append(pack(note))


def open_for_worker(spool: str) -> RingWriter | None:
    """Also lets the relay ask for this worker's stack. None if the spool has no room."""
    folder = Path(spool, layout.WORKERS, str(os.getpid()))
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True)
        stack = os.open(folder / layout.STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(layout.STACK_SIGNAL, stack, all_threads=False)
        return RingWriter(folder, "fetching")
    return None


def forget_ended_workers(spool: Path) -> None:
    for folder in spool.glob(f"{layout.WORKERS}/*"):
        if not os.path.exists(f"/proc/{folder.name}"):
            with contextlib.suppress(OSError):
                for file in folder.iterdir():
                    file.unlink()
                folder.rmdir()
