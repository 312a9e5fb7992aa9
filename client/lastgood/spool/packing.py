"""How a rank hands plain data to its relay: a length, a checksum, then marshal's bytes.

JSON spends most of a small step's budget on printing floats. marshal trusts its input, hence the checksum;
only a spool's owner reads it, and nothing in this form leaves the spool.
"""

import marshal
import struct
from typing import Any
from zlib import crc32

HEAD = struct.Struct("<II")
_VERSION = 2  # later ones keep a table of the objects seen so far, which costs more than it saves here


def pack(value: Any) -> bytes:
    """For None, and exactly bool, int, float, str, list, tuple and dict: no subclasses."""
    data = marshal.dumps(value, _VERSION)
    return HEAD.pack(len(data), crc32(data)) + data


def unpack(packed: bytes) -> Any:
    """None unless it is whole."""
    data = packed[HEAD.size :]
    if not data or HEAD.unpack_from(packed) != (len(data), crc32(data)):
        return None
    try:
        return marshal.loads(data)
    except (EOFError, ValueError, TypeError):
        return None
