"""Traces the fetch of one sample, and names the step of its pipeline at which a valid value became invalid.

A step is a torch op, a call into an image library, or a statement of the user's code, which covers NumPy. The
tracer only looks: it runs none of the dataset's code, and if it fails or tires it stops and names nothing.
"""

import contextlib
import sys
from collections.abc import Iterator

import torch

from lastgood.batches import opened_files
from lastgood.records.conclusions import MadeBy
from lastgood.replay.tracing.flow import Flow
from lastgood.replay.tracing.native_steps import TorchOps, opencv_traced
from lastgood.replay.tracing.validity import Validity, culprit
from lastgood.system import frames
from lastgood.tensors.torch_private import dispatch_modes_enabled


class Tracer:
    """Pass `around` to `refetch.samples_of`, then read `made_by`."""

    def __init__(self, row: int, validity: Validity) -> None:
        self.made_by: MadeBy | None = None
        self.saw_invalid = False  # the field's invalid values, in what the traced code returned
        self.problem: str | None = None  # why the trace stopped early
        self._row, self._validity = row, validity

    @contextlib.contextmanager
    def around(self, row: int) -> Iterator[None]:
        if row != self._row:
            yield
            return
        flow = Flow(self._validity)

        def on_open(_path: str) -> None:
            if flow.calls:
                flow.calls[-1].opened_file = True

        with contextlib.ExitStack() as stack:
            stack.enter_context(opencv_traced(flow))
            stack.enter_context(dispatch_modes_enabled())  # a batch from no loader is diagnosed behind the boundary
            stack.enter_context(TorchOps(flow))
            torch.zeros(())  # the first op under a mode imports much of torch, which is slow when traced
            stack.enter_context(opened_files.seen(on_open))
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(flow.on_call)
            yield
        parts = self._validity.field_in(flow.sample)
        self.made_by, self.problem, self.saw_invalid = culprit(parts), flow.problem, bool(parts)
        if self.made_by:
            self.made_by.source = frames.source_around(self.made_by, reach=2)
