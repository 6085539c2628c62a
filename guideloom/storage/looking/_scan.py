"""Reading a dataset's tokens once, on several threads, to find the records that hold any of some texts."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, cut_evenly, running_total
from guideloom._core.workers import in_parallel, usable_cpus
from guideloom._ingest.tokenizers import IdsOnly
from guideloom._io import run
from guideloom.errors import SchemaError
from guideloom.storage.formats import token_field
from guideloom.storage.looking._needles import Needle, Vocabulary
from guideloom.storage.reading import Decoder, Part, parts_of, read_part
from guideloom.storage.shards.read import AllRecords, Extents

_SAMPLED_RUNS, _SAMPLED_ROWS = 64, 1024  # The tokens from which to judge how common each token is.
_CHUNK_BYTES = 2**20
_DENSE = 4  # If at least one of this many records is wanted, reading them all in turn is quicker than picking.
_MOST_THREADS = 8


class TextMatch(NamedTuple):
    """A record of the dataset that holds the text with the number `item`."""

    item: int
    record: int
    spans: Ints  # A start and a stop among the record's rows, for each time that the text comes.


class Scan:
    """A search of the whole dataset under an open storage. Making it refuses data that cannot be searched."""

    def __init__(self, decoder: Decoder, tokenizer: Any) -> None:
        table = decoder.shards.table
        if table.schema.kind == "documents":
            raise SchemaError(
                f"find searches tokens, and {decoder.path} holds whole records. Go through its texts() yourself, or "
                "build a dataset of them."
            )
        found = decoder.tokenizer(tokenizer)
        if found is None or isinstance(found, IdsOnly):
            raise SchemaError(
                f"{decoder.path} does not say how it becomes text. For tokens, give --tokenizer, or in Python "
                "tokenizer=."
            )
        if not table.has_boundaries:
            raise SchemaError(
                f"{decoder.path} does not say where its documents end. `guideloom convert --eos-id` finds them."
            )
        self._tokenizer = found
        self._source = AllRecords(decoder.shards)
        self._field = token_field(decoder.path, decoder.dtype)
        self._parts = parts_of([table])
        self.size = sum(part.size for part in self._parts)  # In bytes.

    def matches(self, texts: list[str], records: Ints | None, advance: Callable[[int], None]) -> list[TextMatch]:
        """Search some records, which are in rising order, or all if None. `advance` is given each part's bytes."""
        if not texts or not self._source.num_rows:
            return []
        vocabulary = Vocabulary(self._tokenizer, self._sample())
        search = partial(self._search, [Needle(text, vocabulary) for text in texts], records)
        threads = min(usable_cpus(), _MOST_THREADS)
        results = in_parallel(search, self._parts, workers=threads, method="thread", ahead=2 * threads)
        found = []
        for part, matches in zip(self._parts, results, strict=True):
            found += matches
            advance(part.size)
        return found

    def _sample(self) -> NDArray[Any]:
        source = self._source
        starts = np.arange(_SAMPLED_RUNS) * (source.num_rows // _SAMPLED_RUNS)
        return self._ids(self._read(run(source.extents(starts, min(_SAMPLED_ROWS, source.num_rows)))))

    def _search(self, needles: list[Needle], records: Ints | None, part: Part) -> Iterator[list[TextMatch]]:
        """Yield one list, of the matches in a part."""
        if records is not None:
            records = records[records.searchsorted(part.first) : records.searchsorted(part.stop)]
        if records is not None and len(records) * _DENSE < part.stop - part.first:
            chunks = self._picked(records)
        else:
            chunks = self._in_turn(part)
        found = []
        for numbers, rows, edges in chunks:
            for item, needle in enumerate(needles):
                matches = needle.matches(self._ids(rows), edges)
                found += [TextMatch(item, int(numbers[at]), spans) for at, spans in matches]
        if records is not None:
            found = list(compress(found, np.isin([match.record for match in found], records)))
        yield found

    def _in_turn(self, part: Part) -> Iterator[tuple[Any, NDArray[Any], Ints]]:
        """Yield a part in chunks: the records' numbers, their rows, and where in the rows each record begins."""
        for first, rows, edges in read_part(self._source, part, lambda _: None):
            yield range(first, first + len(edges) - 1), rows, edges

    def _picked(self, records: Ints) -> Iterator[tuple[Any, NDArray[Any], Ints]]:
        """Yield only some records, in chunks like those of `_in_turn`."""
        if not len(records):
            return
        extents = run(self._source.records(records))
        edges = running_total(extents.lengths)
        for first, stop in pairwise(cut_evenly(edges, _CHUNK_BYTES // self._source.shards.dtype.itemsize).tolist()):
            own = slice(first, stop)
            rows = self._read(Extents(np.arange(stop - first), *(column[own] for column in extents[1:])))
            yield records[own], rows, edges[first : stop + 1] - edges[first]

    def _read(self, extents: Extents) -> NDArray[Any]:
        return run(self._source.shards.rows.read_runs(extents)).joined(self._source.shards.dtype)

    def _ids(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows[self._field] if self._field else rows
