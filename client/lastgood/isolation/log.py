"""Copies a command's output to a file of bounded size."""

import contextlib
import os

MAX_BYTES = 4 << 20


class BoundedLog:
    """The command writes to the pipe `inlet`. When the file is full, its older half is dropped."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "w+b", buffering=0)  # noqa: SIM115
        self.outlet, self.inlet = os.pipe()
        os.set_blocking(self.outlet, False)

    def pump(self) -> bool:
        """Copies some of what is waiting. Returns whether there was any."""
        try:
            data = os.read(self.outlet, 1 << 16)
        except BlockingIOError:
            return False
        with contextlib.suppress(OSError):  # a full disk costs the log, not the replay
            if self._file.tell() + len(data) > MAX_BYTES:
                self._file.seek(-MAX_BYTES // 2, os.SEEK_END)
                data = b"[earlier output dropped]\n" + self._file.read() + data
                self._file.seek(0)
                self._file.truncate()
            self._file.write(data)
        return bool(data)

    def drain(self) -> None:
        while self.pump():
            pass

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()

    def close(self) -> None:
        os.close(self.inlet)
        self.drain()
        os.close(self.outlet)
        self._file.close()
