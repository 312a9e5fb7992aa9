"""torchdata's StatefulDataLoader: a DataLoader with an `__iter__` and a worker loop of its own."""

import functools

from lastgood.intercept.loaders import torch_data, workers
from lastgood.intercept.patch import Patch

_MODULE = "torchdata.stateful_dataloader.stateful_dataloader"
_LOOP = workers.Loop(_MODULE, _MODULE, "torchdata.stateful_dataloader.worker")
_iterate = functools.partial(torch_data.iterate, loop=_LOOP)
PATCHES = (
    Patch(f"{_MODULE}:StatefulDataLoader.__iter__", _iterate, "opens a pass over a loader", is_optional=True),
    Patch(
        f"{_MODULE}:_StatefulMultiProcessingDataLoaderIter._process_data",
        torch_data.receive,
        "takes a worker's notes off a batch",
        is_optional=True,
    ),
)
