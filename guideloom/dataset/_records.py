"""Any source with random access, as the front ends read it: a view, a storage, or a user's own sequence."""

from collections.abc import Iterable, Iterator
from typing import Any

from guideloom.dataset._plain import DocumentDataset
from guideloom.dataset._view import View, ViewReader
from guideloom.engine._checkpoint import fingerprint_of
from guideloom.engine._stages import groups
from guideloom.storage._storages import Storage

_GROUP = 256


def as_records(source: Any) -> Any:
    """Wrap what holds records, but does not give the n-th as `source[n]`. Leave all else as it is."""
    if isinstance(source, Storage):
        return DocumentDataset(source)
    if hasattr(source, "iloc"):  # pandas indexes by label.
        return source.to_dict("records") if source.ndim == 2 else source.tolist()
    return source


def identity_of(source: Any) -> dict[str, Any]:
    """Return what a checkpoint knows a source by."""
    reader = source._reader() if isinstance(source, View) else source
    if isinstance(reader, ViewReader):
        view, fingerprint = reader._opened.description, reader._opened.fingerprint
    else:
        view, fingerprint = "sequence", fingerprint_of(source)
    return {"view": view, "data_fingerprint": fingerprint, "num_samples": len(source)}


def read_records(source: Any, indices: Iterable[int]) -> Iterator[Any]:
    """Read records as they are asked for: in groups, where the source has a way to."""
    read_many = getattr(source, "__getitems__", None)
    if not callable(read_many):
        for index in indices:
            yield source[index]
        return
    for group in groups(indices, _GROUP):
        records = read_many(group)
        if not isinstance(records, list | tuple) or len(records) != len(group):
            raise ValueError(f"{type(source).__name__}.__getitems__ must give a list of one record for each index.")
        yield from records
