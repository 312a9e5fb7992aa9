"""Named byte strings packed into one: the form in which RNG states travel."""

import struct
from collections.abc import Mapping

_HEAD = struct.Struct("<8sI")


def pack(sections: Mapping[str, bytes | memoryview]) -> bytes:
    """Two packs of different names can be joined into one."""
    parts: list[bytes | memoryview] = []
    for name, data in sections.items():
        parts += _HEAD.pack(name.encode(), len(data)), data
    return b"".join(parts)


def unpack(packed: bytes) -> dict[str, bytes]:
    sections, position = {}, 0
    while position + _HEAD.size <= len(packed):
        name, size = _HEAD.unpack_from(packed, position)
        position += _HEAD.size + size
        if position <= len(packed):
            sections[name.rstrip(b"\0").decode(errors="replace")] = packed[position - size : position]
    return sections
