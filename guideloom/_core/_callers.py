"""Finding out which library is calling."""

import sys
from collections.abc import Iterator
from types import FrameType


def calling_frames(module: str) -> Iterator[FrameType]:
    """Yield this thread's frames whose code belongs to a module, from the innermost on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
