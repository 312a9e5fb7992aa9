"""A courier's start and end. It prints its first problem, and then exits with 1, or with GAVE_UP."""

import contextlib
import os
import signal
import threading
from typing import NoReturn

from lastgood import settings
from lastgood.errors import LastgoodError
from lastgood.system import locks
from lastgood_daemon.store.outbox import GAVE_UP, outboxes


def _leave(problem: str = "", code: int = 1) -> NoReturn:
    with contextlib.suppress(OSError):
        os.write(1, problem[:1000].encode(errors="replace"))
    os._exit(code if problem else 0)  # a thread may hang in a request


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _deliver(kind: str, ids: tuple[str, ...]) -> list[str]:
    chosen = settings.load()
    (box,) = (box for box in outboxes(chosen) if box.kind == kind)
    if locks.acquire(box.lock) is None:
        return []
    if kind == "archive":
        from lastgood_daemon.courier.archiving import Archiver

        problems = (archiver := Archiver(chosen, box)).run()
        if archiver.given_up:  # the next courier meets the other problems again
            _leave("; ".join(archiver.given_up), GAVE_UP)
        return problems
    from lastgood_daemon.courier.notifying import notify

    return notify(chosen, box, ids)


def main(kind: str, *ids: str) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of the job
    os.umask(0o077)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _leave(next(iter(_deliver(kind, ids)), ""))
    except (LastgoodError, OSError) as error:
        _leave(str(error))
    except Exception as error:  # its text may quote a URL
        _leave(f"--{kind} met an error of lastgood's own: {type(error).__name__}")
