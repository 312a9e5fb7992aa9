"""Makes text from logs, datasets and exceptions safe to show on a terminal."""

import re
from collections.abc import Sequence

# Control characters, line and paragraph separators, the marks that reorder text, and lone
# surrogates, which no encoding can write. Joiners stay: Persian and emoji need them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns text as one line, with control, escape and bidi characters shown as Python escapes."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)


def job_label(name: str) -> str:
    """A job's name as it stands in metrics, incidents and the archive's file names."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip("-")[:64] or "unnamed"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"


def some(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first items of a list, and how many are left out."""
    return separator.join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def size_text(size: float) -> str:
    power = min(4, max(0, int(abs(size)).bit_length() - 1) // 10)
    value = size / 1024**power
    return f"{value:.{0 if power == 0 or value >= 10 else 1}f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    unit, name = (3600, "hour") if seconds >= 7200 else (60, "minute") if seconds >= 120 else (1, "second")
    return plural(max(1, round(seconds / unit)), name)
