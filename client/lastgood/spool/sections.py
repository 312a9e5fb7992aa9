"""Named byte strings packed into one: the form in which RNG states travel."""

import struct

_HEAD = struct.Struct("<8sI")

# torch's CPU generator as it lies in memory, and as `get_state` gives it. Converting can wait until there is a fault.
TWISTER = "twister"
RAW_TWISTER = struct.Struct("=Qi?3xI624I4xf?3xd?7x")
TORCH_STATE = struct.Struct("=QiiQ624Q8xd8xi4xf?3x")


def head(name: str, size: int) -> bytes:
    return _HEAD.pack(name.encode(), size)


def pack(name: str, data: bytes) -> bytes:
    """One section. Join several to make one string of them."""
    return head(name, len(data)) + data


def torch_state(raw: bytes | memoryview) -> bytes:
    *twister, single, has_single, double, has_double = RAW_TWISTER.unpack(raw)
    return TORCH_STATE.pack(*twister, double if has_double else 0, has_double, single if has_single else 0, has_single)


def unpack(packed: bytes) -> dict[str, bytes]:
    sections, position = {}, 0
    while position + _HEAD.size <= len(packed):
        name, size = _HEAD.unpack_from(packed, position)
        position += _HEAD.size + size
        if position <= len(packed):
            sections[name.rstrip(b"\0").decode(errors="replace")] = packed[position - size : position]
    if len(raw := sections.pop(TWISTER, b"")) == RAW_TWISTER.size:
        sections["torch"] = torch_state(raw)
    return sections
