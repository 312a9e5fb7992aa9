"""The lines that lastgood writes from inside a rank."""

import contextlib
import sys

from lastgood.system.text import printable

_MAX_PER_TOPIC = 100
_warned: dict[str, set[object]] = {}


def write_line(*lines: str) -> None:
    stream = sys.__stderr__ if sys.stderr is sys.stdout else sys.stderr  # the script's stdout must stay as it is
    with contextlib.suppress(OSError, ValueError):  # a closed stderr is no reason to end a run
        if stream:
            stream.write("lastgood: " + "".join(f"{printable(line)}\n" for line in lines))


def warn_once(topic: str, message: str, about: object = None, *, keeps_lines: bool = False) -> None:
    """Warns once for each topic and subject. A flood on one topic silences no other."""
    subjects = _warned.setdefault(topic, set())
    if about not in subjects and len(subjects) < _MAX_PER_TOPIC:
        subjects.add(about)
        write_line(*(message.splitlines() if keeps_lines else [message]))
