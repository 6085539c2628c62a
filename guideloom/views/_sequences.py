"""Users' own sequences as views, and whatever else a loader takes as its source."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from guideloom._core import Ints, stack
from guideloom._io import Plan, ready
from guideloom.storage import LazyBatch, Storage
from guideloom.views._descriptions import hash_of, joint_fingerprint
from guideloom.views._mapped import UserBatch, has_random_map
from guideloom.views._open_view import Info, OpenView, SampleType
from guideloom.views._plain import DocumentDataset
from guideloom.views._probes import ProbedSequence, fingerprint_of, probe_rows
from guideloom.views._view import View, ViewReader, checked_name

T = TypeVar("T")


class SequenceDataset(View[T]):
    """Anything with `len` and integer indexing, as a view: it can be mapped, split and mixed.

    A checkpoint knows a list, an array, a tensor or a Hugging Face dataset by its length and 16 of its samples, and a
    class of your own by its length alone. `name` is stored too, so change it when the data changes.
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
        wrapped = [shared_view(view) for view in views_held_by(sequence)]
        rows = joint_fingerprint(view.info.description for view in wrapped) if wrapped else probe_rows(sequence)
        data = fingerprint_of(sequence)
        if _holds_a_split_by_document(sequence) or any(map(_truncation_leaves_out, wrapped)):
            data = hash_of(data, "new default")  # A state of release 0.2.0 lacks `rows`, and had other samples.
        self.info = Info(
            description=ProbedSequence(length=len(sequence), data=data, name=name, probed_rows=rows),
            samples=SampleType(form=None, collate=stack),
            group_size=256,
            lazy_group_size=2048,
            flaws=_wrapper_flaws(sequence, wrapped),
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


def views_held_by(holder: Any) -> list[View[Any]]:
    """Find the views that a user's class, or one such as torch's `Subset`, keeps in attributes, lists or dicts."""
    views = []
    for value in getattr(holder, "__dict__", {}).values():
        values = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        if isinstance(next(iter(values), None), View):
            views += [each for each in values if isinstance(each, View)]
    return views


def _holds_a_split_by_document(holder: Any) -> bool:
    views = views_held_by(holder)
    parts = [*views, *(getattr(view, "storage", None) for view in views)]
    return any(hasattr(part, "_is_split_by_document") for part in parts) or any(map(_holds_a_split_by_document, views))


def _truncation_leaves_out(view: OpenView) -> bool:
    return any(getattr(each.info.description, "overflow", "").startswith("truncate, less") for each in view.walk())


def _wrapper_flaws(sequence: Any, wrapped: list[OpenView]) -> tuple[str, ...]:
    """A wrapper indexes its views, which then cannot tell one epoch from the next."""
    if not any(view.info.endless or view.info.staged or has_random_map(view) for view in wrapped):
        return ()
    return (
        f"{type(sequence).__name__} wraps a view that has a mix or a random_map in it, and hides that from the loader. "
        "Every epoch would repeat the first, and a shuffle would undo a mix's stages. Use view.map, view.random_map, "
        "or GuideLoom's Subset or ConcatDataset. If every epoch should be the same, wrap view.sync_reader().open().",
    )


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
