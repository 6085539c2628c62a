"""Users' own sequences as views, and whatever else a loader takes as its source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated, Any, TypeVar

from guideloom._core import Ints, stack
from guideloom._io import Plan, ready
from guideloom.storage import Storage
from guideloom.storage.reading import LazyBatch, held_by, opener_of
from guideloom.views._descriptions import hash_of, joint_fingerprint
from guideloom.views._frozen import FrozenDict
from guideloom.views._mapped import UserBatch
from guideloom.views._open_view import Info, OpenView, SampleType
from guideloom.views._plain import DocumentDataset
from guideloom.views._probes import fingerprint_of, probe_rows
from guideloom.views._readers import ViewReader
from guideloom.views._settings import Mark
from guideloom.views._staleness import remember_data
from guideloom.views._stored import OpenStorageView
from guideloom.views._value import brief
from guideloom.views._view import View, checked_optional_text, description_of, open_view, shared_reader

T = TypeVar("T")


def _checked_sequence(name: str, sequence: Any) -> Any:
    if isinstance(sequence, View | ViewReader | Storage):
        raise TypeError(f"{brief(sequence)} is GuideLoom's already. Use a view as it is, or DocumentDataset(storage).")
    return checked_source(name, sequence)


@dataclass(frozen=True)
class SequenceDataset(View[T]):
    """Anything with `len` and integer indexing, as a view: it can be mapped, split and mixed.

    A checkpoint knows a list, an array, a tensor or a Hugging Face dataset by its length and 16 of its samples, and a
    class of your own by its length alone. `name` is stored too, so change it when the data changes. The sequence is
    not copied, so do not change it while the view is in use.
    """

    sequence: Annotated[Any, _checked_sequence, Mark.USERS_OWN]
    _: KW_ONLY
    name: Annotated[str | None, checked_optional_text] = None

    def _open(self) -> OpenView:
        return OpenSequence(self.sequence, self)


class OpenSequence(OpenView):
    """Reads a user's sequence. A bare sequence has no `view`, and is described as one with the default settings."""

    calls_user_code = True

    def __init__(self, sequence: Any, view: SequenceDataset[Any] | None = None) -> None:
        self.sequence = sequence
        view = SequenceDataset(()) if view is None else view
        held = views_held_by(sequence)
        wrapped = list(map(shared_view, held))
        rows = joint_fingerprint(each.info.description for each in wrapped) if wrapped else probe_rows(sequence)
        data = fingerprint_of(sequence)
        if any(each._has_a_split_by_document() for each in held) or any(map(_truncation_drops_records, wrapped)):
            data = hash_of(data, "new default")  # A state of release 0.2.0 lacks `rows`, and had other samples.
        self.info = Info(
            description=replace(description_of(view, len(sequence), data=data), probed_rows=rows),
            samples=SampleType(form=None, collate=stack),
            group_size=256,
            lazy_group_size=2048,
            flaws=_wrapper_flaws(sequence, wrapped),
        )

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        return ready(UserBatch(len(indices), partial(self._samples, indices)))

    def _samples(self, indices: Ints, start: int, stop: int) -> Iterator[Any]:
        sequence = self.sequence
        wanted = indices[start:stop].tolist()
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
        values = value if type(value) in (list, tuple) else [value]
        if type(value) is dict or type(value) is FrozenDict:
            values = value.values()
        if isinstance(next(iter(values), None), View):
            views += [each for each in values if isinstance(each, View)]
    return views


def _truncation_drops_records(view: OpenView) -> bool:
    return any(isinstance(each, OpenStorageView) and each.truncation_drops_records for each in view.walk())


def _wrapper_flaws(sequence: Any, wrapped: list[OpenView]) -> tuple[str, ...]:
    """A wrapper indexes its views, which then cannot tell one epoch from the next."""
    if not any(view.info.endless or view.info.staged or view.has_random_map for view in wrapped):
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
    """Open a view, a view's reader or a sequence anew, for a loader. The caller closes the result."""
    if isinstance(source, ViewReader):
        return opener_of(source)()
    if not isinstance(source, View):
        return OpenSequence(source)
    opened = open_view(source)
    remember_data(source, opened)
    return opened


def shared_view(source: Any) -> OpenView:
    """Return the open view that indexing a view, a reader or a sequence uses. It must not be closed."""
    reader = shared_reader(source) if isinstance(source, View) else source
    return held_by(reader) if isinstance(reader, ViewReader) else OpenSequence(source)
