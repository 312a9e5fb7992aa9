"""Traces the fetch of one sample, and names the step of its pipeline at which a valid value became invalid.

Python calls, lines of the user's code and torch ops are all seen as steps from some arrays to another.
"""

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy
import torch

from lastgood import places
from lastgood.documents import Json
from lastgood.hook.torch_private import DisableTorchDispatch, DisableTorchFunction, local_part
from lastgood.replay.diagnosis.torch_private import TorchDispatchMode
from lastgood.replay.diagnosis.validity import Reading, Validity

_PIPELINE_LIBRARIES = re.compile(r"/(torchvision|torchaudio|albumentations|kornia|monai|skimage|scipy|PIL|librosa)/")
_OPENCV_RESAMPLERS = ("resize", "warpAffine", "warpPerspective", "remap", "GaussianBlur", "blur", "addWeighted")
_OPENCV_MODES = {0: "nearest", 1: "bilinear", 2: "bicubic", 3: "area", 4: "lanczos", 5: "bilinear", 6: "nearest"}
_PIL_MODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_NOT_DATA = (".py", ".pyc", ".so", ".pth")
_MAX_STEPS = 20_000

_opened: list[list[str]] = []
sys.addaudithook(lambda event, args: _opened[0].append(args[0]) if _opened and event == "open" else None)


def _arrays(value: Any, depth: int = 2) -> list[Any]:
    if isinstance(value, torch.Tensor):
        local = local_part(value)
        if local is None or not local.is_cpu or local.is_complex():
            return []
        with DisableTorchFunction(), DisableTorchDispatch():
            return [local.detach().double().numpy() if local.is_floating_point() else local.detach().long().numpy()]
    if isinstance(value, numpy.ndarray | numpy.number):
        return [numpy.asarray(value)] if value.dtype.kind in "iuf" else []
    if type(value) in (int, float):
        return [numpy.asarray(value, dtype=float)]
    if hasattr(value, "getbands") and hasattr(value, "mode"):  # a PIL image
        try:
            return [numpy.asarray(value)] if value.size[0] else []
        except Exception:  # one that is still being built
            return []
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [array for item in list(items)[:16] for array in _arrays(item, depth - 1)] if depth else []


@dataclass
class _Call:
    frame: FrameType
    is_users: bool
    inputs: list[Reading]
    line: int
    variables: dict[str, list[Reading]]


class _Ops(TorchDispatchMode):
    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if op.is_view or name.startswith(("empty", "new_empty", "set_", "resize", "lift", "_local")):
            return op(*args, **(kwargs or {}))
        operands = [arg for arg in args if isinstance(arg, torch.Tensor | list)]
        inputs = self._tracer.read(operands[1:] if name == "copy_" else operands)
        result = op(*args, **(kwargs or {}))
        mode = re.search(r"upsample_([a-z]+)", name)
        self._tracer.step(name, inputs, self._tracer.read(result), sys._getframe(1), mode and mode[1])
        return result


