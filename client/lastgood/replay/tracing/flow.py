"""Follows values through the calls and statements of one fetch."""

import ast
import dataclasses
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy

from lastgood.records.conclusions import MadeBy
from lastgood.records.places import Place
from lastgood.replay.tracing import statements
from lastgood.replay.tracing.statements import UNKNOWN, Statement, peek, root_name
from lastgood.replay.tracing.validity import UNREAD, Reading, Validity, Value, as_array, is_unloaded, leaves
from lastgood.system import frames
from lastgood.system.frames import ReplayFrame

_LIBRARIES = re.compile(r"/(torchvision|torchaudio|albumentations|kornia|monai|skimage|scipy/ndimage|PIL|librosa)/")
_PASSED_OVER = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<module>", "__torch_function__")
_ENTRIES = ("__getitem__", "__call__")  # other such methods without a file are generated, as for a dataclass
_PIL_PASSED_OVER = ("size", "mode", "width", "height", "im", "load", "getbands", "getpixel")
_PIL_MODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_MAX_EVENTS = 30_000
_MAX_ELEMENTS_READ = 4 << 30


@dataclass
class _Call:
    """A running function. A library's is a single step; the user's is a step per statement."""

    frame: ReplayFrame
    is_users: bool
    transform: str | None
    index: str = ""  # the variable that holds the sample's index, which is no data
    arguments: list[tuple[Any, list[Value]]] = field(default_factory=list)
    variables: dict[str, list[Value]] = field(default_factory=dict)
    line: int = 0
    statement: Statement | None = None
    operands: list[Value] = field(default_factory=list)
    unloaded: list[Any] = field(default_factory=list)  # operands too, once PIL has loaded them
    results: list[Value] = field(default_factory=list)  # of the calls and ops within the step, newest first
    spent: list[Value] = field(default_factory=list)  # results that went into another call
    sums: list[tuple[Any, Any, Any]] = field(default_factory=list)
    opened_file: bool = False


