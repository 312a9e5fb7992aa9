"""Turns a stored log into plain bytes, a bounded piece at a time."""

import codecs
import itertools
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

_CHUNK = 256 << 10
_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh91AY&SY": "bzip2",
}
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,200}(?:\x07|\x1b\\)|\([A-Z0-9])")
_OPEN_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]?|\][^\x07\x1b\n]{0,200}\x1b?|\()?\Z")


def decoded_chunks(stream: BinaryIO) -> Iterator[bytes]:
    """Yields the stream as UTF-8, or as it is if it is neither gzip nor UTF-16. Never seeks."""
    head, chunks = _peek(iter(lambda: stream.read(_CHUNK), b""))
    if head.startswith(_GZIP):
        head, chunks = _peek(_gunzip(chunks))
    for magic, name in _OTHER_ARCHIVES.items():
        if head.startswith(magic):
            raise ValueError(f"the log is compressed with {name}: unpack it first")
    encoding = _utf16_encoding(head)
    if encoding is None:
        yield from chunks
    else:
        yield from (text.encode() for text in codecs.iterdecode(chunks, encoding, errors="replace"))


def without_escapes(data: bytes) -> tuple[bytes, bytes]:
    """Returns data without colours and NULs, and the unfinished escape at its end, if there is one.

    Without its NULs, UTF-16 that was appended to a log in another encoding is readable too.
    """
    if b"\0" in data:
        data = data.translate(None, b"\0")
    if b"\x1b" not in data:
        return data, b""
    data = _ESCAPE.sub(b"", data)
    unfinished = _OPEN_ESCAPE.search(data, max(len(data) - 256, 0))
    return (data[: unfinished.start()], unfinished[0]) if unfinished else (data, b"")


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    while len(head) < 1024 and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head[:1024], itertools.chain([head], chunks)


def _utf16_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # A log is mostly ASCII, and in UTF-16 every other byte of that is NUL.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Decompresses all that a gzip file holds, even if it is truncated, which the gzip module does not."""
    member = zlib.decompressobj(31)
    try:
        for data in chunks:
            while data:
                if member.eof:
                    if not (data := data.lstrip(b"\0")):
                        break
                    member = zlib.decompressobj(31)
                yield member.decompress(data, _CHUNK)
                data = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        raise ValueError(f"the log is a damaged gzip file: {str(error).rpartition(': ')[2]}") from error
