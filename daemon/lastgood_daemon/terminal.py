"""What lastgood's own processes print: messages, logs, progress and tables."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Sequence

from lastgood.system.text import printable

_LOG_SECONDS = 10

_last_lines = ""


def complete(text: str) -> None:
    """Writes a text whose first lines may have been written already, so that they show once."""
    if not text.startswith(_last_lines):
        write(text)
    elif os.isatty(2):
        write("\x1b[A\r\x1b[K" * _last_lines.count("\n") + text)
    else:
        write(text.removeprefix(_last_lines))


def write(text: str) -> None:
    global _last_lines
    _last_lines = text if text.endswith("\n") else _last_lines
    with contextlib.suppress(OSError):  # the terminal is gone
        print(text, end="", file=sys.stderr, flush=True)


def say(message: str) -> None:
    write(f"lastgood: {printable(message)}\n")


def start_logging(level: str) -> None:
    """Sets up logging, once in each process. Other libraries log only their warnings."""
    import logging  # only now: `lastgood run` starts its job first

    logging.basicConfig(format="lastgood: %(message)s")
    logging.getLogger("lastgood_daemon").setLevel(level)


def _cell(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else printable(text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def screen_size(descriptor: int = 2) -> tuple[int, int | None]:
    try:
        columns, lines = os.get_terminal_size(descriptor)
    except OSError:
        return 10_000, None
    return columns or 80, lines or 24


class ProgressLine:
    """Shows progress on stderr: one line that rewrites itself on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._shown = ""
        self._logged = time.monotonic()
        self._on_terminal = os.isatty(2)

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_error: object) -> None:
        self.clear()

    def clear(self) -> None:
        """Makes way for a line that stays."""
        if self._shown and self._on_terminal:
            write("\r\x1b[K")
        self._shown, self._logged = "", time.monotonic()

    def __call__(self, message: str) -> None:
        if not message or message == self._shown:
            return
        self._shown, line = message, f"lastgood: {printable(message)}"
        if self._on_terminal:
            write(f"\r{line[: screen_size()[0] - 1]}\x1b[K")
        elif time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            write(line + "\n")
