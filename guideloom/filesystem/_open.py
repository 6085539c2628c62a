"""Opening whatever lies at a path: our own format if it is that, and otherwise another tool's files."""

from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from guideloom._shards import Location, Shards
from guideloom.errors import DatasetNotFoundError, FormatVersionError, ManifestError, SchemaError, ShardExistsError
from guideloom.io import DeniedError
from guideloom.storage_format import stored_dtype
from guideloom.types import Backend


def open_at(location: Location, layout: str | None, dtype: DTypeLike | None, backend: Backend | None = None) -> Shards:
    """Open the data that `open_storage` would, with no format, so that nothing is decoded. The caller closes it."""
    absent: Exception | None = None
    if layout in (None, "guideloom"):
        try:
            return _open_own(location, dtype, backend)
        # Other tools have files called manifest.json too, and some stores answer 403 for a file that is missing.
        except (DatasetNotFoundError, ManifestError, DeniedError) as error:
            if layout or isinstance(error, FormatVersionError):
                raise
            absent = error
    from guideloom._layouts import open_foreign

    shards = open_foreign(location, layout, dtype, backend)
    if shards is None:
        assert absent is not None  # With a layout, finding nothing is an error already.
        raise absent
    return shards


def _open_own(location: Location, dtype: DTypeLike | None, backend: Backend | None) -> Shards:
    given = None if dtype is None else stored_dtype(np.dtype(dtype))
    shards = location.open(backend)
    stored = shards.dtype
    if given is not None and given != stored and not (len(stored.names or ()) == 1 and given == stored[0]):
        shards.close()
        raise SchemaError(f"{location.path} has rows of {stored}, but dtype is {given}. Leave dtype out.")
    return shards


def refuse_guideloom1(location: Location) -> None:
    """Keep our shards out of a 1.x directory: they would hide the ones that are there."""
    for name in ("0000000.in_band.bin", "0000000.out_of_band.index"):
        with suppress(FileNotFoundError, NotADirectoryError):
            location.backend().size(location.directory().file(name))
            raise ShardExistsError(
                f"{location.path} holds a dataset of GuideLoom 1.x, which is read-only. "
                "Write to another directory. To add to this data, run `guideloom convert` on it first."
            )
