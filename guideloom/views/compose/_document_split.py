"""Splitting views of stored data so that a document and its copies stay on one side.

Records with the same content form a group, known by its hash. A fraction holds out the groups whose hash lies below
that share of all hashes, so a document's side does not depend on the other documents. A count holds out the groups
with the lowest hashes. Either way, a document that was trained on is never held out once the dataset has grown.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom.storage import spec_of, storage_from
from guideloom.views._open_view import OpenView
from guideloom.views._sequences import shared_view
from guideloom.views._stored import OpenRecordView, OpenStorageView, StorageView
from guideloom.views._view import View
from guideloom.views.compose._content import content_hashes
from guideloom.views.compose._subset import Subset
from guideloom.views.order import FeistelShuffler, derive_key

_BY_SAMPLE = "To divide the samples whatever documents they hold, pass by='sample'."


class _HashedItems(NamedTuple):
    """Records or samples: for each, the hash of its content, and how many samples it stands for."""

    hashes: NDArray[np.uint64]
    samples: NDArray[np.float64]  # NaN for a record that its view drops. It goes into neither part.


@dataclass(frozen=True)
class _PartByDocument(Subset[Any]):
    """A subset that checkpoints can tell from a part of a split by sample, also within a user's class."""

    def _has_a_split_by_document(self) -> bool:
        return True


def split_by_document(view: View[Any], size: float, shuffle: bool, seed: int) -> tuple[View[Any], View[Any]]:
    """Return the training and the validation part. `size` is a count of samples, or a fraction."""
    leaf_views = list(_leaves(view))
    if not all(isinstance(leaf, StorageView) for leaf in leaf_views):
        return _split_samples(view, size, shuffle, seed)
    leaves = [_records(shared_view(leaf), seed) for leaf in leaf_views]
    held_out = _held_out(_HashedItems(*map(np.concatenate, zip(*leaves, strict=True))), size, shuffle)
    by_leaf = np.split(held_out, np.cumsum([len(leaf.hashes) for leaf in leaves])[:-1])
    kept = [~np.isnan(leaf.samples) for leaf in leaves]
    parts = []
    for is_validation in (False, True):
        chosen = [(held == is_validation) & is_kept for held, is_kept in zip(by_leaf, kept, strict=True)]
        part = _remade(view, (_numbers(own, shuffle, seed) for own in chosen))
        if part is None or not len(part):
            raise _empty_part(size)
        parts.append(part)
    return parts[0], parts[1]


def _leaves(view: View[Any]) -> Iterator[View[Any]]:
    """Yield the views that are found under maps and concatenations."""
    if not view._splits_through_children:
        yield view
        return
    for child in view.children.values():
        yield from _leaves(child)


def _remade(view: View[Any], records: Iterator[Ints]) -> View[Any] | None:
    """Make the same view over some records of each storage, or return None if there are none."""
    if isinstance(view, StorageView):
        chosen = next(records)
        if not len(chosen):
            return None
        selection = replace(spec_of(view.storage.take(chosen)), is_split_by_document=True)
        return replace(view, storage=storage_from(selection))
    parts = {name: _remade(child, records) for name, child in view.children.items()}
    children = {name: part for name, part in parts.items() if part is not None}
    return view._with_children(children) if children else None


def _split_samples(view: View[Any], size: float, shuffle: bool, seed: int) -> tuple[View[Any], View[Any]]:
    """Split a view that chooses among samples, such as a subset or a mix. Each sample must be one record."""
    hashes = _sample_hashes(shared_view(view), seed)
    held_out = _held_out(_HashedItems(hashes, np.ones(len(hashes))), size, shuffle)
    if held_out.all():
        raise _empty_part(size)
    train, validation = (_PartByDocument(view, _numbers(chosen, shuffle, seed)) for chosen in (~held_out, held_out))
    return train, validation


def _sample_hashes(view: OpenView, seed: int) -> NDArray[np.uint64]:
    if isinstance(view, OpenRecordView):
        return content_hashes(view, seed)[view.records_at(np.arange(view.info.length))]
    if not view.children:
        raise ValueError(
            f"The samples of {view.info.description.text} are not whole stored records, so a subset or a mix of them "
            f"cannot be split by document. Split each source first, and then mix or take a subset. {_BY_SAMPLE}"
        )
    hashes = np.empty(view.info.length, np.uint64)
    numbers, inner = view.locate(np.arange(view.info.length))
    for number, child in enumerate(view.children.values()):
        if (own := numbers == number).any():
            hashes[own] = _sample_hashes(child, seed)[inner[own]]
    return hashes


def _records(view: OpenView, seed: int) -> _HashedItems:
    assert isinstance(view, OpenStorageView)
    if not view.table.has_boundaries:
        raise ValueError(
            f"{view.path} does not say where its documents end, so it cannot be split by document. `guideloom convert "
            f"SOURCE -o OUT --eos-id N` finds them by their delimiter. {_BY_SAMPLE} With shuffle=False too, only one "
            "document lies on both sides."
        )
    return _HashedItems(content_hashes(view, seed), view.samples_per_record())


def _held_out(items: _HashedItems, size: float, shuffle: bool) -> NDArray[np.bool_]:
    """Mark the items that go into the validation part."""
    hashes, firsts, groups = np.unique(items.hashes, return_index=True, return_inverse=True)
    samples = np.bincount(groups, np.nan_to_num(items.samples))
    if shuffle and not isinstance(size, Integral):
        below = hashes < float(size) * 2**64
        if samples[below].sum() >= 1 and not below.all() and _is_likely(int(below.sum()), len(hashes), float(size)):
            return below[groups]
    count = int(size) if isinstance(size, Integral) else max(1, round(float(size) * samples.sum()))
    order = np.arange(len(hashes)) if shuffle else firsts.argsort()
    taken = np.zeros(len(hashes), bool)
    taken[order[: samples[order].cumsum().searchsorted(count - 1e-9) + 1]] = True
    return taken[groups]


def _is_likely(count: int, total: int, fraction: float) -> bool:
    """Say whether chance could hold out this many. A part that is split again by its own seed is far off."""
    return abs(count - fraction * total) <= 1 + 5 * math.sqrt(total * fraction * (1 - fraction))


def _numbers(chosen: NDArray[np.bool_], shuffle: bool, seed: int) -> Ints:
    numbers = chosen.nonzero()[0]
    if not shuffle or not len(numbers):
        return numbers
    return numbers[FeistelShuffler.from_seed(len(numbers), derive_key("split", seed)).shuffle(np.arange(len(numbers)))]


def _empty_part(size: float) -> ValueError:
    return ValueError(
        f"validation_size={size} leaves one part without a sample, since a document and its copies stay on one side, "
        f"and the data has too few different documents. Change the size. {_BY_SAMPLE}"
    )
