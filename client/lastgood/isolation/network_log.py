"""The hosts that the processes of a command without a network have asked for, in a file that they share."""

import contextlib
import os
from pathlib import Path

_MAX_BYTES = 1 << 16


class NetworkLog:
    def __init__(self, exchange: Path) -> None:
        self._connections, self._downloads = exchange / "connections.txt", exchange / "downloads.txt"

    def note(self, host: str, *, is_download: bool) -> None:
        with contextlib.suppress(OSError), open(self._downloads if is_download else self._connections, "ab") as file:
            if file.tell() < _MAX_BYTES:
                file.write(os.fsencode(host[:300]) + b"\n")

    def clear(self) -> None:
        self._connections.unlink(missing_ok=True)
        self._downloads.unlink(missing_ok=True)

    def downloads(self) -> list[str]:
        """The hosts from which the script wanted something, and did not get it."""
        return _hosts_in(self._downloads)

    def connections(self) -> list[str]:
        """The hosts of the downloads, or else those to which something was sent in vain."""
        return self.downloads() or _hosts_in(self._connections)


def _hosts_in(path: Path) -> list[str]:
    return list(dict.fromkeys(os.fsdecode(path.read_bytes()).splitlines())) if path.exists() else []
