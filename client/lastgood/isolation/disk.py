"""Keeps a command from filling a disk: it may take half of the room that was free as it started."""

import os
import resource


def _free(folder: str) -> tuple[int, int]:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize, status.f_favail


class DiskShare:
    def __init__(self, scratch: str, exchange: str) -> None:
        self._at_start = {folder: _free(folder) for folder in (scratch, exchange)}
        self._largest_file = self._at_start[scratch][0] // 2

    def limit_file_size(self) -> None:
        """Call in the command's process. One `fallocate` could take all the room between two looks."""
        present = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if self._largest_file and (present == resource.RLIM_INFINITY or present > self._largest_file):
            resource.setrlimit(resource.RLIMIT_FSIZE, (self._largest_file, self._largest_file))

    def is_used_up(self) -> bool:
        """Whether half of the free bytes or files are gone. Others' writes count too: somebody wants the room."""
        pairs = (zip(_free(folder), before, strict=True) for folder, before in self._at_start.items())
        return any(now < before // 2 for pair in pairs for now, before in pair)
