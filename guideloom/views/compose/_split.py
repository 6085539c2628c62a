"""Holding out samples for validation."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, overload

import numpy as np
import xxhash

from guideloom._core import Ints, flag, whole_number
from guideloom.views._descriptions import hash_of
from guideloom.views._open_view import OpenView
from guideloom.views._probes import fingerprint_of, probe_rows
from guideloom.views._readers import ViewReader
from guideloom.views._sequences import checked_source, shared_view, views_held_by
from guideloom.views._settings import Mark
from guideloom.views._value import FrozenValue
from guideloom.views._view import View
from guideloom.views.compose._document_split import split_by_document
from guideloom.views.compose._repeats import differently_cut_sources, repeated_source, repeating_selection
from guideloom.views.compose._subset import Shuffled, Subset

T = TypeVar("T")
By: TypeAlias = Literal["document", "sample"]

SPLIT_SOURCES_FIRST = "Split each source first, and mix the parts."


@overload
def train_validation_split(
    source: View[T], validation_size: float, *, shuffle: bool = True, seed: int = 0, by: By = "document"
) -> tuple[View[T], View[T]]: ...
@overload
def train_validation_split(
    source: Any, validation_size: float, *, shuffle: bool = True, seed: int = 0, by: By = "document"
) -> tuple[Sequence[Any], Sequence[Any]]: ...
def train_validation_split(
    source: Any, validation_size: float, *, shuffle: bool = True, seed: int = 0, by: By = "document"
) -> Any:
    """Return `(train, validation)`, which share no sample and copy none. A view or a storage gives views.

    Args:
        source: A view, a storage, or anything with `len` and integer indexing. The views of streams take a storage's
            parts in the place of a storage.
        validation_size: A count of samples, or a fraction between 0 and 1. Neither part may be empty. By document,
            the size is approximate.
        shuffle: Whether to choose at random, and shuffle each part. If not, validation is the first documents or
            samples, and train is the rest.
        seed: Decides the choice.
        by: "document" keeps a stored document, its exact copies and all pairs with one prompt on one side. It reads
            the data once, and a hash of each document's content picks the side. "sample" divides the samples
            whatever they hold, in constant time and memory. Other sequences are always split by sample.
    """
    source = checked_source("source", source)
    if by not in ("document", "sample"):
        raise ValueError(f"by must be 'document' or 'sample', not {by!r}.")
    shuffle = flag("shuffle", shuffle)
    seed = whole_number("seed", seed)
    length = len(source)
    held_out = _count(validation_size, length)
    if by == "document" and not isinstance(source, View):
        inner = [source] if isinstance(source, ViewReader) else views_held_by(source)
        if any(_is_stored(shared_view(each)) for each in inner):
            raise TypeError(
                "A reader, or a class around a view, cannot be split by document. Split its view instead, or pass "
                "by='sample'."
            )
    if isinstance(source, View):
        opened = shared_view(source)
        _check_can_be_split(opened, shuffle)
        if by == "document" and _is_stored(opened):
            return split_by_document(source, validation_size, shuffle, seed)
        if names := differently_cut_sources(opened):
            warnings.warn(
                f"{names} are views of the same data, so with by='sample' both parts may have the same tokens.",
                stacklevel=2,
            )
        view = Shuffled(source, seed) if shuffle else source
        return Subset(view, range(held_out, length)), Subset(view, range(held_out))
    order = np.random.default_rng(seed).permutation(length) if shuffle else np.arange(length)
    return _SequencePart(source, order[held_out:]), _SequencePart(source, order[:held_out])


def _is_stored(view: OpenView) -> bool:
    return any(each.decoder is not None for each in view.walk())


def _count(size: Any, length: int) -> int:
    if isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(f"validation_size must be a count or a fraction, not {size!r}.")
    if not isinstance(size, Integral) and not 0 < float(size) < 1:
        raise ValueError(f"validation_size is {size}, but a fraction must lie between 0 and 1. A count is an int.")
    count = int(size) if isinstance(size, Integral) else round(float(size) * length)
    if not 0 < count < length:
        raise ValueError(
            f"validation_size={size} takes {count:,} of {length:,} samples, but neither part may be empty."
        )
    return count


def _check_passes(view: OpenView) -> None:
    view.check_can_be_split()
    for child in view.used_children().values():
        _check_passes(child)


def _check_can_be_split(view: OpenView, shuffle: bool) -> None:
    if shuffle and view.info.staged:
        raise ValueError(f"A shuffled split would undo the stages of this mix. {SPLIT_SOURCES_FIRST}")
    _check_passes(view)
    if name := repeating_selection(view):
        raise ValueError(f"The selection under {name} repeats records, so both parts could have them. Split it first.")
    if names := repeated_source(view):
        raise ValueError(
            f"Some samples of {names} come twice, so both parts could have the same ones. {SPLIT_SOURCES_FIRST}"
        )


@dataclass(frozen=True)
class _SequencePart(FrozenValue, Sequence[Any]):
    """Some samples of a user's own sequence. A slice is another part."""

    _source: Annotated[Any, Mark.USERS_OWN]
    _indices: Ints

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return _SequencePart(self._source, self._indices[key])
        return self._source[int(self._indices[range(len(self))[key]])]

    def __iter__(self) -> Iterator[Any]:
        return (self._source[int(index)] for index in self._indices)  # The default would swallow an IndexError.

    def __getitems__(self, keys: Iterable[int]) -> list[Any]:
        indices = self._indices[list(keys)].tolist()
        if callable(getattr(self._source, "__getitems__", None)):
            return list(self._source.__getitems__(indices))
        return [self._source[index] for index in indices]

    def __repr__(self) -> str:
        """This text is hashed into checkpoints, so it must not change."""
        chosen = xxhash.xxh3_64_hexdigest(self._indices.astype("<i8").tobytes())
        return f"<{len(self)} of {len(self._source)} samples, indices {chosen}>"


@fingerprint_of.register
def _fingerprint_of_a_part(part: _SequencePart) -> str:
    return hash_of(fingerprint_of(part._source), repr(part))


@probe_rows.register
def _probe_rows_of_a_part(part: _SequencePart) -> str:
    """A part's fingerprint says which rows it has, so only its source is probed."""
    return probe_rows(part._source)
