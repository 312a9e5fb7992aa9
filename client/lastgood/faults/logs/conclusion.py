"""Decides which of the failures in a log is the cause, and whose it is."""

import re
import signal
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lastgood.faults import error_texts, xids
from lastgood.faults.logs import search
from lastgood.faults.logs.assert_lines import AssertLine, first_cause, read_assert_line
from lastgood.faults.logs.passage import Passage, undamaged
from lastgood.faults.logs.search import LogMatches, passage_at
from lastgood.faults.lookup import ops_by_cpu_error
from lastgood.faults.matching import normalize
from lastgood.records.captures import Abort, Finding
from lastgood.records.kinds import Family
from lastgood.system.processes import FATAL_SIGNALS

_SUMMARY_ENTRY = re.compile(rb"rank:(\d{1,7})\(local_rank:(\d{1,7})\)(?:exitcode:(-?\d{1,3}))?")
_SIGTERM = b"-15"  # How torchrun stops the survivors.
_NOT_A_CAUSE = (
    "ChildFailedError",
    "SignalException",
    "CalledProcessError",
    "ProcessExitedException",
    *error_texts.PEER_LOST,
)
_KILL = re.compile(r"SIGKILL|Killed|(?:signal |-)9\b|code\W*137\b")
_CRASH = re.compile(
    r"SIG(?:SEGV|BUS|ABRT|FPE|ILL)|Segm|Bus error|Aborted|Illegal|(?:signal |-)(?:[4678]|11)\b|\b13[24569]\b"
)
_XID = re.compile(r"Xid \([^)]{1,40}\): (\d{1,4})")
_BARE_EXCEPTION = re.compile(r"^ {2,}\S.*\n([A-Za-z_][\w.]*(?::.*)?)\r?$", re.MULTILINE)
_XID_KINDS = {
    "hardware": "That is a fault of the hardware.",
    "application": "A program causes that, and seldom the hardware.",
    "ambiguous": "That does not say whether the hardware is at fault.",
}
_READ_THE_SOURCE = "Read the condition in the kernel's source, and run with CUDA_LAUNCH_BLOCKING=1 to see its caller."


def conclude(matches: LogMatches) -> Finding:
    was_cancelled = bool(matches.found(search.KNOWN_ERROR[error_texts.CANCELLED]))
    return replace(_cause(matches), aborts=_aborts(matches), was_cancelled=was_cancelled)


def _aborts(matches: LogMatches) -> tuple[Abort, ...]:
    """The watchdog says each thing several times, and not always with its rank."""
    known, found = search.KNOWN_ERROR, []
    signs: dict[Any, tuple[search.Pattern, ...]] = {
        "timeout": (*known[error_texts.TIMEOUT][:1], *search.TOLD_OF_TIMEOUT),
        "lost_peer": known[error_texts.NCCL_LOST_PEER],
        "peer_memory": known[error_texts.PEER_ACCESS],
    }
    for why, patterns in signs.items():
        ranks = {passage.rank for passage in matches.found(patterns)}
        found += [Abort(rank, why) for rank in sorted(filter(lambda rank: rank is not None, ranks), key=str) or ranks]
    return tuple(found)


def _cause(matches: LogMatches) -> Finding:
    lines = (read_assert_line(passage) for passage in matches.found(search.ASSERT_LINE))
    line, xid = first_cause(line for line in lines if line), _gravest_xid(matches)
    if xid and xid.family == Family.HARDWARE:
        return xid
    if line or matches.found(search.KNOWN_ERROR[error_texts.ASSERT]):
        return _device_assert(matches, line)
    for known in error_texts.KNOWN_ERRORS:
        # A program can survive running out of memory, but seldom an op's error or a device's.
        if known is error_texts.ALLOCATOR_MEMORY and (twin := _cpu_twin(matches)):
            return twin
        is_echo = known in (error_texts.PEER_ACCESS, error_texts.TIMEOUT)
        if is_echo and (killed := _first_known(matches, error_texts.ENDS_FROM_OUTSIDE)):
            return killed
        if known is error_texts.SOME_MEMORY and (killed := _first_known(matches, [error_texts.HOST_MEMORY])):
            return killed
        if found := _first_known(matches, [known]):
            return found
    error, signalled = _first_real_error(matches), _signalled(matches)
    if by_scheduler := _first_known(matches, [error_texts.SCHEDULER]):
        return by_scheduler
    lost = _first_known(matches, [error_texts.NCCL_LOST_PEER])
    if lost and not error and (not signalled or "SIGABRT" in str(signalled.error)):
        return replace(lost, rank=None, process=None)  # it names a victim
    if signalled and not (error and "SIGABRT" in str(signalled.error)):  # a library may abort because of the error
        return signalled
    if not error and (told := _told_signal(matches)) and not matches.found(search.KNOWN_ERROR[error_texts.CANCELLED]):
        return told
    if error is None:
        return _first_known(matches, error_texts.WEAK_SIGNS) or xid or _ordinary(matches, None)
    said = normalize(error.message + error.after[:600].partition("Traceback")[0])
    signs = [known for known in error_texts.WEAK_SIGNS[:-1] if any(normalize(text) in said for text in known.texts)]
    return _from_known_error(matches, signs[0], [error]) if signs else _ordinary(matches, error)


