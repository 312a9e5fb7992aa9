"""Works out where a rank stands and what it waits for, from its spool and its stack."""

import re

from lastgood.records.captures import Ending
from lastgood.records.kinds import SourceKind
from lastgood.records.places import Place
from lastgood.records.positions import Position
from lastgood.records.spool import FetchRecord
from lastgood.spool.layout import STEP_SLOTS
from lastgood.spool.reader import SpoolReader
from lastgood.system import frames

Frame = tuple[str, int, str]
_FRAME = re.compile(r'^ *File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
_FETCHES_IN_A_STEP = 4
_WAITS = {"/torch/autograd/": "backward", "/torch/cuda/": "device"}
_WAITS |= {"/torch/distributed/": "collective", "/torch/nn/parallel/": "collective"}


def frames_in(stack: str) -> list[Frame]:
    """The frames in a traceback or in faulthandler's text, from the innermost out, without the tap's."""
    found = [(file, int(line), function) for file, line, function in _FRAME.findall(stack)]
    found = found[::-1] if "most recent call last" in stack else found
    return [frame for frame in found if not (frames.is_own(frame[0]) or frame[0].endswith("/torch/_ops.py"))]


def wait_shown_by(stack: str) -> str | None:
    """What a rank waits in, going by the part of torch that its stack is in."""
    for file, _, function in frames_in(stack)[:1]:
        if file.endswith("/torch/distributed/distributed_c10d.py") and not function.startswith("_"):
            return function
        return next((wait for folder, wait in _WAITS.items() if folder in file), None)
    return None


def stack_of(ending: Ending) -> str:
    return ending.error.traceback if ending.error else ending.stack or ""


def _newest_training_fetches(reader: SpoolReader) -> list[FetchRecord]:
    """The newest fetches that train, or those of any loader if no optimizer has stepped. A step may have several."""
    newest = reader.fetches.newest()
    records = filter(None, map(reader.fetches.record, range(newest, max(0, newest - STEP_SLOTS), -1)))
    loaded = [record for record in records if record.kind == SourceKind.LOADER]
    return ([record for record in loaded if record.optimizer_step] or loaded)[:_FETCHES_IN_A_STEP]


def place_in(stack: str) -> Place | None:
    return frames.first_of_user(frame for frame in frames_in(stack) if "/torch/" not in frame[0])


def position_of(rank: int, reader: SpoolReader, stack: str, waits_in: str | None) -> Position:
    position = Position(rank=rank, step=reader.steps.newest(), waits_in=waits_in, place=place_in(stack))
    position.counts = reader.counts.record(reader.counts.newest())
    if fetches := _newest_training_fetches(reader):
        fetch, passes = fetches[0], {each.source: each.pass_ for each in reversed(fetches)}
        notices = filter(None, map(reader.events.record, reader.events.after(0)))
        position.batches = fetch.position + 1
        if position.counts:
            position.counts.fetches = fetch.earlier_batches + position.batches
        position.loader_ended = any(notice.ended_pass in list(passes.items()) for notice in notices)
    return position
