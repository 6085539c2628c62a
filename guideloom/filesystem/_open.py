"""Opening whatever lies at a path: our own format if it is that, and otherwise another tool's files."""

from numpy.typing import DTypeLike

from guideloom._shards import Location, Shards
from guideloom.errors import DatasetNotFoundError, FormatVersionError, ManifestError
from guideloom.io import DeniedError
from guideloom.types import Backend


def open_at(location: Location, layout: str | None, dtype: DTypeLike | None, backend: Backend | None = None) -> Shards:
    """Open the data that `open_storage` would, with no format, so that nothing is decoded. The caller closes it."""
    absent: Exception | None = None
    if layout in (None, "guideloom"):
        try:
            return location.open(backend, dtype)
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