def _first_known(matches: LogMatches, kinds: Iterable[error_texts.KnownError]) -> Finding | None:
    found = ((known, matches.found(search.KNOWN_ERROR[known])) for known in kinds)
    return next((_from_known_error(matches, known, passages) for known, passages in found if passages), None)


def _gravest_xid(matches: LogMatches) -> Finding | None:
    """The gravest Xid in the kernel's log, which names no rank."""
    lines = ((_XID.search(passage.message), passage) for passage in matches.found(search.XID))
    coded = [(*xids.classify(int(match[1]), passage.message), match[1], passage) for match, passage in lines if match]
    if not coded:
        return None
    kind, meaning, code, passage = max(coded, key=lambda xid: xids.XID_KINDS.index(xid[0]))
    found = Finding(error=passage.message, meaning=f"The driver logged Xid {code}: {meaning}. {_XID_KINDS[kind]}")
    if kind == "hardware":
        return replace(found, family=Family.HARDWARE, check="Move the job off this GPU, and have it checked.")
    return replace(found, family=Family.DEVICE_ERROR, check="Look in the job's own log for an error at that time.")


def _signalled(matches: LogMatches) -> Finding | None:
    """A rank's death by a signal, as torchrun or srun tells it."""
    for entry in map(_summary_entry, matches.found(search.ROOT_CAUSE)):
        if entry and (number := -int(entry[3] or 0)) in (signal.SIGKILL, *FATAL_SIGNALS):
            return _death(number == signal.SIGKILL, f"it died of {signal.Signals(number).name}", int(entry[1]), None)
    for passage in matches.found(search.TASK_SIGNAL):
        if task := re.search(r"task (\d{1,7}): (\w+)", passage.message):
            return _death(task[2] == "Killed", passage.message, None, f"srun task {task[1]}")
    return None


def _told_signal(matches: LogMatches) -> Finding | None:
    """A death by a signal, as another launcher or a shell tells it. They also kill the survivors of any error."""
    for passage in matches.found(search.LAUNCHER_SIGNAL):
        if (is_killed := _KILL.search(told := passage.after[:60].partition("\n")[0])) or _CRASH.search(told):
            return _death(bool(is_killed), passage.message_with_end, None, passage.process)
    return None


def _death(is_killed: bool, error: str, rank: int | None, process: str | None) -> Finding:
    family = Family.KILLED if is_killed else Family.CRASH
    check = error_texts.WORKER_KILLED.check if is_killed else "Run it with PYTHONFAULTHANDLER=1 to see the Python line."
    return Finding(family=family, rank=rank, process=process, error=error, meaning=family.meaning, check=check)


def _device_assert(matches: LogMatches, line: AssertLine | None) -> Finding:
    errors = matches.found(search.KNOWN_ERROR[error_texts.ASSERT])
    library_errors = matches.found(search.KNOWN_ERROR[error_texts.LIBRARY_ERROR])
    family = line.family if line else Family.UNKNOWN_ASSERT
    process = line.passage.process if line else None
    witnesses = errors + library_errors
    if process:  # Several ranks can assert at once: prefer the one that printed the line.
        witnesses.sort(key=lambda passage: passage.process != process)
    rank, process = _culprit(matches, witnesses, process)
    ops = line.ops if line else ()
    unknown = family == Family.UNKNOWN_ASSERT
    return Finding(
        is_assert=True,
        family=family,
        rank=rank,
        process=process,
        condition=(line.condition or None) if line else None,
        kernel=line.kernel if line else None,
        source_file=line.source_file if line else None,
        ops=tuple(op.name for op in ops),
        error=witnesses[0].message if witnesses else None,
        traceback_trusted=False if library_errors and not errors else _blocking(matches, errors),
        meaning=ops[0].meaning if ops else family.meaning,
        check=ops[0].check if ops else error_texts.ASSERT.check if unknown else _READ_THE_SOURCE,
    )


def _cpu_twin(matches: LogMatches) -> Finding | None:
    passages = [passage for passage in matches.found(search.CPU_ERROR) if not _from_worker(passage)]
    ops = ops_by_cpu_error(passages[0].after[:600]) if passages else ()
    if not ops:
        return None
    rank, process = _culprit(matches, passages[:1])
    return Finding(
        is_assert=False,
        family=ops[0].family,
        rank=rank,
        process=process,
        ops=tuple(op.name for op in ops),
        error=passages[0].message,
        traceback_trusted=True,
        meaning=ops[0].meaning if len(ops) < 4 else ops[0].family.meaning,
        check=ops[0].check,
    )


