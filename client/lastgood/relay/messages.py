"""Step statistics, asserts and memory as protobuf messages."""

import contextlib
from collections.abc import Iterable
from typing import Any

from lastgood.records.spool import Notice
from lastgood.records.steps import FieldStatistics, StepStatistics
from lastgood.relay.memory import MemoryWatch
from lastgood.spool.reader import RANGE_PARTS
from lastgood_protos import v1

_PLAIN = ("step", "time", "epoch", "training", "confirmed", "guarded", "sent_bad_shards")
_OPTIONAL = (
    *("loss", "gradient_norm", "loss_scale", "learning_rate"),
    *("step_seconds", "forward_seconds", "data_wait_seconds", "hook_seconds", "shared_update"),
)
_ASSERT = ("kind", "step", "time", "message", "field", "values", "samples", "skipped")


def wire_text(text: str) -> str:
    """The text without lone surrogates, which file names can hold and protobuf refuses."""
    return text.encode(errors="replace").decode()


def _message(kind: Any, values: dict[str, Any]) -> Any:
    """Builds a message. Protobuf takes None for a field that is not set."""
    return kind(**{name: wire_text(value) if isinstance(value, str) else value for name, value in values.items()})


def step_messages(steps: Iterable[StepStatistics]) -> list[Any]:
    """The steps as messages, without any that holds a number beyond protobuf's range."""
    messages = []
    for step in steps:
        with contextlib.suppress(ValueError, OverflowError):
            fields = [_message(v1.FieldStatistics, vars(field)) for field in step.fields]
            messages.append(_message(v1.StepStatistics, vars(step) | {"fields": fields}))
    return messages


def assert_messages(number: int, notice: Notice) -> list[Any]:
    """One, or none for the same reason."""
    with contextlib.suppress(ValueError, OverflowError):
        return [_message(v1.Assert, {name: getattr(notice, name) for name in _ASSERT} | {"number": number})]
    return []


def pool_messages(memory: MemoryWatch) -> list[Any]:
    left = {pool: forecast.seconds_left for pool, forecast in memory.forecasts.items()}
    newest = {pool: level for pool, levels in list(memory.levels.items()) for level in levels[-1:]}
    return [
        v1.MemoryPool(name=pool, used=level.used, limit=level.limit, seconds_left=left.get(pool))
        for pool, level in newest.items()
    ]


def _present(message: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(message, name) if message.HasField(name) else None for name in names}


def step_statistics(message: Any) -> StepStatistics:
    fields = [
        FieldStatistics(name=f.name, dtype=f.dtype, shape=list(f.shape), **_present(f, RANGE_PARTS))
        for f in message.fields
    ]
    plain = {name: getattr(message, name) for name in _PLAIN}
    return StepStatistics(**plain, **_present(message, _OPTIONAL), fields=fields)
