"""The quarantine file: plain text that people edit, and that several ranks append to.

[Cells 16-9f2c41d07a3e]     a dataset's type and fingerprint
4  # slides/0004.png: batch[0] holds NaN or inf [mark 5be0c3a1d9f7]
"""

import fcntl
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lastgood.errors import LastgoodError
from lastgood.records.conclusions import Findings
from lastgood.system.text import printable

Entries = dict[int, set[str]]  # the marks of the samples that each index has stood for
Sections = dict[tuple[str, str], Entries]
UNMARKED = ""

_MAX_BYTES = 64 << 20
_LINE = re.compile(r"^([^#\n]+)(#.*)?", re.MULTILINE)
_MARK = re.compile(r"\[mark ([0-9a-f]{12})\]")
_SECTION = re.compile(r"\[\s*(\S+)\s+(\S+?)\s*\]")


class ListedSample(NamedTuple):
    sample: int
    note: str
    mark: str = UNMARKED

    def __str__(self) -> str:
        return f"{self.sample}  # {printable(self.note)}{self.mark and f' [mark {self.mark}]'}\n"


def blamed(found: Findings, incident_id: str) -> list[ListedSample]:
    """An incident's samples for a quarantine file. One that failed once, for no known reason, stays in."""
    return [
        ListedSample(sample.index, ": ".join(filter(None, (sample.label, f"incident {incident_id}"))), sample.mark)
        for sample in found.samples
        if sample.index is not None and (sample.fails_again is not False or found.made_by)
    ]


def _encoding(data: bytes) -> str:
    return {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2], "utf-8")


def _contents(file: BinaryIO, path: Path) -> bytes:
    if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise LastgoodError(f"the quarantine file {path} is over the limit of {_MAX_BYTES >> 20} MiB")
    return data


def _parse(data: bytes, path: Path) -> tuple[Sections, tuple[str, str] | None]:
    """Parses a quarantine file. Returns its sections, and the dataset whose section comes last."""
    sections: Sections = {}
    current = None
    whole = data.decode(_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    for line in _LINE.finditer(whole):
        text = line[1].strip("\ufeff\x1a").strip()
        if header := _SECTION.fullmatch(text):
            sections.setdefault(current := (header[1], header[2]), {})
        elif current and re.fullmatch(r"[0-9][0-9\s,]*", text) and not re.search(r"[0-9]{19}", text):
            marks = _MARK.findall(line[2] or "")[-1:] or [UNMARKED]
            for index in re.findall(r"[0-9]+", text):
                sections[current].setdefault(int(index), set()).update(marks)
        elif text:
            number = whole.count("\n", 0, line.start()) + 1
            raise LastgoodError(
                f"{path}, line {number}: expected an index under a [dataset fingerprint] line, got {text[:40]!r}"
            )
    return sections, current


def read(path: Path) -> Sections:
    """A file that is not there yet is empty."""
    try:
        with open(path, "rb") as file:
            return _parse(_contents(file, path), path)[0]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise LastgoodError(f"cannot read the quarantine file {path}: {error.strerror}") from None


def entry(dataset: tuple[str, str], lines: Iterable[ListedSample]) -> str:
    return f"[{' '.join(dataset)}]\n" + "".join(map(str, lines))


def add(path: Path, dataset: tuple[str, str], lines: Iterable[ListedSample]) -> None:
    """Appends the samples that are not in it yet, and leaves the rest of the file as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab+", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        data = _contents(file, path)
        (sections, last), encoding = _parse(data, path), _encoding(data)
        known = sections.get(dataset, {})
        if new := [line for line in lines if line.mark not in known.get(line.sample, ())]:
            text = entry(dataset, new).partition("\n")[2] if last == dataset else entry(dataset, new)
            text = text if not data or data.decode(encoding, errors="replace").endswith("\n") else f"\n{text}"
            half_character = b"" if encoding == "utf-8" else bytes(len(data) % 2)
            rest = half_character + text.encode(encoding, errors="replace")
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(len(data))  # a cut line would name another sample, or stop the next run
                raise
