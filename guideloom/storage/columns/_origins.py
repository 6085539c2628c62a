"""Records' origins, a shard at a time. They are the columns `file`, `line` and `id`."""

import re

import msgspec
import numpy as np

from guideloom._core import Ints
from guideloom._io import run
from guideloom.storage.columns._names import ORIGIN_COLUMNS
from guideloom.storage.shards.read import Shards

# Within a JSON string every quote is escaped, so these find keys only.
_TEXT_ID = re.compile(rb'"id":\s*(?:"|-?[0-9]{20}|-?9[0-9]{18})')  # Or an integer that may not fit int64.
_FIELDS = {name: re.compile(rb'"%b":(?!\s*null)' % name.encode()) for name in ORIGIN_COLUMNS}


class _StoredOrigin(msgspec.Struct, gc=False):
    line: int | None = None
    file: str | None = None
    id: str | int | None = None


def origins_of(shards: Shards, shard: int) -> list[_StoredOrigin]:
    """Decode a shard's origins in one call, as a JSON array. A record without an origin gets an empty object."""
    data, edges = run(shards.shard_origins(shard))
    empty = edges[:-1][edges[1:] == edges[:-1]]
    if len(empty):
        data = np.insert(data, empty.repeat(2), np.tile(np.frombuffer(b"{}", np.uint8), len(empty)))
        edges = edges + 2 * np.append(0, (edges[1:] == edges[:-1]).cumsum())
    try:
        return msgspec.json.decode(b"[%b]" % np.insert(data, edges[1:-1], ord(",")).tobytes(), type=list[_StoredOrigin])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise shards.damaged_origins(shard) from None


def origin_fields(shards: Shards) -> set[str]:
    """Return the fields that at least one record's origin has."""
    found: set[str] = set()
    for shard in range(len(shards.table.rows)):
        data = run(shards.shard_origins(shard))[0].data
        found |= {name for name, pattern in _FIELDS.items() if name not in found and pattern.search(data)}
        if len(found) == len(ORIGIN_COLUMNS):
            break
    return found


def has_text_ids(shards: Shards) -> bool:
    """Say whether the column `id` must be text, because some id is not an int64."""
    return any(_TEXT_ID.search(run(shards.shard_origins(shard))[0].data) for shard in range(len(shards.table.rows)))


def records_with_id(shards: Shards, id: str) -> Ints:
    """Find the records whose id is this text, or is the integer that it spells."""
    spellings = [msgspec.json.encode(id), *([id.encode()] if re.fullmatch("-?[0-9]+", id) else [])]
    pattern = re.compile(rb'"id":\s*(?:%b)\s*[,}]' % b"|".join(map(re.escape, spellings)))
    found = []
    for shard in range(len(shards.table.rows)):
        data, edges = run(shards.shard_origins(shard))
        places = [match.start() for match in pattern.finditer(data.data)]
        found.append(shards.first_record[shard] + edges.searchsorted(places, "right") - 1)
    return np.concatenate(found)
