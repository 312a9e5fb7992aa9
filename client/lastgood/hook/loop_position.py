"""Tells whether a loop has come round since its last step began, from where its frames stand.

A loop that fetches ahead gives no other sign of it: nothing is fetched between one step's end and the next one's start.
"""

import os
import sys
from types import CodeType, FrameType

import torch

from lastgood import places

Position = list[tuple[CodeType, int]]  # each frame's code and instruction, from the innermost out

_TORCH = os.path.dirname(torch.__file__) + os.sep


def here() -> Position:
    position: Position = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        position.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return position


def of_error(error: BaseException) -> Position:
    position, link = [], error.__traceback__
    while link is not None:
        position.append((link.tb_frame.f_code, link.tb_lasti))
        link = link.tb_next
    return position[::-1]


def has_come_round(began: Position, now: Position) -> bool:
    """The innermost function that both pass through at different points decides. Shared wrappers say nothing."""
    then = {id(code): instruction for code, instruction in began}  # hashing code would read all of it
    for code, instruction in now:
        if then.get(id(code), instruction) != instruction and not _is_wrapper(code.co_filename):
            return instruction < then[id(code)]
    return False


def _is_wrapper(file: str) -> bool:
    return places.is_own(file) or file.startswith(_TORCH)
