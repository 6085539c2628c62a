"""`relink`: telling a saved selection where its dataset has moved."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from guideloom.errors import SchemaError, SelectionError
from guideloom.storage._open_shards import open_at
from guideloom.storage.shards import SELECTION, Location, PathLike, link_to, parse_dtype
from guideloom.storage.shards.selections import SavedList, header_of, save_list


def relink(
    selection: PathLike,
    dataset: PathLike,
    *,
    columns_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Point a saved selection at its dataset's new place. The records must be the same, so checkpoints stay valid.

    Give `columns_dir` if the selection has a folder of columns, and that has moved too.
    """
    home = Location(selection, storage_options)
    place = Location(dataset, storage_options)
    with closing(home.open()) as shards:
        if shards.table.schema.format != SELECTION:
            raise SchemaError(f"{home.path} is no saved selection. Name the selection first, and then its dataset.")
        header = header_of(shards.table.schema, home.path)
        dtype = None if header.dtype is None else parse_dtype(header.dtype)
        with closing(open_at(place, header.layout, dtype)) as found:
            if found.table.fingerprint != header.facts.dataset:
                raise SelectionError(
                    f"{place.path} holds other records than {header.dataset.absolute} did when {home.path} was chosen "
                    "from it. Name that dataset's new place, or select the records again."
                )
        columns = header.columns if columns_dir is None else link_to(Location(columns_dir, storage_options), home)
        moved = replace(header, dataset=link_to(place, home), columns=columns)
        save_list(SavedList(shards, home.path), moved, home, overwrite=False)
