"""WebDataset's WebLoader: a DataLoader with further stages, which often shuffle its samples into other batches."""

import copy
import functools
from typing import Any

from lastgood.batches.loaders import Loader
from lastgood.intercept.loaders import passes
from lastgood.intercept.patch import Patch


def _without_batching(dataset: Any) -> Any:
    stages = getattr(dataset, "pipeline", None)
    if not stages or getattr(getattr(stages[-1], "f", None), "__name__", "") != "_batched":
        return dataset
    (samples := copy.copy(dataset)).pipeline = stages[:-1]
    return samples


class WebLoader(Loader):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.dataset = _without_batching(getattr(loader.pipeline[0], "dataset", None))
        self.key = f"{self.key}/{len(getattr(self.dataset, 'pipeline', ()))}+{len(loader.pipeline)} stages"


_iterate = functools.partial(passes.yields_batches, adapter=WebLoader)
PATCHES = (Patch("webdataset.compat:WebLoader.__iter__", _iterate, "sees each final batch", is_optional=True),)
