"""Accelerate's loaders, which HF Trainer uses too. One fetches ahead, and the other slices what rank 0 sends."""

import functools

from lastgood.intercept.loaders import passes
from lastgood.intercept.loaders.torch_data import TorchLoader
from lastgood.intercept.patch import Patch

_MODULE = "accelerate.data_loader:"
_yields_slices = functools.partial(passes.yields_batches, adapter=TorchLoader)
PATCHES = (
    Patch(f"{_MODULE}DataLoaderShard.__iter__", passes.fetches_ahead, "sees which batch is next", is_optional=True),
    Patch(f"{_MODULE}DataLoaderDispatcher.__iter__", _yields_slices, "sees each rank's slice", is_optional=True),
)
