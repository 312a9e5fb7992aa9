"""Sees the batches of a script that takes its loader's apart and collates the rows again, as in a shuffle buffer."""

import functools
from collections.abc import Callable
from typing import Any

from lastgood.batches.refetch import loading
from lastgood.intercept.boundary import boundary
from lastgood.intercept.patch import Patch
from lastgood.intercept.threads import may_be_watched, watched
from lastgood.tensors.torch_private import never_compile


def _collate(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @never_compile
    def collate(*args: Any, **kwargs: Any) -> Any:
        if loading.is_active or watched.busy or not (boundary.tracker.regrouped and may_be_watched()):
            return original(*args, **kwargs)
        loading.is_active = True  # it calls itself for each field
        try:
            batch = original(*args, **kwargs)
        finally:
            loading.is_active = False
        return batch if (other := boundary.run(boundary.tracker.collated, batch)) is None else other

    return collate


PATCH = Patch("torch.utils.data._utils.collate:collate", _collate, "sees a batch that is collated after its loader")


@functools.cache
def install() -> None:
    """Applies the patch once a script has shown that it regroups, so that no other pays for it."""
    PATCH.apply()