class Tracer:
    """Pass `around` to `refetch.samples_of`, then read `made_by` and `files`."""

    def __init__(self, row: int, validity: Validity | None) -> None:
        self.files: list[str] = []
        self._row, self._validity = row, validity
        self._calls: list[_Call] = []
        self._candidates: list[tuple[float, Json]] = []
        self._index_name: str | None = None
        self._steps = 0

    @contextlib.contextmanager
    def around(self, row: int) -> Iterator[None]:
        if row != self._row:
            yield
            return
        opened: list[Any] = []
        with contextlib.ExitStack() as stack:
            _opened.append(opened)
            stack.callback(_opened.clear)
            if self._validity:
                stack.enter_context(self._opencv_traced())
                stack.enter_context(_Ops(self))
                stack.callback(sys.settrace, sys.gettrace())
                sys.settrace(self._on_call)
            yield
        paths = (os.fsdecode(path) for path in opened if isinstance(path, str | bytes | os.PathLike))
        self.files = [
            path for path in paths if not path.endswith(_NOT_DATA) and ".pyc" not in path and places.is_users(path)
        ]

    @property
    def made_by(self) -> Json | None:
        """The best match; among equals the one that finished first, which is the innermost."""
        return max(self._candidates, key=lambda candidate: candidate[0])[1] if self._candidates else None

    def read(self, value: Any) -> list[Reading]:
        assert self._validity
        tracing = sys.gettrace()
        sys.settrace(None)
        try:
            return [self._validity.read(array) for array in _arrays(value) if array.size]
        finally:
            sys.settrace(tracing)

    def step(self, op: str | None, inputs: list[Reading], outputs: list[Reading], frame: Any, mode: Any = None) -> None:
        assert self._validity
        self._steps += 1
        if (change := self._validity.change(inputs, outputs)) is None:
            return
        score, before, after = change
        place = places.of_frame(frame)
        if self._calls and not any(call.is_users for call in self._calls):
            place = None  # the dataset is a library's, and the user's frame is the training loop
        found = {"op": op, "transform": self._transform_name(), "interpolation": mode or self._interpolation()}
        where = place.to_json() if place else {"file": None, "line": None}
        self._candidates.append((score, {**found, **where, "before": before.summary, "after": after.summary}))

    def _transform_name(self) -> str | None:
        """The innermost function of the user's, or the pipeline's own object, such as torchvision's Resize."""
        for call in reversed(self._calls):
            name, owner = call.frame.f_code.co_name, call.frame.f_locals.get("self")
            if name in ("__call__", "forward") and owner is not None:
                return type(owner).__name__
            if call.is_users and not name.startswith("<"):
                return f"{type(owner).__name__}.{name}" if owner is not None else name
        return None

    def _interpolation(self) -> str | None:
        for call in reversed(self._calls):
            variables = call.frame.f_locals
            if "/PIL/" in call.frame.f_code.co_filename and isinstance(variables.get("resample"), int):
                return _PIL_MODES.get(variables["resample"])
            if "/scipy/" in call.frame.f_code.co_filename and isinstance(variables.get("order"), int):
                return "nearest" if variables["order"] == 0 else f"order-{variables['order']} spline"
        return None

    def _on_call(self, frame: FrameType, _event: str, _arg: Any) -> Any:
        file = frame.f_code.co_filename
        is_users = places.is_users(file)
        if self._steps > _MAX_STEPS or not (is_users or _PIPELINE_LIBRARIES.search(file)):
            return None
        if "/PIL/" in file and any("/PIL/" in call.frame.f_code.co_filename for call in self._calls):
            return None  # reading an image that is half built would change it
        if frame.f_code.co_name.startswith(("_", "<")) and "/PIL/" in file:
            return None
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        if frame.f_code.co_name == "__getitem__" and len(names) > 1:
            self._index_name = names[1]
        variables = self._variables(frame)
        inputs = [reading for readings in variables.values() for reading in readings]
        self._calls.append(_Call(frame, is_users, inputs, 0, variables))
        frame.f_trace_lines = is_users
        return self._on_event

    def _variables(self, frame: FrameType) -> dict[str, list[Reading]]:
        index = self._index_name if frame.f_code.co_name == "__getitem__" else None
        return {name: self.read(value) for name, value in list(frame.f_locals.items()) if name != index}

    def _on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        call = self._calls[-1]
        if event not in ("line", "return") or call.frame is not frame:
            return self._on_event
        returned = self.read(result) if event == "return" else []
        if call.is_users:
            self._line_ended(call, returned)
        if event == "return":
            if frame.f_code.co_name != "__getitem__":
                self.step(frame.f_code.co_name, call.inputs, returned, frame)
            self._calls.pop()
        return self._on_event

    def _line_ended(self, call: _Call, returned: list[Reading]) -> None:
        frame, before = call.frame, call.variables
        line, call.line, call.variables = call.line, frame.f_lineno, self._variables(frame)
        text = linecache.getline(frame.f_code.co_filename, line)
        used = set(re.findall(r"(?<![\w.\[])[A-Za-z_]\w*", text))  # a name in brackets is a key, not a value
        inputs = [reading for name in used for reading in before.get(name, [])]
        changed = [r for name, readings in call.variables.items() if readings != before.get(name) for r in readings]
        seen = len(self._candidates)
        self.step(None, inputs, changed + returned, frame)
        for _, found in self._candidates[seen:]:
            found.update(places.Place(os.path.abspath(frame.f_code.co_filename), line, frame.f_code.co_name).to_json())

    @contextlib.contextmanager
    def _opencv_traced(self) -> Iterator[None]:
        """Its functions are written in C, so a trace would not show their arguments."""
        cv2 = sys.modules.get("cv2")
        originals = {name: getattr(cv2, name) for name in _OPENCV_RESAMPLERS if hasattr(cv2, name)}

        def traced(name: str) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                inputs = self.read(args[0] if args else kwargs.get("src"))
                result = originals[name](*args, **kwargs)
                flag = kwargs.get(
                    "interpolation", kwargs.get("flags", args[5] if name == "resize" and len(args) > 5 else 1)
                )
                mode = _OPENCV_MODES.get(int(flag) & 7) if name in _OPENCV_RESAMPLERS[:3] else None
                self.step(f"cv2.{name}", inputs, self.read(result), sys._getframe(1), mode)
                return result

            return call

        for name in originals:
            setattr(cv2, name, traced(name))
        try:
            yield
        finally:
            for name, original in originals.items():
                setattr(cv2, name, original)
