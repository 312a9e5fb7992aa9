"""Runs a job as if lastgood were not there: same stdin, terminal, signals and exit status. It only reads stderr."""

import contextlib
import fcntl
import os
import resource
import select
import signal
import subprocess
import termios
import threading
import time
from collections import deque
from collections.abc import Callable

from lastgood_daemon.supervisor.standby_shell import StandbyShell

CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*CANCELLING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_DRAIN_SECONDS = 0.5


def _output_channel() -> tuple[int, int]:
    """A pipe, or on a terminal a pseudo-terminal of its size. Else progress bars would turn into log lines."""
    if not os.isatty(2):
        return os.pipe()
    reader, writer = os.openpty()
    modes = termios.tcgetattr(writer)
    modes[1] &= ~termios.OPOST  # the real terminal translates newlines
    termios.tcsetattr(writer, termios.TCSANOW, modes)
    _copy_size(reader)
    return reader, writer


def _copy_size(terminal: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))


def _write_all(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(2, data) :]
        except BlockingIOError:
            select.select([], [2], [])


def _shares_stdout() -> bool:
    try:
        return os.path.samestat(os.fstat(1), os.fstat(2))
    except OSError:
        return False


class Job:
    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        """Starts the command. Raises OSError if it cannot."""
        self.signals: list[int] = []
        self.terminated_at: float | None = None  # when the first SIGTERM came, on the monotonic clock
        self.ends_in_newline = True
        self._unforwarded: deque[tuple[int, float]] = deque()
        self._reader, writer = _output_channel()
        self._reading = True
        self._drain = 1 << 17  # what the channel can still hold when the job ends
        self._stop_at: float | None = None
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the job inherits
                signal.signal(number, self._note_signal)
        signal.signal(signal.SIGWINCH, lambda *_: _copy_size(self._reader))
        try:
            self._shell = self._start_shell()
            # One channel for both keeps their order.
            stdout = writer if _shares_stdout() else None
            self._process = subprocess.Popen(command, env=variables, stdout=stdout, stderr=writer, close_fds=False)
        finally:
            os.close(writer)

    def _note_signal(self, number: int, _frame: object) -> None:
        self.signals.append(number)
        if number == signal.SIGTERM and self.terminated_at is None:
            self.terminated_at = time.monotonic()
        self._unforwarded.append((number, time.monotonic()))

    def _start_shell(self) -> StandbyShell | None:
        try:
            return StandbyShell(self._reader if self._reading else None, _FORWARDED)
        except OSError:  # an image with no shell: a signal to the whole group then arrives twice
            return None

    @property
    def cancelled(self) -> bool:
        return any(number in CANCELLING for number in (*self.signals, -(self._process.returncode or 0)))

    def _copy_output(self, on_output: Callable[[bytes], None]) -> None:
        while self._stop_at is None or time.monotonic() < self._stop_at or self._drain > 0:
            if not select.select([self._reader], [], [], 0.05)[0]:
                if self._stop_at is not None:
                    return
                continue
            try:
                data = os.read(self._reader, 1 << 16)
                _write_all(data)
            except OSError:
                data = b""
            if not data:
                self._reading = False
                return
            self._drain -= len(data) if self._stop_at else 0
            self.ends_in_newline = data.endswith(b"\n")
            on_output(data)

    def _forward_signals(self) -> None:
        if self._shell:
            self._shell.listen()
        while self._unforwarded:
            number, moment = self._unforwarded.popleft()
            if not (self._shell and self._shell.heard(number, moment) and self._shares_group()):
                self._process.send_signal(number)

    def _shares_group(self) -> bool:
        """Whether the job is in our process group. `timeout` and some shells move to one of their own."""
        try:
            return os.getpgid(self._process.pid) == os.getpgrp()
        except OSError:
            return True

    def _close_output(self) -> None:
        """Closes the job's stderr. If nobody reads ours, the job must find its own broken as well."""
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        os.close(self._reader)
        if old := self._shell:
            self._shell = self._start_shell()
            old.dismiss()

    def wait(self, on_output: Callable[[bytes], None], on_idle: Callable[[], None]) -> int:
        """Returns the exit status, negative for a signal."""
        copier = threading.Thread(target=self._copy_output, args=(on_output,), daemon=True)
        copier.start()
        looked, closed = time.monotonic(), False
        while self._process.poll() is None:
            time.sleep(0.02)
            self._forward_signals()
            if not self._reading and not closed and self._process.poll() is None:
                closed = True
                self._close_output()
            if time.monotonic() - looked > 1:
                looked = time.monotonic()
                on_idle()
        self._stop_at = time.monotonic() + _DRAIN_SECONDS
        copier.join()
        if self._shell and self._reading:
            self._shell.take_over()  # the command has left processes behind that may still write
        elif self._shell:
            self._shell.dismiss()
        return self._process.returncode


def exit_like(status: int) -> int:
    """Dies of the job's signal, so that the caller sees what it would have seen."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status
