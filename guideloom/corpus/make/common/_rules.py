"""Versions of our own rules for records, so that a rerun never blends shards that different rules made."""

import re
from collections.abc import Iterable

from guideloom.corpus.make.common._summary import WarningCount

# What release 0.2.0 only warned of, and what is refused today.
_MISREAD = re.compile(
    "is read as ordinary text|quotes join several lines|spells a list of ids|it has no bytes|its mask is not stored"
)


class Rules:
    """The numbers that shards' reports store. When the same record and settings come to give another result, choose a
    number that was never used.

    Release 0.1.0 stored 0 for all records. Release 0.2.0 stored 1 for conversations, and 0 for all other records.
    """

    PLAIN = 0
    PADDED_IDS = 2
    JOINED_TEXTS = 3
    CHAT_TEMPLATE = 4


def has_misread_input(concerns: Iterable[WarningCount]) -> bool:
    """Say whether an earlier release made a shard from input that is refused today. That shard is not finished."""
    return any(_MISREAD.search(concern.reason) for concern in concerns)
