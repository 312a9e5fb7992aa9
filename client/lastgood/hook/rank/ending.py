"""Leaves word in the spool of how the rank ends. The evidence does not depend on any of it."""

import ctypes
import faulthandler
import os
import signal
import time
from pathlib import Path

from lastgood.records.captures import ErrorReport
from lastgood.records.spool import EndingNotes
from lastgood.spool import layout
from lastgood.system import documents

_TERMINATING = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def _create_files(spool: Path) -> list[int]:
    """Returns where the signal handlers write: a fatal signal, a termination, and the stack on request."""
    for name, size in layout.RESERVED_BYTES.items():
        (spool / name).write_bytes(b" " * size)
    reserved = [os.open(spool / name, os.O_WRONLY) for name in (layout.FATAL_SIGNAL, layout.TERMINATED)]
    return [*reserved, os.open(spool / layout.STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)]


class EndingWriter:
    def __init__(self, spool: Path) -> None:
        self._path = spool / layout.ENDING
        self.error: ErrorReport | None = None
        self._time: float | None = None
        self._exited = False
        self._files = _create_files(spool)
        fatal, terminated, stack = self._files
        # These handlers are written in C, so they run even while the main thread is stuck in a collective.
        self._has_handler = not faulthandler.is_enabled()
        self._signals = [number for number in _TERMINATING if signal.getsignal(number) == signal.SIG_DFL]
        if self._has_handler:
            faulthandler.enable(fatal, all_threads=False)
        for number in self._signals:
            faulthandler.register(number, terminated, all_threads=False, chain=True)
        # faulthandler puts the earlier action back as Python exits, and the default one would kill the rank.
        ctypes.CDLL(None).signal(layout.STACK_SIGNAL, ctypes.c_void_p(signal.SIG_IGN))
        faulthandler.register(layout.STACK_SIGNAL, stack, all_threads=False)

    def close(self) -> None:
        if self._has_handler:
            faulthandler.disable()
        for number in (*self._signals, layout.STACK_SIGNAL):
            if signal.getsignal(number) == signal.SIG_DFL:  # else the script has since put its own there
                faulthandler.unregister(number)
        while self._files:
            os.close(self._files.pop())

    def restore(self) -> None:
        """Makes the files again, under the descriptors that the handlers have."""
        for new, descriptor in zip(_create_files(self._path.parent), self._files, strict=True):
            os.dup2(new, descriptor, inheritable=False)
            os.close(new)

    def forked(self) -> None:
        """A child keeps the handlers, but its fate is not the rank's."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in self._files:
            os.dup2(nowhere, descriptor, inheritable=False)
        os.close(nowhere)

    def note(self, error: ErrorReport | None = None, *, exited: bool = False) -> None:
        self.error, self._time = error or self.error, self._time or time.time()
        self._exited |= exited
        words = EndingNotes(error=self.error, exited=self._exited, time=self._time)
        with open(self._path, "r+b", buffering=0) as file:
            file.write(documents.encode(words).encode().ljust(os.fstat(file.fileno()).st_size))  # over a longer note
