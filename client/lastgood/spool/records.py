"""What each ring's records must hold. A reader takes any other record for one that was never written."""

from collections.abc import Callable
from typing import Any

Check = Callable[[Any], bool]


def _whole(value: Any) -> bool:
    return type(value) is int and -(1 << 63) <= value < 1 << 63


def _count(value: Any) -> bool:
    return _whole(value) and value >= 0


def _number(value: Any) -> bool:
    return isinstance(value, float) or _whole(value)


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _switch(value: Any) -> bool:
    return isinstance(value, bool)


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _field(value: Any) -> bool:
    match value:
        case [str(), str(), shape, *figures]:
            return _list_of(_count)(shape) and all(figure is None or _is_figure(figure) for figure in figures)
    return False


def _is_figure(value: Any) -> bool:
    return _number(value) or (isinstance(value, int) and 0 <= value < 1 << 64)


_SHAPES: dict[str, dict[str, Check]] = {
    "fetches": {"fields": _list_of(_field), "wait": _number, "file": _optional(_text), "source": _text},
    "steps": {
        "fetches": _list_of(_count),
        "time": _number,
        "epoch": _optional(_whole),
        "training": _switch,
        "rates": _list_of(_optional(_number)),
        "rng": _optional(_count),
    },
    "ends": {
        "values": lambda value: isinstance(value, dict) and all(map(_optional(_is_figure), value.values())),
        "on_device": _list_of(_text),
        **dict.fromkeys(("seconds", "forward", "hook"), _optional(_number)),
    },
    "events": {
        "kind": _text,
        "time": _number,
        "values": _optional(_list_of(_is_figure)),
        "samples": _optional(_list_of(_whole)),
        "skipped": _optional(lambda value: _count(value) and value < 1 << 32),
        **dict.fromkeys(("step", "skipped_so_far"), _optional(_count)),
        **dict.fromkeys(("message", "field"), _optional(_text)),
    },
}


# A rank writes these records in every step, and as bare tuples they take half the time to pack.
KEYS = {
    "fetches": ("source", "kind", "ordinal", "pass", "position", "file", "wait", "fields", "rng", "in_order", "epoch"),
    "steps": ("fetches", "rng", "time", "epoch", "training", "rates", "at_fetch", "episode"),
    "ends": ("seconds", "forward", "hook", "values", "on_device"),
}


def with_keys(ring: str, record: Any) -> Any:
    keys = KEYS.get(ring, ())
    return dict(zip(keys, record, strict=True)) if type(record) is tuple and len(record) == len(keys) else record


def is_well_formed(ring: str, record: Any) -> bool:
    return isinstance(record, dict) and all(check(record.get(key)) for key, check in _SHAPES.get(ring, {}).items())
