"""Finding datasets that have the same documents in other shards, as when a corpus has grown and is built again.

Comparing all documents is `dedup`'s job. This module reads only the documents at each end of a dataset, where such
datasets almost always agree.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from guideloom._io import run
from guideloom.storage.shards.read import AllRecords
from guideloom.views._scanning import rows_of_records
from guideloom.views._stored import OpenStorageView
from guideloom.views.compose import Portion

_RECORDS_AT_AN_END = 64
_BYTES_OF_A_RECORD = 2**14
_FEWEST_IN_COMMON = 4  # Unrelated crawls may share a page or two.

Content = tuple[int, int]  # A record's length, and the hash of its first rows.


def rebuilt_pairs(portions: Sequence[Portion]) -> Iterator[tuple[Portion, Portion]]:
    """Yield an earlier and a later portion that have documents in common, though their datasets share no shard."""
    ends: dict[str, dict[Content, int]] = {}
    holders: dict[Content, dict[str, int]] = defaultdict(dict)  # For each content, its record in each dataset.
    earlier: dict[str, list[Portion]] = defaultdict(list)
    for new in portions:
        if not isinstance(new.leaf, OpenStorageView):
            continue
        dataset = new.leaf.table.fingerprint
        if dataset not in ends:
            ends[dataset] = _records_at_the_ends(new.leaf)
        common: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for content, record in ends[dataset].items():
            holders[content][dataset] = record
            for other, same in holders[content].items():
                common[other].append((same, record))
        for other, pairs in common.items():
            if other != dataset and len(pairs) >= _FEWEST_IN_COMMON:
                yield from ((old, new) for old in earlier[other] if _both_hold(old, new, pairs))
        earlier[dataset].append(new)


def _records_at_the_ends(view: OpenStorageView) -> dict[Content, int]:
    """Return the numbers of a dataset's first and last records, by their content."""
    source = AllRecords(view.source.shards)
    first = np.arange(min(_RECORDS_AT_AN_END, source.num_records))
    records = np.union1d(first, source.num_records - 1 - first)
    lengths = run(source.records(records)).lengths.tolist()
    beginnings = rows_of_records(source, records, max(1, _BYTES_OF_A_RECORD // view.dtype.itemsize))
    hashes = [xxhash.xxh3_64_intdigest(rows.tobytes()) for rows in beginnings]
    return dict(zip(zip(lengths, hashes, strict=True), records.tolist(), strict=True))


def _both_hold(old: Portion, new: Portion, pairs: list[tuple[int, int]]) -> bool:
    """Say whether two portions read both records of any pair of equal records."""
    if old.owner == new.owner or np.isin(old.shards, new.shards).any():  # `Portion.meets` decides these cases exactly.
        return False
    return any(old.has_record(same) and new.has_record(record) for same, record in pairs)
