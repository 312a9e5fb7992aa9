"""Compares JSON with a golden: each golden key must be there with its value. New keys are allowed."""

import math
import re
from decimal import Decimal

_DECIMAL = re.compile(r"(\d+\.\d+(?:e[-+]?\d+)?|\b\d+e[-+]?\d+\b)")
_TOLERANCE = 1e-4


def _same_text(golden, found):
    """Another CPU may round the last digit of a printed float the other way."""
    ours, theirs = _DECIMAL.split(golden), _DECIMAL.split(found)
    if ours[::2] != theirs[::2]:
        return False
    for a, b in zip(map(Decimal, ours[1::2]), map(Decimal, theirs[1::2]), strict=True):
        last_digit = Decimal(1).scaleb(min(a.as_tuple().exponent, b.as_tuple().exponent))
        if abs(a - b) > last_digit and not math.isclose(a, b, rel_tol=_TOLERANCE):
            return False
    return True


def _same(golden, found, rounding):
    if type(golden) is not type(found):
        return False
    if rounding and isinstance(golden, float):
        return math.isclose(golden, found, rel_tol=_TOLERANCE, abs_tol=1e-6)
    return golden == found or (rounding and isinstance(golden, str) and _same_text(golden, found))


def differences(golden, found, path="", *, rounding=False):
    if isinstance(golden, dict) and isinstance(found, dict):
        for key, value in golden.items():
            if key in found:
                yield from differences(value, found[key], f"{path}.{key}", rounding=rounding)
            else:
                yield f"{path}.{key}: missing, was {value!r:.300}"
    elif isinstance(golden, list) and isinstance(found, list):
        for at, pair in enumerate(zip(golden, found, strict=False)):
            yield from differences(*pair, f"{path}[{at}]", rounding=rounding)
        yield from (f"{path}[{at}]: missing, was {golden[at]!r:.300}" for at in range(len(found), len(golden)))
        yield from (f"{path}[{at}]: new, {found[at]!r:.300}" for at in range(len(golden), len(found)))
    elif not _same(golden, found, rounding):
        yield f"{path}: was {golden!r}, is {found!r}"


def check(golden, found, *, rounding=False):
    """Fails with the path of each difference."""
    __tracebackhide__ = True
    if lines := list(differences(golden, found, rounding=rounding)):
        raise AssertionError("\n".join([f"{len(lines)} differences from the golden:", *lines]))
