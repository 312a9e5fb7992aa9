"""Decides which fetched batch a forward pass trains on, since many loops fetch ahead.

Tensor identity decides where it survives. A move to the GPU loses it, and then the order of fetches does.
"""

import itertools
from collections.abc import Callable
from typing import Any

from lastgood.batches.sources import Fetch, Pass
from lastgood.batches.structure import tensors_in
from lastgood.system import frames
from lastgood.tensors.torch_private import is_split_into_rows, view_bases

_MAX_LOOK_AHEAD = 3


def _fetches_ahead(pass_: Pass, waiting: list[Fetch]) -> bool:
    """Whether the batches before a pass's first step were fetched ahead, and not skipped by the loop."""
    if pass_.held or (pass_.ended and waiting[0].is_alive):  # the latter is `list(loader)`
        return True
    if len(set(pass_.callers)) == 1 and frames.is_running(pass_.callers[0]):
        return False  # the training loop's own `for`
    return len(waiting) <= _MAX_LOOK_AHEAD or waiting[0].is_alive


def _skipped(waiting: list[Fetch]) -> list[Fetch]:
    """The batches that were asked for before the loop began, and that are gone without a copy on the GPU."""
    noted = [(fetch, *fetch.asked) for fetch in waiting if fetch.asked]
    return [
        fetch
        for (fetch, call, allocations), (_, _, by_next) in itertools.pairwise(noted)
        if 0 < allocations == by_next and call[1:] != noted[-1][1][1:] and not fetch.is_alive
    ]


class Binder:
    def __init__(self, on_drop: Callable[[Fetch], object]) -> None:
        self.pending: list[Fetch] = []
        self._on_drop = on_drop

    def drop(self, fetches: list[Fetch]) -> None:
        """Gives up batches that will never be trained on."""
        self.pending = [fetch for fetch in self.pending if fetch not in fetches]
        for fetch in fetches:
            self._on_drop(fetch)

    def notice_regrouping(self, pass_: Pass) -> None:
        """Looks, before a pass's first step, whether the script has put its last batch's rows aside one by one."""
        waiting = self.of_pass(pass_)
        tensors = (reference() for fetch in waiting[-1:] for reference in fetch.tensors)
        if any(tensor is not None and is_split_into_rows(tensor) for tensor in tensors):
            pass_.is_regrouped = True
            self.drop(waiting)

    def of_pass(self, pass_: Pass) -> list[Fetch]:
        return [fetch for fetch in self.pending if fetch.pass_ is pass_]

    def next_up(self, pass_: Pass) -> Fetch:
        return self.of_pass(pass_)[0 if pass_.in_order else -1]

    def match(self, inputs: Any) -> Fetch | None:
        ids = set(map(id, view_bases(tensors_in(inputs))))
        return next((fetch for fetch in self.pending if fetch.is_among(ids)), None)

    def bind(self, inputs: Any, current: list[Fetch], step_is_over: bool) -> list[Fetch]:
        """The batches that begin a new step with this forward pass; none if the current step goes on."""
        only = self.pending[0]
        if len(self.pending) == 1 and only.fresh and not only.pass_.in_order:
            self.pending = []
            only.pass_.bound += 1
            return [only]
        chosen = self.match(inputs)
        if chosen is not None:
            self._learn_from(chosen)
        else:
            chosen = self._by_order(inputs, current, step_is_over)
        return self._take(chosen) if chosen else []

    def _learn_from(self, matched: Fetch) -> None:
        pass_, waiting = matched.pass_, self.of_pass(matched.pass_)
        pass_.by_identity = True
        pass_.in_order |= matched is not waiting[-1]

    def _by_order(self, inputs: Any, current: list[Fetch], step_is_over: bool) -> Fetch | None:
        fresh = [fetch for fetch in self.pending if fetch.fresh]
        if fresh:
            pass_ = fresh[-1].pass_
        elif current and self.of_pass(current[0].pass_):
            pass_ = current[0].pass_
        else:
            return None
        if not pass_.bound:
            self.drop(_skipped(self.of_pass(pass_)))
        waiting = self.of_pass(pass_)
        if len(waiting) > 1 and (pass_.bound == 0 or pass_.held):
            pass_.in_order = _fetches_ahead(pass_, waiting)
            pass_.in_bursts = pass_.held or len(waiting) > 2
        if pass_.in_order and any(fetch.pass_ is pass_ for fetch in current):
            ids = set(map(id, view_bases(tensors_in(inputs))))
            same_batch = pass_.by_identity or any(fetch.is_among(ids) for fetch in current)
            if same_batch or not step_is_over or not (fresh or pass_.in_bursts or pass_.ended):
                return None
        return self.next_up(pass_)

    def _take(self, chosen: Fetch) -> list[Fetch]:
        """A loop over `zip(a, b)` has one batch of each loader in its step."""
        source = chosen.pass_.source
        if not chosen.pass_.bound and not chosen.pass_.is_over:
            before = self.pending[: self.pending.index(chosen)]  # `next(iter(loader))`, to look at a batch
            self.drop([fetch for fetch in before if fetch.pass_.is_over and not fetch.pass_.bound])
        others = {fetch.pass_: None for fetch in self.pending if fetch.fresh and fetch.pass_.source is not source}
        taken = [chosen, *(self.next_up(pass_) for pass_ in others if not pass_.ended)]
        for fetch in taken:
            earlier = self.pending[: self.pending.index(fetch)]
            self.drop([other for other in earlier if other.pass_.source is fetch.pass_.source])
            self.pending.remove(fetch)
            fetch.pass_.bound += 1
        self.drop([fetch for fetch in self.pending if fetch.pass_.is_over and not fetch.pass_.in_order])
        for fetch in self.pending:
            fetch.fresh = False
        return taken
