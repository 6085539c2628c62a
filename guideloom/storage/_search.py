"""Finding a text in stored tokens, however it was cut into them.

Tables over the vocabulary find the places whose tokens could spell a piece of the text, the needle. Only those
places are decoded. A state of the scan is a set of bits, in which bit n means that the needle's first n characters were
just read.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import Ints, Progress, in_parallel, usable_cpus
from guideloom._core.kernels import flagged
from guideloom._ingest.tokenizers import Tokenizer
from guideloom._io import run
from guideloom.storage._parts import Part, parts_of, read_part
from guideloom.storage.formats import token_field
from guideloom.storage.shards import RecordSource

_NEEDLE = 32  # Characters at most.
_SAMPLES = 64  # Runs of tokens from which to judge how common each is.
_BLOCK = 128  # Tokens that are decoded at once,
_MARGIN = 8  # and some more on each side, since the first and last may be spelled in another way.
_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # How a token that is part of a character is spelled.


class Match(NamedTuple):
    """The rows of a record that hold the text where it first comes, and how many of those count for the loss."""

    record: int
    start: int
    stop: int
    learned: int
    spans: Ints  # The start and the stop for each time that the text comes.


class _Needle:
    def __init__(self, text: str, tokenizer: Tokenizer, sample: Any) -> None:
        # Tokens can end within a character beyond ASCII. A needle that has those must suspect every such token.
        longest = max(re.findall("[\0-\x7f]*", text), key=len)
        spellings = tokenizer.spellings()
        needle = _rarest_part(longest if len(longest) > 3 or text.isascii() else text, spellings, sample)
        self._lengths = np.array([min(len(each), _NEEDLE) for each in spellings], np.uint64)
        self._holds = np.array([needle in each or (_PARTIAL in each and not needle.isascii()) for each in spellings])
        self._begins, self._continues, self._ends = np.zeros((3, len(spellings)), np.uint64)
        texts = np.array(spellings, np.dtypes.StringDType())
        for read in range(1, len(needle)):
            bit = np.uint64(1 << read)
            start, rest = np.array([[needle[:read]], [needle[read:]]], texts.dtype)
            self._begins[np.strings.endswith(texts, start)] |= bit
            self._ends[np.strings.startswith(texts, rest)] |= bit
            self._continues[np.strings.startswith(rest, texts)] |= bit
        padding = 2 ** len(spellings).bit_length() - len(spellings)
        self._is_first = np.pad(self._holds | (self._begins > 0), (0, padding))

    def places(self, ids: Any) -> Ints:
        """Return places among the ids, at least one for each time that the needle comes."""
        places = flagged(ids, self._is_first)
        tokens = ids[places].clip(0, len(self._ends) - 1)
        found, states = [places[self._holds[tokens]]], self._begins[tokens]
        while len(places := places[(alive := (states > 0) & (places + 1 < len(ids)))] + 1):
            states, tokens = states[alive], ids[places].clip(0, len(self._ends) - 1)
            found.append(places[states & self._ends[tokens] > 0])
            states = (states & self._continues[tokens]) << self._lengths[tokens]
        return np.concatenate(found)


def _rarest_part(text: str, spellings: list[str], sample: Any) -> str:
    """Begin the needle where few tokens of a sample could begin it, since each of those must be followed up."""
    ends: Counter[str] = Counter()
    for id, count in zip(*np.unique(sample.clip(0, len(spellings) - 1), return_counts=True), strict=True):
        ends.update({spellings[id][-length:]: count for length in range(1, len(spellings[id]) + 1)})
    parts = [text[start : start + _NEEDLE] for start in range(max(1, len(text) - _NEEDLE // 2))]
    return min(parts, key=lambda part: sum(ends[part[:length]] for length in range(1, len(part) + 1)))


def search(
    source: RecordSource, path: str, tokenizer: Tokenizer, text: str, masks: tuple[str, ...], progress: Progress
) -> Iterator[Match]:
    """Yield the records of a whole dataset that hold a text, in order. `masks` are the fields that mark targets."""
    if not source.num_rows:
        return
    name, starts = token_field(path, source.shards.dtype), np.arange(_SAMPLES) * (source.num_rows // _SAMPLES)
    sample = run(source.shards.rows.read_runs(run(source.extents(starts, min(1024, source.num_rows))))).joined(
        source.shards.dtype
    )
    needle = _Needle(text, tokenizer, sample[name] if name else sample)

    def matches_in(part: Part) -> Iterator[Match]:
        for first, rows, edges in read_part(source, part, lambda _: None):
            ids = rows[name] if name else rows
            places = np.sort(needle.places(ids))
            for at in np.unique(edges.searchsorted(places, "right") - 1).tolist():
                own = slice(edges[at], edges[at + 1])
                own_places = places[slice(*places.searchsorted([own.start, own.stop]))] - own.start
                if spans := list(_spans(tokenizer, ids[own], own_places, text)):
                    start, stop = spans[0]
                    marks = [rows[mask][own][start:stop] for mask in masks if mask in (rows.dtype.names or ())]
                    learned = np.any(marks, axis=0).sum() if marks else stop - start
                    yield Match(first + at, start, stop, int(learned), np.array(spans))

    parts, done = parts_of([source.shards.table]), 0
    workers = min(usable_cpus(), 8)
    results = in_parallel(
        lambda part: [list(matches_in(part))], parts, workers=workers, method="thread", ahead=2 * workers
    )
    total = sum(part.size for part in parts)
    for part, matches in zip(parts, results, strict=True):
        yield from matches
        progress(done := done + part.size, total)


def _spans(tokenizer: Tokenizer, ids: Any, places: Ints, text: str) -> Iterator[tuple[int, int]]:
    """Yield a span for each time that a text comes in a record. Only tokens near the needle's places are decoded."""
    reach = len(text.encode(errors="replace")) + _MARGIN  # A token holds a byte at least.
    block_size, first = max(_BLOCK, reach), 0
    for block in np.unique(places // block_size).tolist():
        first, stop = max(first, block * block_size - reach), (block + 1) * block_size + reach
        while span := _span(tokenizer, ids[first:stop].clip(0, tokenizer.vocab_size - 1).tolist(), text):
            yield first + span[0], first + span[1]
            first += span[0] + 1


def _span(tokenizer: Tokenizer, ids: list[int], text: str) -> tuple[int, int] | None:
    """Find the fewest tokens that hold a text where it first comes."""
    if text not in tokenizer.decode(ids):
        return None
    stop = bisect_left(range(len(ids) + 1), True, key=lambda stop: text in tokenizer.decode(ids[:stop]))
    start = bisect_left(range(stop), True, key=lambda start: text not in tokenizer.decode(ids[start:stop])) - 1
    return start, stop
