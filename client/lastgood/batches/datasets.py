"""What a dataset can tell about a sample: where it lies inside Subset and ConcatDataset, and its listed file."""

import bisect
import os
import zlib
from typing import Any

from torch.utils.data import ConcatDataset, Subset, TensorDataset

_NAME_ATTRIBUTES = (
    *("samples", "imgs", "paths", "files", "filenames", "file_names", "file_paths", "image_paths", "img_paths"),
    *("image_files", "im_files", "images", "items", "names", "ids"),
)
MAX_NAME = 300
_PROBES = 16


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except Exception:  # datasets without a length raise what they like
        return None


def resolve(dataset: Any, index: int) -> list[tuple[Any, int]]:
    """The dataset and index at each level, outermost first."""
    levels = [(dataset, index)]
    while len(levels) < 16:
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif isinstance(dataset, ConcatDataset):
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        else:
            break
        levels.append((dataset, index))
    return levels


def index_of(dataset: Any, inner: Any, position: int) -> int | None:
    """The reverse of `resolve`: the index under which a dataset gives that sample of one inside it."""
    if isinstance(dataset, Subset):
        wanted = index_of(dataset.dataset, inner, position)
        return next((index for index, at in enumerate(dataset.indices) if int(at) == wanted), None)
    if isinstance(dataset, ConcatDataset):
        parts = zip((0, *dataset.cumulative_sizes), dataset.datasets, strict=False)
        return next((start + at for start, part in parts if (at := index_of(part, inner, position)) is not None), None)
    return position if dataset is inner else None


def innermost(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return innermost(dataset.dataset)
    return (
        [inner for part in dataset.datasets for inner in innermost(part)]
        if isinstance(dataset, ConcatDataset)
        else [dataset]
    )


def listed_name(dataset: Any, index: int) -> str | None:
    for attribute in _NAME_ATTRIBUTES:
        listing = getattr(dataset, "__dict__", {}).get(attribute)
        if isinstance(listing, list | tuple) and len(listing) == length_of(dataset):
            entry = listing[index]
            entry = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(entry, str | os.PathLike):
                return os.fspath(entry)[:MAX_NAME]
    return None


def lists_its_samples(dataset: Any) -> bool:
    """Whether the order of its samples shows without loading one."""
    return (isinstance(dataset, TensorDataset) and dataset.tensors[0].is_cpu) or listed_name(dataset, 0) is not None


def listing(dataset: Any) -> str | None:
    """Changes with the dataset's length, its split and the order of its files. It loads no sample."""
    size, probes = length_of(dataset) or 0, []
    try:
        for index in range(0, size, -(-size // _PROBES) or 1):
            inner, position = resolve(dataset, index)[-1]
            probes.append((position, os.path.basename(listed_name(inner, position) or "")))
    except Exception:  # a subclass of Subset may keep its indices in any way
        return None
    return f"{size}-{zlib.crc32(ascii(probes).encode()):08x}"
