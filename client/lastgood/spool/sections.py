"""Named byte strings packed into one: the form in which RNG states travel."""

import struct

_HEAD = struct.Struct("<8sI")


def pack(sections: dict[str, bytes]) -> bytes:
    return b"".join(_HEAD.pack(name.encode(), len(data)) + data for name, data in sections.items())


def unpack(packed: bytes) -> dict[str, bytes]:
    sections, position = {}, 0
    while position + _HEAD.size <= len(packed):
        name, size = _HEAD.unpack_from(packed, position)
        position += _HEAD.size + size
        if position <= len(packed):
            sections[name.rstrip(b"\0").decode(errors="replace")] = packed[position - size : position]
    return sections
