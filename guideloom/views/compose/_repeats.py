"""Finding out whether a tree of views gives a sample more than once."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import combinations

import numpy as np

from guideloom._core import Ints, distinct
from guideloom._io import run
from guideloom.storage.shards.read import RecordSource
from guideloom.views._mapped import OpenMap
from guideloom.views._open_view import OpenView
from guideloom.views._sequences import OpenSequence
from guideloom.views._stored import OpenStorageView

_CHUNK = 2**16


def samples_identity(view: OpenView) -> Hashable:
    """Return a value that is equal for views of the same samples, however those are mapped."""
    if isinstance(view, OpenMap):
        return samples_identity(view.children[""])
    description = view.info.description
    sequences = tuple(id(each.sequence) for each in view.walk() if isinstance(each, OpenSequence))
    return description.text, description.fingerprint, sequences  # Fingerprints cannot tell all sequences apart.


def _leaves(view: OpenView, path: str = "") -> Iterator[tuple[str, OpenView]]:
    """Yield the views at the bottom of the tree, each with the names that lead to it."""
    if not view.children:
        yield path or "the view", view
    for name, child in view.used_children().items():
        yield from _leaves(child, f"{path}/{name}".strip("/"))


def leaf_indices(view: OpenView, indices: Ints) -> Iterator[tuple[OpenView, Ints]]:
    """Follow indices down to the views that read them."""
    if not view.children:
        yield view, indices
        return
    numbers, inner = view.locate(indices)
    for number, child in enumerate(view.children.values()):
        if len(own := inner[numbers == number]):
            yield from leaf_indices(child, own)


def repeated_source(view: OpenView) -> str | None:
    """Name a source that has a sample in two places of this view, if there is one.

    The caller has checked that no mix makes a second pass. The rest takes a walk over all the indices, but only
    where a source is used twice or a view may pick a sample twice.
    """
    leaves = list(_leaves(view))
    length = view.info.length
    uses = Counter(samples_identity(leaf) for _, leaf in leaves)
    if max(uses.values()) < 2 and not any(each.may_repeat for each in view.walk()):
        return None
    seen = {samples_identity(leaf): np.zeros(leaf.info.length // 8 + 1, np.uint8) for _, leaf in leaves}
    for start in range(0, length, _CHUNK):
        for leaf, indices in leaf_indices(view, np.arange(start, min(start + _CHUNK, length))):
            identity = samples_identity(leaf)
            bitmap = seen[identity]
            places, bits = indices // 8, (1 << indices % 8).astype(np.uint8)
            if (bitmap[places] & bits).any() or len(distinct(indices)) < len(indices):
                return " and ".join(repr(path) for path, other in leaves if samples_identity(other) == identity)
            np.bitwise_or.at(bitmap, places, bits)
    return None


def repeating_selection(view: OpenView) -> str | None:
    """Name a source that reads a selection with repeats, if there is one."""
    return next((repr(path) for path, leaf in _stored(view).items() if leaf.source.has_repeats), None)


def differently_cut_sources(view: OpenView) -> str | None:
    """Name two sources that are different views of the same stored records, or of some of them, if there are any."""
    for (path, one), (other_path, other) in combinations(_stored(view).items(), 2):
        same_data = one.table.fingerprint == other.table.fingerprint
        if same_data and samples_identity(one) != samples_identity(other) and _share_records(one.source, other.source):
            return f"{path!r} and {other_path!r}"
    return None


def _stored(view: OpenView) -> dict[str, OpenStorageView]:
    return {path: leaf for path, leaf in _leaves(view) if isinstance(leaf, OpenStorageView)}


def _share_records(one: RecordSource, other: RecordSource) -> bool:
    ones, others = run(one.chosen()), run(other.chosen())
    return ones is None or others is None or bool(np.isin(ones, others).any())