class Flow:
    """Follows values from step to step. Call `passed` and `op_ended` only through `watching`."""

    def __init__(self, validity: Validity) -> None:
        self.sample: list[Value] = []
        self.calls: list[_Call] = []
        self._validity = validity
        self._known: dict[object, Value] = {}  # arrays by their contents, to know one again inside an object
        self._events = self._elements = 0
        self.problem: str | None = None

    def watching(self, action: Callable[..., Any], *args: Any) -> Any:
        """The one boundary: nothing that goes wrong here reaches the dataset."""
        self._events += 1
        if self._events > _MAX_EVENTS or self._elements > _MAX_ELEMENTS_READ:
            self.problem = self.problem or "the fetch has too many steps to trace"
        try:
            return None if self.problem else action(*args)
        except Exception as error:
            self.problem = f"the trace raised {type(error).__name__}: {error}"[:300]
            return None

    def on_call(self, live: FrameType, _event: str, _arg: Any) -> Any:
        frame = ReplayFrame(live)
        file, name = frame.file, frame.function
        if name in _PASSED_OVER or (file.startswith("<") and name.startswith("__") and name not in _ENTRIES):
            return None
        if "/PIL/" in file and (caller := frame.callers_file):  # within PIL, images are half built
            if name[0] in "_<" or name in _PIL_PASSED_OVER or "/PIL/" in caller:
                return None
        elif not ((name == "__getitem__" and not self.calls) or frames.is_users(file) or _LIBRARIES.search(file)):
            return None
        return self.watching(self._enter, frame)

    def _on_event(self, live: FrameType, event: str, result: Any) -> Any:
        if event in ("line", "return") and self.calls and self.calls[-1].frame.live is live:
            self.watching(self._leave if event == "return" else self._next_line, self.calls[-1], result)
        return None if self.problem else self._on_event

    def _read(self, value: Any) -> list[Reading]:
        arrays = [array for leaf in leaves(value) if (array := as_array(leaf)) is not None]
        self._elements += sum(array.size for array in arrays if array is not UNREAD)
        return [UNREAD if array is UNREAD else self._validity.read(array) for array in arrays]

    def _step(self, op: str | None, mode: str | None = None, line: int | None = None) -> MadeBy:
        user = next((call.frame for call in reversed(self.calls) if call.is_users), None)
        place = frames.place_at(user.file, line or user.line, user.function) if user else Place()
        return MadeBy(**vars(place), op=op, transform=self.calls[-1].transform, interpolation=mode)

    def _derive(self, reading: Reading, operands: list[Value], step: MadeBy, may_blame: bool = True) -> Value:
        value = Value(UNREAD) if reading is UNREAD else self._validity.derive(reading, operands, step, may_blame)
        if reading.dimensions:
            self._known[reading.key] = value
        return value

    def _made(self, call: _Call, reading: Reading, earlier: list[Value] | None = None, may_blame: bool = True) -> Value:
        """A value that the call's current step has come up with. `earlier` is what it may have overwritten."""
        own_step = (None, None, call.line) if call.is_users else (call.frame.function, _mode_of(call.frame), None)
        step = self._step(*own_step)
        loaded = [found for image in call.unloaded for found in self._read(image)]
        operands = [*call.results, *call.operands, *(self._validity.loaded(found, step) for found in loaded)]
        is_mapped = earlier and not reading.dimensions  # then the table that holds the number is not its source
        known = (*(call.results if is_mapped else operands), *call.spent)
        if same := [value for value in known if value.reading.key == reading.key]:
            # Two numbers may be equal by chance, and then neither can be blamed.
            return self._derive(reading, sorted(same, key=lambda v: not reading.dimensions and bool(v.blame)), step)
        if not reading.dimensions:  # numbers are everywhere, so only plain arithmetic counts as making one
            sources = self._sources_of_number(call, reading, earlier or [])
            return self._derive(reading, sources or operands, step, bool(sources))
        # A library's function that was given no data, such as a dataset's `__getitem__`, can only have looked it up.
        may_blame &= not call.opened_file and (call.is_users or bool(call.operands or call.unloaded))
        return self._derive(reading, [*operands, *(earlier or [])], step, may_blame)

    def _sources_of_number(self, call: _Call, made: Reading, earlier: list[Value]) -> list[Value]:
        number = made.summary.min
        if number is None:
            return []
        for apply, operand, amount in call.sums:
            if operand is UNKNOWN and apply is not operator.mul:
                operand = apply(number, -amount)
            if issubclass(type(operand), int | float | numpy.number) and apply(operand, amount) == number:
                (reading,) = self._read(operand)
                same = (value for value in (*call.results, *call.operands) if value.reading.key == reading.key)
                return [next(same, Value(reading))]
        return earlier

    def passed(self, value: Any, may_be_new: bool = True) -> list[Value]:
        """The values that the current step hands to a call or an op."""
        if not self.calls:
            return []
        call = self.calls[-1]
        values = [self._made(call, reading, may_blame=may_be_new) for reading in self._read(value)]
        keys = {value.reading.key for value in values}
        call.spent = [*(result for result in call.results if result.reading.key in keys), *call.spent[:64]]
        call.results = [result for result in call.results if result.reading.key not in keys]
        return values

    def op_ended(self, op: str, mode: str | None, operands: list[Value], result: Any) -> None:
        if self.calls:
            step = self._step(op, mode)
            self.calls[-1].results[:0] = [self._derive(reading, operands, step) for reading in self._read(result)]

    def _enter(self, frame: ReplayFrame) -> Any:
        is_users, variables = frames.is_users(frame.file), dict(frame.variables)
        transform = transform_name(frame, is_users) or (self.calls[-1].transform if self.calls else None)
        call = _Call(frame, is_users, transform, _index_name(frame))
        variables.pop(call.index, None)
        for name, argument in variables.items():
            call.variables[name] = self.passed(argument)
            call.arguments.append((argument, call.variables[name]))
            call.operands += call.variables[name]
            call.unloaded += filter(is_unloaded, leaves(argument))
        call.line = frame.line
        frame.trace_lines(is_users)
        self.calls.append(call)
        return self._on_event

    def _next_line(self, call: _Call, _result: None) -> None:
        frame = call.frame
        self._end_statement(call)
        statement = statements.statements_of(frame.file).get((frame.line, frame.function == "<lambda>"))
        if statement is not call.statement or statement is None:
            call.results, call.spent, call.opened_file = [], [], False
        call.line, call.statement = frame.line, statement
        reads = statement.reads if statement else [ast.Name(name) for name in call.variables]  # there is no source
        found = [operand for node in reads for operand in statements.operands_of(node, frame)]
        call.unloaded = [leaf for _, leaf in found if is_unloaded(leaf)]
        call.operands = [self._operand(call, name, reading) for name, leaf in found for reading in self._read(leaf)]
        call.sums = [found for node in reads for found in statements.sums_in(node, frame)]

    def _operand(self, call: _Call, name: str | None, reading: Reading) -> Value:
        own = call.variables.get(name or "", [])
        same = next((value for value in own if value.reading.key == reading.key), self._known.get(reading.key))
        return self._derive(reading, [same] if same else own, self._step(None), may_blame=False)

    def _end_statement(self, call: _Call) -> None:
        frame, statement = call.frame, call.statement or Statement(())
        bound = {getattr(node, "id", None) for node in statement.writes}
        read = {getattr(node, "id", None) for part in statement.reads for node in ast.walk(part)}
        parts = {
            root_name(node): self._read(peek(node, frame)) for node in statement.writes if root_name(node) not in bound
        }
        variables = {}
        for name, content in list(frame.variables.items()):
            old = call.variables.get(name, [])
            is_replaced = name in bound and name not in read
            # Where only a part is written, and is invalid, a placeholder in the rest is not to blame.
            is_refilled = name not in read and any(reading.invalid for reading in parts.get(name, ()))
            earlier = [] if is_replaced else [value for value in old if not (is_refilled and value.reading.invalid)]
            kept = {} if is_replaced else {value.reading.key: value for value in old}
            is_mapped = name in bound and name != call.index  # as in `label = table[label]`
            variables[name] = [
                kept.get(reading.key) or self._made(call, reading, earlier if reading.dimensions or is_mapped else [])
                for reading in self._read(content)
            ]
        for node in statement.writes:
            for reading in self._read(peek(node, frame)) if isinstance(node, ast.Attribute) else ():
                self._made(call, reading)
        call.variables = variables

    def _returned(self, call: _Call, reading: Reading, readings: list[Reading]) -> Value:
        """What is returned beside a value, as an image is beside its mask, is another field and not its source."""
        beside = {other.key for other in readings} - {reading.key}
        results, operands = (
            [v for v in values if v.reading.key not in beside] for values in (call.results, call.operands)
        )
        return self._made(dataclasses.replace(call, results=results, operands=operands), reading)

    def _leave(self, call: _Call, result: Any) -> None:
        readings = self._read(result)
        values = [self._returned(call, reading, readings) for reading in readings]
        if call.is_users:
            self._end_statement(call)
        for argument, before in call.arguments:  # what it changed in place is a result too
            had = {value.reading.key for value in before}
            changed = [reading for reading in self._read(argument) if reading.key not in had] if had else []
            values += [self._known.get(reading.key) or self._made(call, reading) for reading in changed]
        self.calls.pop()
        if self.calls:
            self.calls[-1].results[:0] = values
        else:
            self.sample += values


def transform_name(frame: ReplayFrame, is_users: bool) -> str | None:
    """A function of the user's, or a pipeline's own object, such as torchvision's Resize."""
    name, owner = frame.function, frame.variables.get("self")
    if name in ("__call__", "forward") and owner is not None:
        return type(owner).__name__
    if is_users and not name.startswith("<"):
        return name if owner is None else f"{type(owner).__name__}.{name}"
    return None


def _index_name(frame: ReplayFrame) -> str:
    code = frame.code
    fetch = getattr(type(frame.variables.get("self")), "__getitem__", None)
    is_fetch = code.co_name == "__getitem__" or getattr(fetch, "__code__", None) is code
    return code.co_varnames[1] if is_fetch and code.co_argcount > 1 else ""


def _mode_of(frame: ReplayFrame) -> str | None:
    file, variables = frame.file, frame.variables
    if "/PIL/" in file and isinstance(mode := variables.get("resample", variables.get("method")), int):
        return _PIL_MODES.get(mode)
    if "/scipy/" in file and isinstance(order := variables.get("order"), int):
        return f"order-{order} spline" if order else "nearest"
    return None
