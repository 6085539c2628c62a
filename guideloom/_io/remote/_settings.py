"""The settings of requests to a store. They have a module of their own, which is quick to import."""

from typing import NamedTuple


class RequestSettings(NamedTuple):
    """How requests to a store are made. `FsspecIO` documents the first three fields."""

    concurrency: int = 128
    retries: int = 10
    timeout: float = 30.0
    uploads: bool = False  # Leaves the library's retries on, since only they can repeat one part of a large upload.


DEFAULTS = RequestSettings()
