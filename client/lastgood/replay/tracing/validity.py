"""Says whether an array holds the kind of value that made an op fail, and which step of a pipeline is to blame.

Blame travels with the data: a step's result inherits it from an invalid operand, and only a step whose operands
were valid takes it on. So an invalid value that never reaches the sample is never blamed.
"""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import numpy.ma  # NumPy would load it lazily, inside the trace, which then follows the import itself
import torch

from lastgood.records.conclusions import BadOperand, MadeBy, ValueSummary
from lastgood.tensors.torch_private import DisableTorchDispatch, DisableTorchFunction, local_part

_MAX_LISTED = 8
_MAX_KEPT = 4096
_MAX_ITEMS = 64
_MAX_ELEMENTS = 1 << 25  # anything larger is the whole dataset
_NAN, _INFINITE = 0.0, 1.0


@dataclass(frozen=True)
class Reading:
    key: object  # equal for equal values, whatever their type and shape
    summary: ValueSummary
    invalid: frozenset[float]  # with bounds, some of the values; without, a marker for each kind
    dimensions: int  # not counting those of size 1
    is_whole: bool


UNREAD = Reading("unread", ValueSummary(), frozenset({_NAN}), 99, False)  # too large to read, so it may hold anything


@dataclass(frozen=True)
class Value:
    reading: Reading
    blame: MadeBy | None = None
    # Labels that were scaled to fractions, as by ToTensor, remember what they were and what has blended them since.
    labels: "Value | None" = None
    blended_by: MadeBy | None = None


def is_image(value: Any) -> bool:
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def is_unloaded(value: Any) -> bool:
    """Whether it is an image that is not loaded yet. Reading it would change what `draft` and `verify` do."""
    state = vars(value) if is_image(value) else None
    return state is not None and (bool(state.get("tile")) or state.get("_im", state.get("im")) is None)


def leaves(value: Any, depth: int = 3) -> list[Any]:
    """The arrays, images and numbers in a value. None of the user's code runs for this."""
    kind = type(value)
    if kind in (int, float) or issubclass(kind, torch.Tensor | numpy.ndarray | numpy.number) or is_image(value):
        return [value]
    if kind is list and value and all(type(item) in (int, float) for item in value[:_MAX_ITEMS]):
        return [value]  # tokens
    if issubclass(kind, dict):
        items: Any = dict.values(value)
    elif issubclass(kind, list | tuple):
        items = (list if issubclass(kind, list) else tuple).__iter__(value)
    else:
        items = getattr(value, "__dict__", {}).values() if dataclasses.is_dataclass(kind) else ()
    first = zip(range(_MAX_ITEMS if depth else 0), items, strict=False)
    return [leaf for _, item in first for leaf in leaves(item, depth - 1)]


def as_array(leaf: Any) -> Any:
    """A leaf as an array. None if it holds no real numbers, and UNREAD if it holds too many."""
    array: Any
    if isinstance(leaf, torch.Tensor):
        with DisableTorchFunction(), DisableTorchDispatch():
            local = local_part(leaf)
            if local is None or local.is_complex():
                return None
            if local.numel() > _MAX_ELEMENTS:
                return UNREAD
            dtype = torch.float32 if local.is_floating_point() and local.element_size() < 4 else local.dtype
            # A copy, since `numpy()` forbids a tensor to be resized afterwards.
            array = local.detach().to("cpu", dtype, copy=True).resolve_neg().numpy()
    else:
        try:
            is_masked = isinstance(leaf, numpy.ma.MaskedArray)
            array = leaf.filled(0) if is_masked else None if is_unloaded(leaf) else numpy.asarray(leaf)
        except (ValueError, TypeError, OSError):  # a ragged list, a closed image
            return None
    if array is None or array.dtype.kind not in "biuf" or not array.size:
        return None
    return UNREAD if array.size > _MAX_ELEMENTS else array


