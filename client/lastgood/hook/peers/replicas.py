"""What DDP's wrappers tell: whether all ranks must have one gradient, and which parameters got none."""

import re

import torch
from torch.nn.parallel import DistributedDataParallel

from lastgood.intercept import model
from lastgood.records.captures import UnusedParameters
from lastgood.tensors import torch_private

_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([ \d]*)( ?\.\.\.)?")
_MAX_NAMED = 64


def are_alike() -> bool:
    """Whether the replicas should be equal. They need not under local SGD, or with a classifier that is split up."""
    return bool(model.replicas) and all(map(torch_private.averages_all_gradients, model.replicas))


def unused_parameters(error: str, called: torch.nn.Module | None, step: int) -> UnusedParameters | None:
    """Names the parameters in DDP's error, which gives only their places in its list, and only a hundred."""
    wrappers = [each for each in called.modules() if isinstance(each, DistributedDataParallel)] if called else []
    if len(wrappers) != 1 or not (match := _INDICES.search(error)):
        return None
    known, places = torch_private.reduced_parameters(wrappers[0]), list(map(int, match[1].split()))
    if not places or max(places) >= len(known):
        return None
    names = [known[place].replace("_orig_mod.", "") for place in places[:_MAX_NAMED]]
    return UnusedParameters(names=names, are_all=not match[2] and len(names) == len(places), step=step)
