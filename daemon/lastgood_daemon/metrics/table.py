"""A metric is one entry in a table: its type, name, help and labels, and how to read it from its subject."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from prometheus_client import core

Subject = TypeVar("Subject")
GAUGE, COUNTER = core.GaugeMetricFamily, core.CounterMetricFamily


@dataclass(frozen=True)
class Metric(Generic[Subject]):
    """One exported metric. With `labels`, `read` gives a number for each label value, or for each tuple of them.

    None has no sample: what was not measured is never exported as 0.
    """

    kind: type[core.GaugeMetricFamily | core.CounterMetricFamily]  # a counter's name gets `_total`
    name: str  # after `lastgood_`
    help: str
    read: Callable[[Subject], float | Mapping[Any, float | None] | None]
    labels: tuple[str, ...] = ()


def export(
    table: Iterable[Metric[Subject]], labels: Sequence[str], subjects: Mapping[Any, Subject]
) -> Iterator[core.Metric]:
    """Yields a table's metrics. Each subject's key is a tuple of its values of `labels`, which they all have."""
    for metric in table:
        family = metric.kind(f"lastgood_{metric.name}", metric.help, labels=[*labels, *metric.labels])
        for shared, subject in subjects.items():
            found = metric.read(subject)
            for own, value in found.items() if isinstance(found, Mapping) else [((), found)]:
                if value is not None:
                    family.add_metric([*shared, *(own if isinstance(own, tuple) else [own])], value)
        yield family
