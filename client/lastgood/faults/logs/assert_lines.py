"""Reads the line that a failing GPU thread prints."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from lastgood.faults.logs.passage import Passage, undamaged
from lastgood.faults.lookup import known_spelling, ops_by_condition, ops_by_kernel
from lastgood.faults.matching import normalize
from lastgood.faults.op import Op
from lastgood.records.kinds import Family

_REACH = 1200  # Old lines hold a whole C++ signature.
_QUOTES = "`'\u2018\u2019 \t\u00a0"
_LINE_END = re.compile(r"[\r\n]+")
_CONDITION = re.compile(r"[Aa]ssertion(?: ?failed: ?`(.{0,400}?)`:|( ?`[^`]{0,400}` ?|.{0,400}?)failed)")
_THREAD = re.compile(rb"(?:\d,\d{1,5}\]:?|Device-side)\Z")
_DISPLACED_THREAD = re.compile(rb"(?:block|thread):\[\d")
_FILE = re.compile(r"(?<![\w-])([\w-]{1,100}\.(?:cuh?|hip|h|hpp|cpp|cc|c|py)):\d{1,7}:")
_KERNEL = re.compile(
    r" ?(?:void )?(?!block\b|Device-side|unknown)(operator\(\)|[\w:]{0,100}\w)(?:[(<]|: ?(?:block|Dev))"
)


@dataclass(frozen=True)
class AssertLine:
    """One assert in a log. `condition` is None where it was cut off; `known` if the table has the condition."""

    passage: Passage
    condition: str | None
    source_file: str | None
    kernel: str | None
    ops: tuple[Op, ...]
    known: bool
    intact: bool

    @property
    def family(self) -> Family:
        if self.ops and (self.condition or self.ops[0].name != "_assert_async"):
            return self.ops[0].family
        if not self.condition:
            return Family.UNKNOWN_ASSERT
        return Family.INDEX_RANGE if "index out of bounds" in self.condition else Family.OTHER_ASSERT


def read_assert_line(passage: Passage) -> AssertLine | None:
    """Reads a passage that matched at the word "Assertion". Returns None unless a device printed it."""
    tail = undamaged(passage.after[:_REACH])
    match = _CONDITION.match(_LINE_END.sub("", tail))
    condition = (match[1] or match[2] or "").strip(_QUOTES) if match else None
    condition, ops = _recognise(condition, tail)

    # What precedes the end of the last assert belongs to that one.
    head = _LINE_END.sub("", undamaged(passage.before[-_REACH:])).rpartition("failed.")[2]
    files = list(_FILE.finditer(head))
    source_file = files[-1][1] if files else None
    location = head[files[-1].start() :] if files else head[-300:]
    if not (_THREAD.search(normalize(head)) or (match and _DISPLACED_THREAD.search(normalize(location)))):
        # A paste can begin this late in the line, but a host's assert names its source file.
        from_host = source_file is not None and not source_file.endswith((".cu", ".cuh", ".hip"))
        if from_host or not ops:
            return None
    kernel = _KERNEL.match(head, files[-1].end()) if files else None
    by_kernel = ops_by_kernel(location)
    intact = _CONDITION.match(tail) is not None
    if intact and not ops and source_file and not _is_torch_source(head):
        by_kernel = ()  # An extension may name its kernel as torch does.
    return AssertLine(
        passage,
        known_spelling(condition) if condition and ops else condition,
        source_file,
        kernel[1] if kernel else None,
        ops or by_kernel,
        known=bool(ops),
        intact=intact,
    )


def first_cause(lines: Iterable[AssertLine]) -> AssertLine | None:
    """Returns the first line, or a later thread's copy of it where the first is damaged."""
    ordered = sorted(lines, key=lambda line: line.passage.position)
    readable = {line.source_file for line in ordered if line.known}
    for line in ordered:
        if line.known or (line.intact and line.source_file is not None and line.source_file not in readable):
            return line
    return max(ordered, key=lambda line: (bool(line.ops), line.intact), default=None)


def _recognise(condition: str | None, tail: str) -> tuple[str | None, tuple[Op, ...]]:
    if condition and (ops := ops_by_condition(condition)):
        return condition, ops
    # Another writer's output may have landed in the condition: it begins anywhere, and ends a line.
    first, *others = _LINE_END.split(tail)
    ending = next((line for line in others if "failed" in line), "")
    if "failed" not in first:
        for cut in range(min(len(first), 160), len("Assertion") - 1, -1):
            match = _CONDITION.match(first[:cut] + ending) or _CONDITION.match(first[:cut] + "failed")
            mended = (match[1] or match[2] or "").strip(_QUOTES) if match else ""
            if mended and (ops := ops_by_condition(mended)):
                return mended, ops
    return condition, ()


def _is_torch_source(head: str) -> bool:
    return any(part in head for part in ("ATen", "THC", "c10d"))
