"""Reads the figures in an allocator's error."""

import re
from dataclasses import dataclass, field

from lastgood.records.memory import OtherProcess

_SIZE = r"(\d{1,20}(?:\.\d{1,9})?) (bytes|[KMGTP]iB)"
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")
_PROCESS = re.compile(rf"Process (\d{{1,10}}) has {_SIZE} memory in use")
_NOTABLE_SHARE = 0.1  # of a GPU


@dataclass
class Refusal:
    """A failed allocation. All but `requested` is known on a GPU only."""

    requested: int | None
    limit: int | None = None  # what torch could have had in all
    unused: int | None = None
    others: list[OtherProcess] = field(default_factory=list)


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * 1024 ** _UNITS.index(unit))


def read_refusal(message: str) -> Refusal:
    """Gives the unused reserve and other processes only where they hold a good part, and what was missing."""

    def size(pattern: str) -> int | None:
        return _bytes(*found.groups()) if (found := re.search(pattern.format(_SIZE), message)) else None

    requested, free, allowed = size("to allocate {}"), size("of which {} is free"), size("{} allowed")
    allocated, unused = size("{} is allocated by PyTorch"), size("{} is reserved by PyTorch but unallocated")
    if requested is None or free is None or allocated is None or unused is None:
        return Refusal(requested)
    reserved = allocated + unused
    limit = min(reserved + free, allowed or reserved + free)
    others = [OtherProcess(pid=int(pid), used=_bytes(*used)) for pid, *used in _PROCESS.findall(message)]
    if others and "this process has" not in message:  # in a container, NVML knows this one by another id
        others.remove(min(others, key=lambda other: (other.used < reserved, abs(other.used - reserved))))
    held, missing = sum(other.used for other in others), reserved + requested - limit
    are_in_the_way = limit != allowed and held >= max(missing, _NOTABLE_SHARE * (limit + held))
    is_fragmented = unused >= max(requested, _NOTABLE_SHARE * limit)
    return Refusal(requested, limit, unused if is_fragmented else None, others if are_in_the_way else [])