def summarise(array: Any) -> ValueSummary:
    finite = array[numpy.isfinite(array)]
    finite = finite.astype(numpy.uint8) if finite.dtype.kind == "b" else finite
    summary = ValueSummary(shape=list(array.shape), non_finite=int(array.size - finite.size))
    if finite.size:
        summary.min, summary.max = finite.min().item(), finite.max().item()
        seems_few = len(numpy.unique(finite[:: 1 + finite.size // 1000])) <= _MAX_LISTED
        if seems_few and len(distinct := numpy.unique(finite)) <= _MAX_LISTED:
            summary.values = distinct.tolist()
    return summary


class Validity:
    """Judges the values of a sample's `field`. With no bounds, what is not finite is invalid."""

    def __init__(self, field: Any, bounds: BadOperand | None = None) -> None:
        self._bounds = bounds
        values = numpy.asarray(field, dtype=float)
        offending = numpy.unique(values[self.mask(values)]) if bounds else numpy.empty(0)
        self._offending = frozenset(offending[:_MAX_KEPT].tolist())
        self._are_labels = bool((offending == offending.round()).all())
        self._readings: dict[object, Reading] = {}
        self._field = self.read(values)

    @property
    def is_field_invalid(self) -> bool:
        return bool(self._field.invalid)

    def mask(self, array: Any) -> Any:
        invalid = ~numpy.isfinite(array)
        if self._bounds is not None:
            low, high, ignore = self._bounds.low, self._bounds.high, self._bounds.ignore
            values = numpy.asarray(array, dtype=float)
            invalid |= (values < (-math.inf if low is None else low)) | (values > (math.inf if high is None else high))
            invalid &= values != ignore
        return invalid

    def read(self, array: Any) -> Reading:
        """Reads an array, with a cache: most come again after each line, unchanged."""
        key = array.dtype.str, array.shape, zlib.crc32(numpy.ascontiguousarray(array).data)
        if key not in self._readings:
            with numpy.errstate(all="ignore"):
                self._readings[key] = self._read(array)
        return self._readings[key]

    def _read(self, array: Any) -> Reading:
        values = array.astype(float).ravel()
        if self._bounds is None:
            invalid = [_NAN] * bool(numpy.isnan(values).any()) + [_INFINITE] * bool(numpy.isinf(values).any())
        else:
            labels = numpy.trunc(values) if self._are_labels else values  # as the cast to long will
            invalid = numpy.unique(labels[self.mask(labels)])[:_MAX_KEPT].tolist()
        key, dimensions = (values.size, zlib.crc32(values.data)), sum(size > 1 for size in array.shape)
        return Reading(key, summarise(array), frozenset(invalid), dimensions, bool((values == values.round()).all()))

    def loaded(self, reading: Reading, step: MadeBy) -> Value:
        """A value that was stored this way. The line that loads a NaN is worth knowing; that of a label is not."""
        is_blamed = self._bounds is None and reading.invalid and reading is not UNREAD and step.file
        return Value(reading, _blame(step, ValueSummary(), reading) if is_blamed else None)

    def derive(self, made: Reading, operands: Sequence[Value], step: MadeBy, may_blame: bool = True) -> Value:
        """What `step` made of its operands, which come with the likeliest source first."""
        if same := next((operand for operand in operands if operand.reading.key == made.key), None):
            return dataclasses.replace(same, reading=made)
        if self._bounds is None:
            return self._derive_non_finite(made, operands, step, may_blame) if made.invalid else Value(made)
        return self._derive_bounded(made, operands, step, may_blame)

    def _derive_non_finite(self, made: Reading, operands: Sequence[Value], step: MadeBy, may_blame: bool) -> Value:
        carriers = [operand for operand in operands if operand.reading.invalid]
        if made.dimensions and _NAN in made.invalid:  # a lone infinity is a limit or a starting value
            carriers = [c for c in carriers if c.reading.dimensions or _NAN in c.reading.invalid]
        if carriers:
            carrier = max(carriers, key=lambda c: (bool(c.reading.invalid & made.invalid), c.blame is not None))
            return Value(made, carrier.blame) if carrier.blame else self.loaded(made, step)
        sources = [operand.reading for operand in operands if operand.reading.dimensions or not made.dimensions]
        if not sources or not may_blame:
            return self.loaded(made, step)
        source = max(sources, key=lambda reading: reading.summary.shape == made.summary.shape)
        return Value(made, _blame(step, source.summary, made))

    def _derive_bounded(self, made: Reading, operands: Sequence[Value], step: MadeBy, may_blame: bool) -> Value:
        alike = [operand for operand in operands if operand.reading.dimensions == made.dimensions]
        blends = step.interpolation not in (None, "nearest")
        if not made.invalid:
            if made.is_whole or not alike:
                return Value(made)
            labels = alike[0] if alike[0].reading.is_whole else alike[0].labels
            return Value(made, None, labels, alike[0].blended_by or (step if blends else None))
        sources = sorted((o for o in alike if not o.reading.invalid), key=lambda o: not o.reading.is_whole)
        carriers = [operand for operand in operands if operand.reading.invalid]
        if sources:  # then a fill value, a table or the image beside a mask is not where the values come from
            carriers = [c for c in carriers if c.reading.dimensions >= made.dimensions]
            carriers = [c for c in carriers if c.reading is UNREAD or c.reading.invalid & made.invalid]
        if carriers:
            carrier = max(carriers, key=lambda c: _overlap(c.reading.invalid, made.invalid))
            had = carrier.reading.invalid
            # Such as a void label of 255 that is mapped away later, but not before a resize has smeared it.
            adds = not had & self._offending and made.invalid & self._offending and (blends or had < made.invalid)
            if not (adds and may_blame and carrier.reading.is_whole and made.dimensions):
                return Value(made, carrier.blame)
            sources = [carrier]
        if not sources or not may_blame:
            return Value(made)
        source, labels = sources[0], sources[0].labels
        if labels and self._are_labels and _lies_within(made.summary, labels.reading.summary):  # they are scaled back
            if source.blended_by and not made.invalid <= labels.reading.invalid:
                return Value(made, labels.blame or _blame(source.blended_by, labels.reading.summary, made))
            if made.invalid & labels.reading.invalid:
                return Value(made, labels.blame)
        return Value(made, _blame(step, source.reading.summary, made))

    def field_in(self, sample: Sequence[Value]) -> list[Value]:
        """The parts of a sample that may be the one which reached the op."""
        parts = [value for value in sample if value.reading.invalid]
        if same := [value for value in parts if value.reading.key == self._field.key]:
            return same
        # The collate function may have padded, joined or cast it, but no label comes from an image.
        parts = [value for value in parts if self._field.dimensions or not value.reading.dimensions]
        parts = [value for value in parts if value.reading.is_whole or not self._field.is_whole or self._bounds is None]
        scores = [_overlap(value.reading.invalid, self._field.invalid) for value in parts]
        return [value for value, score in zip(parts, scores, strict=True) if score == max(0.5, *scores)]


def culprit(parts: Sequence[Value]) -> MadeBy | None:
    """The transform that all the parts blame, or None."""
    return parts[0].blame if parts and all(value.blame == parts[0].blame for value in parts) else None


def _overlap(first: frozenset[float], second: frozenset[float]) -> float:
    return len(first & second) / len(first | second)


def _lies_within(inner: ValueSummary, outer: ValueSummary) -> bool:
    if inner.min is None or inner.max is None or outer.min is None or outer.max is None:
        return False
    return outer.min - 0.5 < inner.min <= inner.max < outer.max + 0.5


def _blame(step: MadeBy, before: ValueSummary, after: Reading) -> MadeBy:
    return dataclasses.replace(step, before=before, after=after.summary)
