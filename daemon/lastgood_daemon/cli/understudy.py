"""A shell beside the job, in its process group. It is not Python, so `pkill python` and `pkill lastgood` miss it.

It reports each signal that reaches it: those went to the whole group, so the job has them already.
And once `lastgood run` is gone, it copies the job's output, which would otherwise meet a broken pipe.
"""

import contextlib
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Sequence

_GROUP_SIGNAL_SECONDS = 0.25
_START_SECONDS = 5
_SCRIPT = """exec 3<&1
for n in {numbers}; do trap "again=1; echo $n >&0" $n; done
echo 0 >&0
again=1; while [ -n "$again" ]; do again=; read -r _; done
trap '' {numbers}
exec cat <&3 >&2 2>/dev/null"""


class Understudy:
    def __init__(self, output: int | None, signals: Sequence[int]) -> None:
        self._heard: Counter[int] = Counter()
        self._line, other_end = socket.socketpair()
        with other_end:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT.format(numbers=" ".join(str(int(number)) for number in signals))],
                stdin=other_end.fileno(),
                stdout=subprocess.DEVNULL if output is None else output,
            )
        self.heard(0, _START_SECONDS)

    def heard(self, number: int, seconds: float = _GROUP_SIGNAL_SECONDS) -> bool:
        """Whether it got this signal too. Each one counts once."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(OSError):
            while not self._heard[number]:
                self._line.settimeout(max(0.001, deadline - time.monotonic()))
                if not (news := self._line.recv(4096)):
                    break
                self._heard.update(map(int, news.split()))
        found = self._heard[number] > 0
        self._heard[number] -= found
        return found

    def take_over(self) -> None:
        self._line.close()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self._line.close()
