"""`lastgood run` on a real pseudo-terminal."""

import contextlib
import fcntl
import os
import signal
import sys
import termios

import pytest

from tests.faults.training import SCRIPT
from tests.support.jobs import LASTGOOD, line_of

pytestmark = pytest.mark.whole_job


class Terminal:
    def __init__(self, space, *command):
        self.end, inner = os.openpty()
        self.resize(24, 80)
        self.seen = b""
        self.process = space.start(
            *(*LASTGOOD, "run", "--", sys.executable, *command),
            **dict.fromkeys(("stdin", "stdout", "stderr"), inner),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(inner)

    def resize(self, rows, columns):
        fcntl.ioctl(self.end, termios.TIOCSWINSZ, bytes([rows, 0, columns, 0, 0, 0, 0, 0]))

    def read(self, until=None):
        with contextlib.suppress(OSError):  # the last writer has gone
            while until is None or until not in self.seen:
                self.seen += os.read(self.end, 4096)
        return self.seen


def test_progress_bars_input_and_size(space):
    script = """
        import os, sys, time
        print(os.isatty(0), os.isatty(1), os.isatty(2), *os.get_terminal_size(2))
        os.write(2, b"\\r\\x1b[32m 10%\\r 20%")
        print(input().upper())
        while os.get_terminal_size(2).columns == 80:
            time.sleep(0.01)
        print(*os.get_terminal_size(2))
    """
    terminal = Terminal(space, space.write(script))
    terminal.read(until=b"20%")  # with no newline, and while the job waits
    os.write(terminal.end, b"yes\n")
    terminal.resize(30, 100)
    assert terminal.read() == b"True True True 80 24\r\n\r\x1b[32m 10%\r 20%yes\r\nYES\r\n100 30\r\n"
    assert terminal.process.wait() == 0


def test_the_report_comes_last_and_fits_the_screen(space):
    script = space.write(SCRIPT)
    terminal = Terminal(space, script, "bad=7")
    before, headline, rest = terminal.read().decode().rpartition("lastgood: rank 0 failed")
    lines = (headline + rest).splitlines()
    assert terminal.process.wait() == 1
    assert "Target 9 is out of bounds" in before and before.endswith(("\n", "\r\x1b[K"))
    assert "step 7. Reproduced" in lines[0] and f"train.py:{line_of(script)}" in rest
    assert all(line.startswith("  ") for line in lines[1:]) and "lastgood " in lines[-1]
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    space.assert_nothing_left()


@pytest.mark.parametrize("how", ["Ctrl-C", pytest.param("closed", marks=pytest.mark.faults)])
def test_ending_a_job_from_the_terminal_makes_no_incident(space, how):
    script = space.write(SCRIPT.replace('open("paused", "a").write(".")', 'print("paused")'))
    terminal = Terminal(space, script, "pause=5", "workers=1")
    terminal.read(until=b"paused")
    assert len(list(space.spools.iterdir())) == 1
    if how == "Ctrl-C":
        os.write(terminal.end, b"\x03")
        assert b"KeyboardInterrupt" in terminal.read() and b"lastgood:" not in terminal.seen
        assert terminal.process.wait() == -signal.SIGINT
    else:
        os.close(terminal.end)
        assert terminal.process.wait() in (-signal.SIGHUP, 1, 120)  # the last two if a print comes first
    space.assert_nothing_left()
    assert space.ask("list") == []
