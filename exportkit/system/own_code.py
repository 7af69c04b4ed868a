"""Find the line of a model's own code in a traceback."""

from __future__ import annotations

import linecache
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_LIBRARIES = ("torch", "transformers", "exportkit")


def is_users(frame: FrameType) -> bool:
    """Whether its code is a checkpoint's or a script's, which the user can edit, and no installed library's."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _LIBRARIES and not frame.f_code.co_filename.startswith((*_INSTALLED, "<frozen"))


def quoted(frame: FrameType, line: int) -> str:
    """The end of a sentence: the file and the line, and under it that line's code."""
    file = frame.f_code.co_filename
    return f", at {Path(file).name}:{line}\n    {linecache.getline(file, line).strip()}".rstrip()


def last_users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Empty if none of these frames, outermost first, is the user's."""
    return "".join([quoted(frame, line) for frame, line in frames if is_users(frame)][-1:])


def place_of(error: BaseException) -> str:
    return last_users_line(traceback.walk_tb(error.__traceback__))
