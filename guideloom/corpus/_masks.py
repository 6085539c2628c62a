"""The loss masks that come with records which are token ids already."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom.corpus._records import MASK_KEYS, ReadOptions, field
from guideloom.corpus._splits import ShardInput
from guideloom.errors import RecordError

LOOKED_AT = 1000  # All shards have the same fields, so this many records at the start decide whether there is a mask.
_IGNORED = -100


def mask_of(record: Any, ids: Collection[Any]) -> NDArray[np.uint8] | None:
    """Return 1 for each id that all masks of the record let a model learn, or None if that is every id."""
    learned = None
    for key in MASK_KEYS if type(record) is dict else ():
        values = record.get(key)
        # Labels that leave nothing out are a copy of the ids, or classes.
        if type(values) is not list or (key == "labels" and _IGNORED not in values):
            continue
        if len(values) != len(ids):
            raise RecordError(f"its {key!r} has {len(values):,} values, but there are {len(ids):,} ids")
        if key == "labels":
            if any(label not in (_IGNORED, id) for label, id in zip(values, ids, strict=True)):
                raise RecordError("each of its 'labels' must be -100 or the id at the same place, without a shift")
            mask = np.array(values) != _IGNORED
        elif all(value in (0, 1) for value in values):
            mask = np.array(values, bool)
        else:
            raise RecordError(f"its {key!r} must hold only 0 and 1")
        learned = mask if learned is None else learned & mask
    return None if learned is None or learned.all() else learned.astype(np.uint8)


def look_for_masks(shards: Iterable[ShardInput], reading: ReadOptions) -> tuple[bool, Iterable[ShardInput]]:
    """Say whether the first records have masks. Return the shards too, since an iterator of them is used up."""
    rest, seen = iter(shards), []

    def records() -> Iterator[Any]:
        for shard in rest:
            seen.append(shard)
            for split in shard.splits:
                yield from (record for _, record in split.records(reading, lambda _: None))

    found = any(_has_mask(record, reading) for record in islice(records(), LOOKED_AT))
    return found, shards if isinstance(shards, Sequence) else chain(seen, rest)


def _has_mask(record: Any, reading: ReadOptions) -> bool:
    with suppress(RecordError):  # It is reported when its shard is made.
        ids = field(record, reading.text_field) if type(record) is dict else None
        return type(ids) is list and mask_of(record, ids) is not None
    return False
