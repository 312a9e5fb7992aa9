"""The fail-open boundary: whatever goes wrong behind it, training goes on after one warning."""

import contextlib
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, Concatenate

from lastgood.steps.observer import Answer, Arguments, Observer
from lastgood.steps.tracker import StepTracker
from lastgood.tensors.torch_private import (
    DisableTorchDispatch,
    DisableTorchFunction,
    dispatch_mode_count,
    never_compile,
    set_eval_frame,
)


class Boundary:
    def __init__(self) -> None:
        self.watch()

    def watch(self, *observers: Observer) -> StepTracker:
        """Starts afresh, as a forked child must: a thread that it lacks may hold the lock."""
        self.tracker = StepTracker()
        self.tracker.set_observers(*observers)
        self._is_fresh = True
        self._lock = threading.RLock()  # a prefetching thread may fetch while the training thread steps
        return self.tracker

    @never_compile
    def run(
        self, work: Callable[Arguments, Answer], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Answer | None:
        """Does our work unseen by torch.compile and by the script's own torch modes. None if it was not done."""
        if not (tracker := self.tracker).observers:
            return None
        compiling, started = set_eval_frame(None), perf_counter()
        try:
            with self._lock, DisableTorchFunction():
                if self._is_fresh:
                    self._is_fresh = False
                    tracker.tell(Observer.first_call)
                if not dispatch_mode_count():  # a tensor subclass such as DTensor needs its own dispatch
                    return work(*args, **kwargs)
                with DisableTorchDispatch():
                    return work(*args, **kwargs)
        except Exception as error:
            tracker.fail(error)
            return None
        finally:
            tracker.seconds += perf_counter() - started
            set_eval_frame(compiling)

    @never_compile
    def tell(
        self, event: Callable[Concatenate[Any, Arguments], Any], *args: Arguments.args, **_: Arguments.kwargs
    ) -> Any:
        """Passes on an event that the tracker itself has no use for."""
        tell: Callable[..., Any] = self.tracker.tell
        return self.run(tell, event, *args)

    def tell_ending(self, event: Callable[..., None], *args: Any) -> None:
        """Observers that have stopped hear this too. Nothing that any of them does can change how the process ends."""
        for observer in (*self.tracker.stopped, *(self.tracker.observers if self._is_fresh else ())):
            with contextlib.suppress(Exception):
                getattr(observer, event.__name__)(*args)
        with contextlib.suppress(Exception):
            if not self._is_fresh:  # an ending is no first call
                self.tell(event, *args)

    def giving_up(self, error: BaseException | None) -> None:
        """Tells the tracker that the script has raised, or asks for a failing exit."""
        with contextlib.suppress(Exception):
            if self.tracker.step:
                self.run(self.tracker.giving_up, error)


boundary = Boundary()
