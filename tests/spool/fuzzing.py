"""Seeded ways to damage JSON documents and bytes."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)

_SCALARS = st.sampled_from([None, True, -1, 0, 3, 1 << 40, 1 << 70, 0.5, float("nan"), "", "x", "../x", "\ud800", "\0"])
VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def damaged(draw, document):
    """The document with one part, at any depth, replaced or removed."""
    document = copy.deepcopy(document)
    places = list(_places(document))
    holder, key = places[draw(st.integers(0, len(places) - 1))]
    if draw(st.booleans()):
        holder[key] = draw(VALUES)
    else:
        del holder[key]
    return document


@st.composite
def damaged_bytes(draw, data):
    """Cut short, or with a stretch overwritten."""
    at, patch = draw(st.integers(0, len(data) - 1)), draw(st.binary(max_size=8))
    return data[:at] + (patch + data[at + len(patch) :] if patch else b"")