def _from_known_error(matches: LogMatches, known: error_texts.KnownError, passages: list[Passage]) -> Finding:
    family = known.family or Family.NONE
    rank, process = _culprit(matches, passages, victims_count=known is error_texts.TIMEOUT)
    return Finding(
        is_assert=False,
        family=family,
        rank=rank,
        process=process,
        error=passages[0].message,
        traceback_trusted=_blocking(matches, passages) if known.on_device else known is not error_texts.TIMEOUT,
        meaning=known.meaning or family.meaning,
        check=known.check,
        memory=known.memory,
    )


def _first_real_error(matches: LogMatches) -> Passage | None:
    """The first of the log's last errors, since a job survives earlier ones. Of a chain, the unhandled one."""
    text = matches.last_errors
    places = [match.start() for match in re.finditer(rb"Error:|Exception:", text)][-64:]
    passages = (passage_at(text, place, place) for place in places)
    real = [passage for passage in passages if not any(word in passage.message for word in _NOT_A_CAUSE)]
    fatal = {(passage.rank, passage.process): passage for passage in real}  # each writer's last
    return min(fatal.values(), key=lambda one: (one.rank is None and one.process is None, one.position), default=None)


def _ordinary(matches: LogMatches, error: Passage | None) -> Finding:
    rank, process = _culprit(matches, [error] if error else [])
    if error is None and matches.last_errors:  # a launcher's or a victim's, whose cause is not here
        last = max(matches.last_errors.rfind(word) for word in (b"Error:", b"Exception:"))
        return _echo(passage_at(matches.last_errors, last, 0), rank, process)
    if error is None and (trouble := matches.last_trouble):
        return _unfamiliar(trouble, rank, process)
    if error is None:
        check = "No line speaks of an error. If the job did fail, make sure that the log holds every rank's stderr."
        return Finding(rank=rank, process=process, meaning=Family.NONE.meaning, check=check)
    return Finding(
        rank=rank,
        process=process,
        error=error.message,
        meaning="This is the first error that is not the result of another. It is none that a GPU raises.",
        check="Read its traceback. If it comes with some batches only, `lastgood run` finds the sample.",
    )


def _echo(error: Passage, rank: int | None, process: str | None) -> Finding:
    meaning = "This error only tells that another process has ended. That one's own error is not in the log."
    check = "Look in the stderr of the other ranks and nodes."
    return Finding(rank=rank, process=process, error=error.message, meaning=meaning, check=check)


def _unfamiliar(trouble: Passage, rank: int | None, process: str | None) -> Finding:
    """For a log without a line such as `SomeError: ...`. An exception without a message ends its traceback alone."""
    text = undamaged(trouble.before + trouble.after)
    name = next(reversed(_BARE_EXCEPTION.findall(text)), None) if "Traceback (most" in text else None
    if name == "MemoryError":
        known = error_texts.HOST_ALLOCATOR
        return Finding(family=Family.OUT_OF_MEMORY, error=name, meaning=known.meaning, check=known.check, memory="host")
    meaning = (
        "This exception ends the last traceback." if name else "This is the last line that may speak of a failure."
    )
    check = "Read the lines before it. lastgood knows no cause for it."
    return Finding(rank=rank, process=process, error=name or trouble.message_with_end, meaning=meaning, check=check)


def _from_worker(passage: Passage) -> bool:
    """Whether the error is a DataLoader worker's, which no GPU would have turned into an assert."""
    _, found, since = normalize(passage.before).rpartition(b"inDataLoaderworkerprocess")
    return bool(found) and since.count(b"Traceback(") <= 1 and b"Error:" not in since


def _blocking(matches: LogMatches, errors: list[Passage]) -> bool | None:
    """Whether launches were blocking. torch then leaves out two hints, but its oldest versions have none at all."""
    if matches.found(search.ASYNCHRONOUS) or any("terminated with exception" in error.line_start for error in errors):
        return False
    return True if errors and matches.found(search.LATER_HINTS) else None


def _culprit(
    matches: LogMatches, witnesses: list[Passage], process: str | None = None, victims_count: bool = False
) -> tuple[int | None, str | None]:
    """Returns the global rank, or else the launcher's name for the process."""
    for passage in witnesses:
        if passage.rank is not None:
            return passage.rank, None
    process = process or next((passage.process for passage in witnesses if passage.process), None)
    if process and process.startswith("local rank "):
        entries = (_summary_entry(passage) for passage in matches.found(search.SUMMARY_ENTRY))
        ranks = {int(entry[1]) for entry in entries if entry and process == f"local rank {int(entry[2])}"}
        return (ranks.pop(), None) if len(ranks) == 1 else (None, process)
    # torchrun's root cause is the first rank that it saw exit, and that can be a victim.
    waiting = [] if victims_count else matches.found((*search.KNOWN_ERROR[error_texts.TIMEOUT], *search.PEER_LOST))
    victims = {passage.rank for passage in waiting}
    for entry in map(_summary_entry, matches.found(search.ROOT_CAUSE)):
        if entry and entry[3] != _SIGTERM and int(entry[1]) not in victims:
            return int(entry[1]), None
    return None, process


def _summary_entry(passage: Passage) -> re.Match[bytes] | None:
    return _SUMMARY_ENTRY.search(normalize(undamaged(passage.after[:1000])))
