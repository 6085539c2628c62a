"""Finding out which library is calling."""

import sys
from collections.abc import Iterator
from types import FrameType


def calling_frames(module: str) -> Iterator[FrameType]:
    """Yield the frames on this thread's stack whose code is in the named module, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
