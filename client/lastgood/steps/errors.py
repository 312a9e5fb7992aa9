"""Describes the exception that ends a script."""

import re
import traceback
from collections.abc import Iterable

from lastgood.batches import refetch
from lastgood.batches.patience import LoaderHang
from lastgood.errors import BadBatchError, StoppedAtGateError
from lastgood.faults.errors import ErrorClass, classify_error
from lastgood.records.captures import ErrorReport
from lastgood.records.kinds import Family
from lastgood.records.places import Place
from lastgood.system import frames

# A worker's error arrives as a new one, with the first one's traceback as its text.
_FROM_WORKER = re.compile(r"Caught (\w+) in DataLoader worker process \d+\.\nOriginal (Traceback .*)", re.DOTALL)
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_ERROR_LINE = re.compile(r"^[\w.<>]+(?:: |$)", re.MULTILINE)

_UNUSED_PARAMETERS = "Expected to have finished reduction in the prior iteration"  # DDP's
_NEVER_DATA = ("NameError", "ImportError", "ModuleNotFoundError", "SyntaxError", "IndentationError", "MemoryError")
_LIKELY_TYPOS = ("AttributeError", "TypeError", "KeyError", "UnboundLocalError", "NotImplementedError")


def _classify(error: BaseException) -> ErrorClass:
    if isinstance(error, BadBatchError):
        family = Family(error.family)
        is_own = family not in (Family.NONE, Family.PEER_LOST)
        return ErrorClass(family if is_own else None, peer_lost=family == Family.PEER_LOST)
    if type(error) is RuntimeError and str(error).startswith(_UNUSED_PARAMETERS):
        return ErrorClass(Family.UNUSED_PARAMETERS)
    return classify_error(type(error).__name__, str(error)[:20_000])


def _is_loaders(error: BaseException) -> bool:
    return frames.passed_through(error, [refetch.load])


def _as_raised(
    error: BaseException, wrappers: list[BaseException], outer: Iterable[frames.Frame]
) -> tuple[str, str, Place | None]:
    """The error's type, message and place, in the worker if it came from one. Its traceback ends at the catch."""
    passed = (frame for link in (error, *wrappers) for frame in frames.raised_through(link))
    outside = [(frame.file, frame.line, frame.function) for frame in (*passed, *outer)]
    if not (wrapped := _FROM_WORKER.match(str(error))):
        return type(error).__name__, str(error), frames.first_of_user(outside)
    last = wrapped[2].rpartition("Traceback (most recent call last):\n")[2]
    head = _ERROR_LINE.search(last)
    inside = [(file, int(line), name) for file, line, name in _FRAME.findall(last[: head.start() if head else None])]
    return wrapped[1], last[head.end() :].strip() if head else "", frames.first_of_user([*inside[::-1], *outside])


def describe_error(error: BaseException, outer: Iterable[frames.Frame] = ()) -> ErrorReport:
    """The error itself, or the first one behind it that lastgood knows or that a loader raised.

    `outer` are the frames that it has yet to pass through.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain and len(chain) < 16:
        chain.append(link)
        link = link.__cause__ or link.__context__
    kinds = list(map(_classify, chain))
    # A host-side error that was being handled when an unrelated bug struck is not the cause.
    known = [
        at
        for at, kind in enumerate(kinds)
        if kind.on_device or ((kind.family or _is_loaders(chain[at])) and (at == 0 or error.__cause__))
    ]
    chosen, kind = chain[known[-1] if known else 0], kinds[known[-1] if known else 0]
    # Dataset code runs on the host under CUDA too, so its IndexError stands for no assert.
    in_loader = _is_loaders(chosen)
    family = None if in_loader and kind.family != Family.OUT_OF_MEMORY else kind.family
    name, message, place = _as_raised(chosen, chain[: chain.index(chosen)][::-1], outer)
    return ErrorReport(
        type=name,
        message=message[:2000],
        family=Family.STALL if isinstance(chosen, LoaderHang) else family,
        on_device=kind.on_device,
        peer_lost=any(kind.peer_lost for kind in kinds),
        interrupted=any(isinstance(link, KeyboardInterrupt) for link in chain),
        compiled=any("/torch/_dynamo/" in frame.file for frame in frames.raised_through(chosen)),
        by_policy=isinstance(chosen, BadBatchError),
        at_gate=isinstance(chosen, StoppedAtGateError),
        in_loader=in_loader,
        pool=kind.pool,
        place=place,
        traceback="".join(traceback.format_exception(chosen, chain=False))[-8000:],
    )


def is_plain(error: ErrorReport) -> bool:
    """An exception of the script or its libraries, which says nothing of its kind of cause."""
    return not (error.family or error.on_device or error.peer_lost or error.interrupted or error.by_policy)


def is_worth_a_replay(error: ErrorReport, good_steps: int) -> bool:
    """Whether data may have caused a plain error. Before a loader's first good step, it is most often a typo."""
    if error.type in (*_NEVER_DATA, "SystemExit"):
        return False
    return good_steps > 0 or (error.in_loader and error.type not in _LIKELY_TYPOS)


def signature(error: ErrorReport) -> str:
    """The same for two errors of one cause, whatever values their messages give."""
    if error.pool:  # which allocation fails is a matter of chance
        return f"out of {error.pool} memory"
    place = Place() if error.type == LoaderHang.__name__ else error.place or Place()  # which is anywhere in its loop
    return f"{error.type} {place.file}:{place.line} {place.inner}"
