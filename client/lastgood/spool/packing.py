"""How a rank hands plain data to its relay: a length, a checksum, then marshal's bytes.

JSON spends most of a small step's budget on printing floats. marshal trusts its input, hence the checksum;
only a spool's owner reads it, and nothing in this form leaves the spool.
"""

import marshal
import struct
from typing import Any
from zlib import crc32

from lastgood.errors import LastgoodError
from lastgood.records.codec import Record, from_json

HEAD = struct.Struct("<II")


def pack(plain: Any) -> bytes:
    """Takes JSON, in which bytes and any float may stand. `vars()` of a record with no other inside is such."""
    data = marshal.dumps(plain, 2)  # later versions keep a table of objects, which costs more than it saves
    return HEAD.pack(len(data), crc32(data)) + data


def unpack(kind: type[Record], packed: bytes) -> Record | None:
    """Reads a packed record. None unless it is whole, and of that kind."""
    data = packed[HEAD.size :]
    if not data or HEAD.unpack_from(packed) != (len(data), crc32(data)):
        return None
    try:
        return from_json(kind, marshal.loads(data), "a record")
    except (EOFError, ValueError, TypeError, LastgoodError):
        return None
