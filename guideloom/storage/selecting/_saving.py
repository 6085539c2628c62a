"""Saving a selection as a small dataset that lists its records."""

from contextlib import closing

from guideloom.storage._spec import StorageSpec
from guideloom.storage.shards import Location, describe_dtype, link_to
from guideloom.storage.shards.selections import SelectedRecords, SelectionHeader, save_list, stride_for

_LONGEST_MADE_BY = 10_000  # Characters. A condition may list many thousands of ids.


def save_selection(spec: StorageSpec, target: Location, overwrite: bool) -> None:
    """Write the list of a selection's records, with the links and the arguments that open its dataset."""
    chosen = spec.chosen
    assert chosen is not None
    header = SelectionHeader(
        dataset=link_to(spec.location, target),
        columns=link_to(spec.columns_dir, target) if spec.columns_dir else None,
        layout=spec.layout,
        dtype=None if spec.dtype is None else describe_dtype(spec.dtype),
        made_by=chosen.made_by[:_LONGEST_MADE_BY].encode(errors="backslashreplace").decode(),
        facts=chosen.facts,
        stride=stride_for(chosen.facts),
    )
    with closing(spec.open_records()) as source:
        assert isinstance(source, SelectedRecords)
        save_list(source.list, header, target, overwrite)
