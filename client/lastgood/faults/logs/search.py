"""Collects the few places in a log that matter, in time linear in its size.

Nothing here works line by line. Each block is normalized and searched at the speed of `bytes.find`,
and Python sees only the first matches of each pattern, so a flood of them costs no more than silence.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from lastgood.faults import error_texts
from lastgood.faults.logs.passage import Passage
from lastgood.faults.matching import normalize, original_offset, template_pattern
from lastgood.faults.table import OPS

BEFORE = 8 << 10  # Room for a worker's traceback.
AFTER = 2 << 10
_MATCHES_PER_PATTERN = 48
_ERROR = b"Error:"
_TROUBLE = (b"error", b"traceback", b"exception", b"fail", b"fatal", b"killed", b"abort", b"interrupt", b"exit")
# Each anchor costs a pass over the log, so texts share one where they can. These must be rare in healthy logs.
_SHARED_ANCHORS = (
    b"device-sideassert",
    b"ErrorAssert",
    b"ssertion",
    b"outofmemory",
    _ERROR,
    b"_STATUS_",
    b"uncorrectable",
    b"anillegal",
    b"launchfailure",
    b"DefaultCPUAllocator",
    b"operationtocomplete",
    b"nabletofinda",
    b"Connection",
    b"sharedmemory",
    b"killevent",
    b"dumpsignal",
)


@dataclass(frozen=True)
class Pattern:
    """Looks for `anchor`, and in a block that has it, for `regex`.

    The passage starts at the regex's first group, if it has one.
    """

    anchor: bytes
    regex: re.Pattern[bytes]

    def offsets(self, text: bytes, start: int, end: int) -> Iterator[int]:
        for match in self.regex.finditer(text, start):
            if match.start() >= end:
                return
            yield match.start(1 if self.regex.groups else 0)


def _literals(*texts: str, beside: str | None = None) -> tuple[Pattern, ...]:
    def anchor_of(text: bytes) -> bytes:
        return normalize(beside) if beside else next((anchor for anchor in _SHARED_ANCHORS if anchor in text), text)

    return tuple(Pattern(anchor_of(text), re.compile(re.escape(text))) for text in map(normalize, texts))


_CPU_ERRORS = b"|".join(dict.fromkeys(template_pattern(text) for op in OPS for text in op.cpu_errors))

# The last of these also finds damaged lines, but the host's asserts can use up its matches.
ASSERT_LINE = (
    Pattern(b"ssertion", re.compile(rb"thread:\[\d{1,5},\d{1,5},\d{1,5}\]:?(Assertion)")),
    Pattern(b"ssertion", re.compile(rb"Device-side(assertion)(?!swere|tracking|s\.)")),
    Pattern(b"ssertion", re.compile(rb"Assertion(?!Error)")),
)
CPU_ERROR = (Pattern(_ERROR, re.compile(rb"Error:(?:(?<=RuntimeError:)|(?<=IndexError:))(?:%b)" % _CPU_ERRORS)),)
KNOWN_ERROR = {known: _literals(*known.texts, beside=known.anchor) for known in error_texts.IN_LOGS}
XID = (Pattern(b"NVRM:Xid", re.compile(rb"NVRM:Xid")),)
TASK_SIGNAL = (
    Pattern(b"rror:", re.compile(rb"srun:error:[\w.-]{1,80}:task\d{1,7}:(?:Killed|Segmentationfault|Buserror)")),
)
# How other launchers and the shell tell of a signal. The first group, if any, is where the passage starts.
LAUNCHER_SIGNAL = (
    Pattern(b"returncode=-", re.compile(rb"exitswithreturncode=-\d")),
    Pattern(b"SIG", re.compile(rb"diedwith<Signals\.SIG|terminatedwithsignalSIG")),
    Pattern(b"onsignal", re.compile(rb"exitedonsignal\d")),
    Pattern(b"code", re.compile(rb"(?:exit|with)code[:=]?(?:1(?:3[2-79])|-(?:[46-9]|11))(?!\d)")),
    Pattern(b":line", re.compile(rb":line\d{1,6}:\d{1,8}(?:Killed|Segmentationfault|Buserror|Aborted)")),
    Pattern(b"(coredumped)", re.compile(rb"(?:Segmentationfault|Buserror|Aborted|Illegalinstruction)\(coredumped\)")),
)
PEER_LOST = _literals("Connection closed by", "Connection reset by peer", "remote process exited")
TOLD_OF_TIMEOUT = _literals("dump signal due to a collective timeout", "Observed flight recorder dump signal")
ROOT_CAUSE = _literals("Root Cause (first observed failure)")
SUMMARY_ENTRY = (Pattern(b"(local_rank:", re.compile(rb"rank:\d{1,7}\(local_rank:")),)
ASYNCHRONOUS = _literals("errors might be asynchronously reported", "For debugging consider passing")
LATER_HINTS = _literals("to enable device-side assertions", "Device-side assertions were explicitly omitted")

_GROUPS = (
    *(ASSERT_LINE, CPU_ERROR, PEER_LOST, TOLD_OF_TIMEOUT, ROOT_CAUSE, SUMMARY_ENTRY),
    *(ASYNCHRONOUS, LATER_HINTS, XID, TASK_SIGNAL, LAUNCHER_SIGNAL),
)
_PATTERNS = tuple(dict.fromkeys(chain(*_GROUPS, *KNOWN_ERROR.values())))


@dataclass
class LogMatches:
    """The first passages of each pattern, and the last stretch of the log that names an exception."""

    passages: dict[Pattern, tuple[Passage, ...]] = field(default_factory=dict)
    last_errors: bytes = b""
    last_trouble: Passage | None = None  # the last line with any word for a failure
    position: int = 0

    def found(self, patterns: tuple[Pattern, ...]) -> list[Passage]:
        by_position = {passage.position: passage for pattern in patterns for passage in self.passages.get(pattern, ())}
        return [by_position[position] for position in sorted(by_position)]

    def copy(self) -> "LogMatches":
        return LogMatches(dict(self.passages), self.last_errors, self.last_trouble, self.position)

    def search(self, before: bytes, block: bytes, after: bytes) -> None:
        """Notes the matches that begin in `block`. Its neighbours are there for the text around them."""
        parts = normalize(before), normalize(block), normalize(after)
        text, start, end = b"".join(parts), len(parts[0]), len(parts[0]) + len(parts[1])
        window = before + block + after
        present = {_ERROR: _ERROR in text}
        for pattern in _PATTERNS:
            kept = self.passages.get(pattern, ())
            if len(kept) == _MATCHES_PER_PATTERN:
                continue
            if pattern.anchor not in present:
                present[pattern.anchor] = pattern.anchor in text
            if present[pattern.anchor]:
                for offset in islice(pattern.offsets(text, start, end), _MATCHES_PER_PATTERN - len(kept)):
                    kept += (passage_at(window, original_offset(window, offset), self.position + offset - start),)
                self.passages[pattern] = kept
        if (last := max(block.rfind(_ERROR) if present[_ERROR] else -1, block.rfind(b"Exception: "))) >= 0:
            last += len(before)
            self.last_errors = window[max(last - 4 * BEFORE, 0) : last + AFTER]
        elif not self.last_errors and (last := max(map(block.lower().rfind, _TROUBLE))) >= 0:
            self.last_trouble = passage_at(window, len(before) + last, self.position)
        self.position += end - start


def passage_at(data: bytes, offset: int, position: int) -> Passage:
    before, after = data[max(offset - BEFORE, 0) : offset], data[offset : offset + AFTER]
    return Passage(position, before.decode(errors="replace"), after.decode(errors="replace"))
