"""Splitting views of stored data so that a document and its copies stay on one side.

Records with the same content form a group, known by its hash. A fraction holds out the groups whose hash lies below
that share of all hashes, so a document's side does not depend on the other documents. A count holds out the groups
with the lowest hashes. Either way, a document that was trained on is never held out once the dataset has grown.
"""

import math
from collections.abc import Iterator
from copy import copy
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom._io import run
from guideloom.views._open_view import OpenView
from guideloom.views._plain import _OpenDocuments
from guideloom.views._stored import StoredView
from guideloom.views._view import View, _MappedView
from guideloom.views.compose._content import content_hashes
from guideloom.views.compose._subset import ConcatDataset, Subset
from guideloom.views.order import FeistelShuffler, derive_key
from guideloom.views.tokens import RecordView

_BY_SAMPLE = "To divide the samples whatever documents they hold, pass by='sample'."


class _Items(NamedTuple):
    """Records or samples: for each, the hash of its content, and how many samples it stands for."""

    hashes: NDArray[np.uint64]
    samples: NDArray[np.float64]  # NaN for a record that its view drops. It goes into neither part.


def split_by_document(view: View[Any], size: float, shuffle: bool, seed: int) -> tuple[View[Any], View[Any]]:
    """Return the training and the validation part. `size` is a count of samples, or a fraction."""
    if not all(map(_can_be_remade, _walk(view))):
        return _split_samples(view, size, shuffle, seed)
    leaves = [_records(each._reader()._opened, seed) for each in _walk(view) if hasattr(each, "storage")]
    held_out = _held_out(_Items(*map(np.concatenate, zip(*leaves, strict=True))), size, shuffle)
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


def _walk(view: View[Any]) -> Iterator[View[Any]]:
    yield view
    if isinstance(view, _MappedView):
        yield from _walk(view.view)
    elif isinstance(view, ConcatDataset):
        for inner in view.views:
            yield from _walk(inner)


def _can_be_remade(view: View[Any]) -> bool:
    return isinstance(view, _MappedView | ConcatDataset) or hasattr(view, "storage")


def _remade(view: View[Any], records: Iterator[Ints]) -> View[Any] | None:
    """Make the same view over some records of each storage, or return None if there are none."""
    if isinstance(view, ConcatDataset):
        views = [part for inner in view.views if (part := _remade(inner, records)) is not None]
        return ConcatDataset(views) if views else None
    remade: Any = copy(view)
    if isinstance(view, _MappedView):
        remade.view = _remade(view.view, records)
        return None if remade.view is None else remade
    chosen = next(records)
    if not len(chosen):
        return None
    remade.storage = _marked(remade.storage.take(chosen))
    return remade  # type: ignore[no-any-return]


def _split_samples(view: View[Any], size: float, shuffle: bool, seed: int) -> tuple[View[Any], View[Any]]:
    """Split a view that chooses among samples, such as a subset or a mix. Each sample must be one record."""
    hashes = _sample_hashes(view._reader()._opened, seed)
    held_out = _held_out(_Items(hashes, np.ones(len(hashes))), size, shuffle)
    if held_out.all():
        raise _empty_part(size)
    train, validation = (_marked(Subset(view, _numbers(chosen, shuffle, seed))) for chosen in (~held_out, held_out))
    return train, validation


def _marked(part: Any) -> Any:
    """Let a checkpoint tell a selection or a subset from a part of a split by sample, also within a user's class."""
    part._is_split_by_document = True
    return part


def _sample_hashes(view: OpenView, seed: int) -> NDArray[np.uint64]:
    if isinstance(view, RecordView):
        return content_hashes(view, seed)[view.kept]
    if isinstance(view, _OpenDocuments):
        return content_hashes(view, seed)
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


def _records(view: OpenView, seed: int) -> _Items:
    assert isinstance(view, StoredView)
    if not view.table.has_boundaries:
        raise ValueError(
            f"{view.path} does not say where its documents end, so it cannot be split by document. `guideloom convert "
            f"SOURCE -o OUT --eos-id N` finds them by their delimiter. {_BY_SAMPLE} With shuffle=False too, only one "
            "document lies on both sides."
        )
    if isinstance(view, RecordView):
        samples = np.full(view.source.num_records, np.nan)
        samples[view.kept] = 1
    elif isinstance(view, _OpenDocuments):
        samples = np.ones(view.source.num_records)
    else:
        samples = np.diff(run(view.source.record_starts())) * (view.info.length / max(1, view.source.num_rows))
    return _Items(content_hashes(view, seed), samples)


def _held_out(items: _Items, size: float, shuffle: bool) -> NDArray[np.bool_]:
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
