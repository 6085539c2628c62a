"""`upgrade`: giving block checksums to a dataset that lacks them."""

from collections.abc import Mapping
from typing import Any

from guideloom._core import ProgressArgument, shown
from guideloom._io import DeniedError
from guideloom.errors import DatasetNotFoundError, FormatVersionError, ManifestError, SchemaError
from guideloom.storage.shards import Location, PathLike
from guideloom.storage.shards.write import add_block_checksums


def upgrade(
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressArgument = None,
) -> int:
    """Add block checksums to the shards that have none, in place, and return how many shards changed.

    A checksums file that is missing or damaged is made anew. Each file is checked as it is read, so damaged data is an
    error. No data file and no fingerprint changes: readers may stay open, and checkpoints stay valid. Writers must be
    done. If it is interrupted, the dataset is sound, and the same call finishes the work. A build's held-out data, in
    `validation`, is upgraded too.

    Progress is shown on a terminal or in a notebook, unless `progress` is False. If it is a function, it is called with
    the bytes done and the total.
    """
    location = Location(path, storage_options)
    try:
        with shown(progress, "Upgrading") as report:
            return add_block_checksums(location, report)
    except FormatVersionError:
        raise
    except (DatasetNotFoundError, ManifestError, DeniedError):  # Other tools have files called manifest.json too.
        from guideloom.storage.foreign import foreign_layout_at

        layout = foreign_layout_at(location)
        if layout is None:
            raise
    raise SchemaError(
        f"{location.path} is in the {layout} layout, which has no place for checksums. "
        "`guideloom convert` makes a dataset that has them."
    )
