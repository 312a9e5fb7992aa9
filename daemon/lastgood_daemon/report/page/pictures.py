"""Draws a tensor of two or more dimensions as an image or a mask, shrunk so that no bad element is lost."""

import base64
import math
import struct
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from lastgood_daemon.report import words
from lastgood_daemon.report.page.elements import Tensor

MARK = bytes((255, 23, 68))

_SIDE = 256
_CHUNK = 1 << 18
_MAX_RINGS = 24
_MAX_KEYS = 8
_IGNORED = bytes.fromhex("d8dce2")
# No red among them: that is for bad elements.
_CLASSES = [
    bytes.fromhex(colour)
    for colour in ("1f2a44", "3f8efc", "2fbf8f", "f2c94c", "8e7cf0", "56d3e6", "7a8b2e", "8d99ae", "16697a", "b8e986")
]

Cell = tuple[int, int]  # y, x


class Layout(NamedTuple):
    """A tensor as `frames` pictures, of which one is shown."""

    frames: int
    channels: int
    height: int
    width: int
    channels_last: bool = False

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Layout":
        sizes = [size for size in shape if size != 1]
        if len(sizes) > 2 and sizes[-1] <= 4 < sizes[-3]:
            return cls(math.prod(sizes[:-3]), sizes[-1], sizes[-3], sizes[-2], True)
        if len(sizes) > 2 and sizes[-3] == 3:
            return cls(math.prod(sizes[:-3]), 3, sizes[-2], sizes[-1])
        return cls(math.prod(sizes[:-2]), 1, sizes[-2], sizes[-1])

    @property
    def steps(self) -> Cell:
        return -(-self.height // _SIDE), -(-self.width // _SIDE)

    @property
    def line_size(self) -> int:
        return self.width * (self.channels if self.channels_last else 1)

    @property
    def lines_per_frame(self) -> int:
        return self.height * (1 if self.channels_last else self.channels)


@dataclass
class Drawing:
    bad: int  # elements of the whole tensor
    remark: str


@dataclass
class Picture(Drawing):
    png: str  # in base64
    ratio: float
    rings: list[tuple[float, float]]  # y and x, in percent
    legend: list[tuple[str, str]]  # a mask's labels, and their colours
    kind = "picture"


def _scan(tensor: Tensor, layout: Layout) -> tuple[int, int, set[Cell]]:
    """How many elements are bad, the first frame that has any, and the cells of its picture that cover one."""
    line_size, lines = layout.line_size, layout.frames * layout.lines_per_frame
    count, frame, bands = 0, None, dict[int, int]()
    for first in range(0, lines, at_once := max(1, _CHUNK // line_size)):
        flags = tensor.flags(first * line_size, min(at_once, lines - first) * line_size)
        at = flags.find(1)
        count += flags.count(1) if at >= 0 else 0
        while at >= 0:
            start = at - at % line_size
            own_frame, line = divmod(first + at // line_size, layout.lines_per_frame)
            if frame not in (None, own_frame):
                break
            frame, y = own_frame, line % layout.height // layout.steps[0]
            bands[y] = bands.get(y, 0) | int.from_bytes(flags[start : start + line_size], "big")
            at = flags.find(1, start + line_size)
    cell_size, cells = layout.steps[1] * line_size // layout.width, set()
    for y, band in bands.items():
        flags = band.to_bytes(line_size, "big")
        cells |= {(y, x) for x, at in enumerate(range(0, line_size, cell_size)) if 1 in flags[at : at + cell_size]}
    return count, layout.frames // 2 if frame is None else frame, cells


def _plane(tensor: Tensor, layout: Layout, frame: int, channel: int) -> list[float]:
    first_line = frame * layout.lines_per_frame + (0 if layout.channels_last else channel * layout.height)
    step_y, step_x = layout.steps
    wanted = slice(channel, None, step_x * layout.channels) if layout.channels_last else slice(0, None, step_x)
    values: list[float] = []
    for y in range(0, layout.height, step_y):
        values += tensor.values((first_line + y) * layout.line_size, layout.line_size)[wanted]
    return values


def _shades(planes: list[list[float]], dtype: str) -> bytearray:
    finite = [value for plane in planes for value in plane[:: 1 + 6 * (len(plane) > 4096)] if value - value == 0]
    low, high = min(finite, default=0), max(finite, default=0)
    if low >= 0 and (high == low <= 1 or 0.25 < high <= 1 or (dtype == "uint8" and high > 63)):
        low, high = 0, 1 if high <= 1 else 255  # the usual ranges keep their brightness
    scale = 255 / (high - low) if 1e-300 < high - low < math.inf else 0.0
    pixels = bytearray(3 * len(planes[0]))
    shaded = [
        bytes([int((v - low) * scale) if low < v < high and scale else 255 * (v >= high) for v in plane])
        for plane in planes
    ]
    for channel in range(3):
        pixels[channel::3] = shaded[min(channel, len(shaded) - 1)]
    return pixels


def _classes(labels: list[float], tensor: Tensor) -> tuple[bytearray, list[tuple[str, str]]]:
    """Colours a mask. A label has the same colour in every picture, so that two masks can be compared."""
    bounds = tensor.bounds

    def colour(label: float) -> bytes:
        if bounds and bounds.rejects(label):
            return MARK
        return _IGNORED if bounds and label == bounds.ignore else _CLASSES[int(label) % len(_CLASSES)]

    colours = {label: colour(label) for label in sorted(set(labels))}
    legend = [(words.number(label), rgb.hex()) for label, rgb in colours.items()] if len(colours) <= _MAX_KEYS else []
    return bytearray(b"".join(map(colours.__getitem__, labels))), legend


def _png(pixels: bytearray, width: int, height: int) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    lines = b"".join(b"\0" + pixels[at : at + 3 * width] for at in range(0, len(pixels), 3 * width))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines, 3)) + chunk(b"IEND", b"")
    return base64.b64encode(data).decode()


def _rings(cells: set[Cell], width: int, height: int) -> list[tuple[float, float]]:
    """The rings to draw around marked pixels, if they are few and so easy to miss."""
    if len(cells) * 200 > width * height:
        return []
    spots = {(12 * y // height, 12 * x // width): (y, x) for y, x in sorted(cells)}
    ringed = list(spots.values())[:_MAX_RINGS]
    return [(round(100 * (y + 0.5) / height, 1), round(100 * (x + 0.5) / width, 1)) for y, x in ringed]


def picture(tensor: Tensor) -> Picture:
    layout = Layout.of(tensor.shape)
    count, frame, cells = _scan(tensor, layout)
    planes = [_plane(tensor, layout, frame, channel) for channel in range(min(3, layout.channels))]
    height, width = -(-layout.height // layout.steps[0]), -(-layout.width // layout.steps[1])
    is_mask = not tensor.is_float and len(planes) == 1 and (tensor.bounds or len(set(planes[0])) <= 32)
    pixels, legend = _classes(planes[0], tensor) if is_mask else (_shades(planes, tensor.dtype), [])
    for y, x in cells:
        pixels[3 * (y * width + x) : 3 * (y * width + x + 1)] = MARK
    ratio = min(max(layout.width / layout.height, 0.5), 6)
    remark = f"slice {frame} of {layout.frames}" if layout.frames > 1 else ""
    return Picture(count, remark, _png(pixels, width, height), ratio, _rings(cells, width, height), legend)
