"""The functions that a script has given for naming its samples. They keep no dataset alive."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class _Held:
    dataset: Any
    namer: Callable[[int], str]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # the dataset may be pickled for a worker, and a lambda cannot be


class ScriptNamers:
    """A namer usually refers to its dataset, so the dataset itself has to hold it."""

    def __init__(self) -> None:
        self._by_dataset: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()
        self._of_plain_lists: dict[int, _Held] = {}  # which take neither attributes nor weak references

    def add(self, dataset: Any, namer: Callable[[int], str]) -> None:
        self._by_dataset[id(dataset)] = held = _Held(dataset, namer)
        if isinstance(attributes := getattr(dataset, "__dict__", None), dict):
            attributes["_lastgood_namer"] = held
        else:
            self._of_plain_lists[id(dataset)] = held

    def of(self, dataset: Any) -> Callable[[int], str] | None:
        return held.namer if (held := self._by_dataset.get(id(dataset))) else None
