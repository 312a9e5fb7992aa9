"""Which thread is watched. One trains at a time as far as lastgood knows; any thread may fetch batches for it."""

import threading

from lastgood.batches.sources import Pass
from lastgood.intercept.boundary import boundary
from lastgood.system.warnings import warn_once
from lastgood.tensors.torch_private import is_in_backward, never_compile


class _ThisThread(threading.local):
    opening: Pass | None = None  # the pass whose iterator is being made
    thread: threading.Thread | None = None  # once it has been watched
    trains_unwatched = False


class _Watched:
    thread: threading.Thread | None = None
    has_trained = False
    busy = False  # in a forward or backward pass: only the calls that the script makes itself count
    in_backward = False


this_thread = _ThisThread()
watched = _Watched()


@never_compile
def is_watched_thread(trains: bool = False) -> bool:
    if watched.thread is not None and this_thread.thread is watched.thread and (watched.has_trained or not trains):
        return True
    # In a backward pass it is one of autograd's own threads, which checkpointing and hooks run on.
    return not is_in_backward() and bool(boundary.run(_choose, trains))


def _choose(trains: bool) -> bool:
    """Chooses the watched thread: the first to run a model. Until that trains, the main one or a trainer may."""
    before, current = watched.thread, threading.current_thread()
    has_claim = not watched.has_trained and not watched.busy and (trains or current is threading.main_thread())
    if before is None or before is current or has_claim or not before.is_alive():
        watched.thread = this_thread.thread = current
        watched.has_trained, this_thread.trains_unwatched = trains, False
        if before not in (None, current):
            boundary.tracker.end_step("loader")
    elif trains and not this_thread.trains_unwatched:
        this_thread.trains_unwatched = True
        warn_once("threads", f"several threads train at once, and only {before.name} is watched")
        boundary.tracker.other_thread_trains()
    return watched.thread is current


def may_be_watched() -> bool:
    return watched.thread in (None, this_thread.thread) or threading.current_thread() is threading.main_thread()


def forget_threads() -> None:
    """Starts afresh in a forked child, which has only the thread that forked."""
    watched.thread, this_thread.trains_unwatched = None, False
    watched.has_trained = watched.busy = watched.in_backward = False
