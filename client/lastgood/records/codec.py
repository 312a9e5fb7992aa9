"""Records as JSON, and back with every type checked.

It is written here because it runs in ranks and replays, whose environment may hold nothing but torch and NumPy.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from enum import Enum
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from lastgood.errors import LastgoodError

Record = TypeVar("Record")
_PLAIN = frozenset({type(None), bool, int, str, bytes})
_NON_FINITE = ("nan", "inf", "-inf")  # JSON has no such numbers, and `float()` reads these


def omitted(default: Any = None) -> Any:
    """A field whose key is left out while it has its default."""
    return dataclasses.field(default=default, metadata={"omitted": True})


def verbatim() -> Any:
    """An omitted field that holds plain JSON already, perhaps a great deal of it."""
    return dataclasses.field(default=None, metadata={"omitted": True, "verbatim": True})


def inline() -> Any:
    """An optional record whose keys stand among its owner's."""
    return dataclasses.field(default=None, metadata={"omitted": True, "inline": True})


class _Field(NamedTuple):
    name: str
    key: str
    hint: Any
    is_required: bool
    is_inline: bool
    omitted_at: Any
    is_verbatim: bool
    as_is: frozenset[type]  # values of these types need no reader, which halves the time of a long list


class _MismatchError(Exception):
    """A value of the wrong type. The arguments are the keys that lead to it, outermost first."""


def _as_is(hint: Any) -> frozenset[type]:
    kinds = frozenset(get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint])
    return kinds if kinds <= _PLAIN else kinds & {type(None), bool, int, float}  # a text may stand for another type


@functools.cache
def _fields(kind: Any) -> tuple[_Field, ...]:
    hints = get_type_hints(kind)
    return tuple(
        _Field(
            field.name,
            field.name.rstrip("_"),  # `pass` is a keyword
            hints[field.name],
            field.default is field.default_factory is dataclasses.MISSING,
            "inline" in field.metadata,
            field.default if "omitted" in field.metadata else dataclasses.MISSING,
            "verbatim" in field.metadata,
            _as_is(hints[field.name]),
        )
        for field in dataclasses.fields(kind)
    )


def to_json(value: Any) -> Any:
    """The strict JSON of a record, or of any container of records."""
    return value if type(value) in _PLAIN else _writer(value.__class__)(value)


def _write_record(fields: tuple[_Field, ...], record: object) -> dict[str, Any]:
    encoded, values = {}, vars(record)
    for name, key, _, _, is_inline, omitted_at, is_verbatim, _ in fields:
        if (value := values[name]) is omitted_at:
            continue
        if is_inline:
            encoded.update(to_json(value))
        else:
            encoded[key] = value if type(value) in _PLAIN or is_verbatim else _writer(value.__class__)(value)
    return encoded


@functools.cache
def _writer(kind: Any) -> Callable[[Any], Any]:
    if issubclass(kind, float):
        return lambda value: float(value) if math.isfinite(value) else str(value)
    if issubclass(kind, list | tuple):
        return lambda value: [item if type(item) in _PLAIN else to_json(item) for item in value]
    if issubclass(kind, dict):
        return lambda value: {to_json(key): to_json(item) for key, item in value.items()}
    if issubclass(kind, Enum):
        return str
    is_record = dataclasses.is_dataclass(kind)
    return functools.partial(_write_record, _fields(kind)) if is_record else lambda value: value


def from_json(kind: type[Record], value: Any, what: str) -> Record:
    """Reads a record, and ignores a later release's keys. Raises LastgoodError, naming `what` and the key."""
    try:
        return _reader(kind)(value)  # type: ignore[arg-type]
    except _MismatchError as error:
        problem = f"has no valid {'.'.join(error.args)[:200]}" if error.args else "is malformed"
        raise LastgoodError(f"{what} {problem}") from None


def fields_of(record: object, kind: type) -> dict[str, Any]:
    """The part of a record that `kind` declares, as keyword arguments for another."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(kind)}


def _exactly(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise _MismatchError
    return value


def _read_float(value: Any) -> Any:
    """A label stays a whole number, if it is one that a float can hold."""
    if type(value) is int and value.bit_length() >= sys.float_info.max_exp:
        raise _MismatchError
    return float(value) if value in _NON_FINITE else _exactly(value, float, int)


def _read_member(convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(_exactly(value, str))
    except ValueError:
        raise _MismatchError from None


def _read_either(readers: list[Callable[[Any], Any]], value: Any) -> Any:
    errors = []
    for read in readers:
        try:
            return read(value)
        except _MismatchError as error:
            errors.append(error)
    raise max(errors, key=lambda error: (error.args not in ((), ("kind",)), len(error.args)))  # the nearest miss


def _read_tuple(readers: list[Callable[[Any], Any]], value: Any) -> tuple[Any, ...]:
    if len(_exactly(value, list, tuple)) != len(readers):
        raise _MismatchError
    return tuple(read(item) for read, item in zip(readers, value, strict=True))


def _read_record(kind: Any, value: Any) -> Any:
    given = {}
    _exactly(value, dict)
    for name, key, hint, is_required, is_inline, _, _, as_is in _fields(kind):
        if is_inline:
            group = get_args(hint)[0]
            if any(field.is_required and field.key in value for field in _fields(group)):
                given[name] = _read_record(group, value)
        elif key in value:
            try:
                given[name] = item if type(item := value[key]) in as_is else _reader(hint)(item)
            except _MismatchError as error:
                raise _MismatchError(key, *error.args) from None
        elif is_required:
            raise _MismatchError(key)
    return kind(**given)


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: value
    if origin is Literal:
        return functools.partial(_read_member, lambda value: arguments[arguments.index(value)])
    if origin in (Union, UnionType):
        readers = [_reader(argument) for argument in arguments if argument is not type(None)]
        is_optional = len(readers) < len(arguments)
        return lambda value: None if value is None and is_optional else _read_either(readers, value)
    if origin is tuple and ... not in arguments:
        return functools.partial(_read_tuple, list(map(_reader, arguments)))
    if origin in (list, tuple):
        return lambda value: origin(map(_reader(arguments[0]), _exactly(value, list, tuple)))
    if origin is dict:
        read = _reader(arguments[1])
        return lambda value: {_exactly(key, str): read(item) for key, item in _exactly(value, dict).items()}
    if hint is float:
        return _read_float
    if issubclass(hint, Enum):
        return functools.partial(_read_member, hint)
    return (
        functools.partial(_read_record, hint) if dataclasses.is_dataclass(hint) else lambda value: _exactly(value, hint)
    )
