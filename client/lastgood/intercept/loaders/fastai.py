"""fastai's DataLoader. It shuffles its own indices, and has torch's workers read it as a stream of whole batches."""

import functools
import sys
import weakref
from typing import Any

from lastgood.batches.loaders import Loader
from lastgood.intercept.loaders import passes
from lastgood.intercept.patch import Patch


def _collate(reference: "weakref.ref[Any]", items: list[Any]) -> Any:
    loader: Any = reference()
    to_device = sys.modules["fastai.torch_core"].to_device
    batch = loader.do_batch([loader.after_item(item) for item in items])
    return loader.after_batch(batch if loader.device is None else to_device(batch, loader.device))


class FastaiLoader(Loader):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.key = (
            f"{type(loader).__name__}[{loader.n or ''}]/{loader.bs}/{'shuffled' if loader.shuffle else 'in order'}"
        )
        self.batch_size = self.usual_size = loader.bs
        self.drop_last = loader.drop_last
        # A subclass that makes its own items, as a language model's does, has indices that are not its dataset's.
        if loader.indexed and loader.bs and loader.create_item.__module__ == "fastai.data.load":
            self.dataset, self.has_indices = loader.dataset, True
            self.collate_fn = functools.partial(_collate, weakref.ref(loader))

    def indices_at(self, position: int) -> Any:
        order, size = vars(self.original()).get("_DataLoader__idxs"), self.batch_size or 0
        return list(order[position * size : (position + 1) * size]) if self.has_indices and order else None


_iterate = functools.partial(passes.yields_batches, adapter=FastaiLoader)
PATCHES = (Patch("fastai.data.load:DataLoader.__iter__", _iterate, "sees each batch", is_optional=True),)
