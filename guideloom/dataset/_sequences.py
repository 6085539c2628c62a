"""Users' own sequences as views, and whatever else a loader takes as its source."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
import xxhash

from guideloom._util import Ints, stack
from guideloom.dataset._descriptions import UserSequence
from guideloom.dataset._mapped import UserBatch
from guideloom.dataset._open_view import Info, OpenView, SampleType
from guideloom.dataset._plain import DocumentDataset
from guideloom.dataset._view import View, ViewReader, checked_name
from guideloom.io import Plan, ready
from guideloom.storage import LazyBatch, Storage

T = TypeVar("T")

_PROBES = 16


class SequenceDataset(View[T]):
    """Anything with `len` and integer indexing, as a view: it can be mapped, split and mixed.

    A checkpoint knows a list, tuple or array by its length and 16 of its samples, and any other sequence by its length
    alone. `name` is stored too, so change it when the data changes.
    """

    def __init__(self, sequence: Any, *, name: str | None = None) -> None:
        if isinstance(sequence, View | ViewReader | Storage):
            raise TypeError(f"{sequence!r} is GuideLoom's already. Use a view as it is, or DocumentDataset(storage).")
        self.sequence, self.name = checked_source("sequence", sequence), checked_name(name)

    def _open(self) -> OpenView:
        return OpenSequence(self.sequence, self.name)

    def __repr__(self) -> str:
        return f"SequenceDataset(<{type(self.sequence).__name__}>, name={self.name!r})"


class OpenSequence(OpenView):
    def __init__(self, sequence: Any, name: str | None = None) -> None:
        self.sequence = sequence
        self.info = Info(
            description=UserSequence(length=len(sequence), data=fingerprint_of(sequence), name=name),
            samples=SampleType(form=None, collate=stack),
            group_size=256,
            lazy_group_size=2048,
        )

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        return ready(UserBatch(len(indices), partial(self._samples, indices)))

    def _samples(self, indices: Ints, start: int, stop: int) -> Iterator[Any]:
        sequence, wanted = self.sequence, indices[start:stop].tolist()
        if wanted and callable(getattr(sequence, "__getitems__", None)):
            yield from self._read_together(wanted)
            return
        for index in wanted:
            try:
                sample = sequence[index]
            except Exception as error:
                error.add_note(f"While reading record {index} of the {type(sequence).__name__}.")
                raise
            yield sample

    def _read_together(self, indices: list[int]) -> list[Any]:
        name = type(self.sequence).__name__
        try:
            found = self.sequence.__getitems__(indices)
        except Exception as error:
            error.add_note(f"While reading the records {indices} of the {name}.")
            raise
        if isinstance(found, Mapping) or len(samples := list(found)) != len(indices):
            raise ValueError(f"{name}.__getitems__ must give a list of one sample for each index.")
        return samples


def is_indexable(source: Any) -> bool:
    """Say whether a source has random access. Streaming datasets can have both methods, and still have none."""
    streams = any(base.__name__ == "IterableDataset" for base in type(source).__mro__)
    return hasattr(source, "__len__") and hasattr(source, "__getitem__") and not streams


def as_records(source: Any) -> Any:
    """Wrap what holds records, but does not give the n-th as `source[n]`. Leave all else as it is."""
    if isinstance(source, Storage):
        return DocumentDataset(source)
    if hasattr(source, "iloc"):  # pandas indexes by label.
        return source.to_dict("records") if source.ndim == 2 else source.tolist()
    return source


def checked_source(argument: str, source: Any, *, streams: bool = False, advice: str = "") -> Any:
    """Return a source of records with random access or, if `streams` are allowed, any iterable of them."""
    source = as_records(source)
    is_stream = streams and hasattr(source, "__iter__")
    if isinstance(source, str | bytes | Mapping) or not (is_indexable(source) or is_stream):
        kinds = "a view, a list, a dataset or a stream" if streams else "a view or a sequence"
        raise TypeError(f"{argument} must be {kinds} of records, not {type(source).__name__}. {advice}".strip())
    held = () if isinstance(source, View | ViewReader) else getattr(source, "__dict__", {}).values()
    if any(isinstance(value[0] if type(value) is list and value else value, View) for value in held):
        warnings.warn(
            f"{type(source).__name__} wraps a view. That hides the view's data from checkpoints, and a mix's epochs "
            "and stages from the loader. Use view.map, view.random_map, Subset or ConcatDataset instead.",
            stacklevel=3,
        )
    return source


def kept_open(source: Any) -> View[Any] | ViewReader[Any]:
    """Give a sequence an open reader, for `shared_view` to use again: each opening hashes some of its samples."""
    return source if isinstance(source, View | ViewReader) else ViewReader(partial(OpenSequence, source)).open()


def open_source(source: Any) -> OpenView:
    """Open a view, a view's reader or a sequence anew. The caller closes the result."""
    if isinstance(source, View):
        return source._open()
    return source._opener() if isinstance(source, ViewReader) else OpenSequence(source)


def shared_view(source: Any) -> OpenView:
    """Return the open view that indexing a source uses. It must not be closed."""
    reader = source._reader() if isinstance(source, View) else source
    return reader._opened if isinstance(reader, ViewReader) else OpenSequence(source)


def fingerprint_of(source: Any) -> str:
    """Hash a few samples of a list, tuple, range or array.

    Reading any other sequence could be slow, random or have effects, so it is known by its length alone, unless
    it is one of ours and knows its own fingerprint.
    """
    if own := getattr(type(source), "_guideloom_fingerprint", None):
        return str(own(source))
    digest = xxhash.xxh3_128()
    if type(source) in (list, tuple, range) or isinstance(source, np.ndarray):
        for probe in range(_PROBES if len(source) else 0):
            _feed(digest, source[probe * (len(source) - 1) // (_PROBES - 1)], 0)
    return digest.hexdigest()


def _feed(digest: Any, value: Any, depth: int) -> None:
    """Hash only what is the same in every process and release: other objects count as alike."""
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value).flat[:256].tolist()
    if isinstance(value, Mapping):
        value = sorted(((key, item) for key, item in value.items() if isinstance(key, str)), key=lambda pair: pair[0])
    if isinstance(value, list | tuple) and depth < 8:
        digest.update(b"[%d" % len(value))
        items = value[: 256 >> min(depth, 4)]
        if {*map(type, items)} == {int}:  # Token ids: the same bytes as below, but in one call.
            digest.update(b"%d," * len(items) % tuple(items))
        else:
            for item in items:
                _feed(digest, item, depth + 1)
    elif type(value) in (str, bytes):
        digest.update(ascii(value[:1024]).encode())
    elif type(value) in (int, float, bool):
        digest.update(f"{value!r},".encode())
