"""Text as words, and an index that finds the runs of words which a text shares with some others."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._core import Ints, running_total

# Scripts that put no spaces between words. Each of their letters counts as a word.
_UNSPACED = ("CJK ", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Spellings(dict[int, str | None]):
    """What each character becomes, for `str.translate`."""

    def __missing__(self, code: int) -> str | None:
        character = chr(code)
        spelling = None
        category = unicodedata.category(character)
        if category[0] in "LN" or category == "Mc":
            spelling = f" {character} " if unicodedata.name(character, "").startswith(_UNSPACED) else character
        elif category not in ("Mn", "Cf") or character == "\N{ZERO WIDTH SPACE}":
            spelling = " "
        self[code] = spelling
        return spelling


_SPELLINGS = _Spellings()


def words_of(text: str) -> list[str]:
    """Split a text into runs of letters and digits, without case, accents or invisible characters."""
    return unicodedata.normalize("NFKD", text).casefold().translate(_SPELLINGS).split()


def _extended(hashes: NDArray[np.uint64], words: NDArray[np.uint32]) -> NDArray[np.uint64]:
    """Hash one more word into each run."""
    return (hashes ^ (hashes >> np.uint64(29))) * _MULTIPLIER + words


def _run_starts(words: NDArray[np.uint32], length: int) -> Ints:
    """Return where each run of this length starts that has no 0, and so lies within one text."""
    zeros = running_total(words == 0)
    return np.flatnonzero(zeros[length:] == zeros[: max(0, len(zeros) - length)])


class _SortedRuns:
    """Runs of one length among some words, sorted by their hashes."""

    def __init__(self, words: NDArray[np.uint32], starts: Ints, length: int) -> None:
        self._words = words
        hashes = np.zeros(len(starts), np.uint64)
        for offset in range(length):
            hashes = _extended(hashes, words[offset:][starts])
        order = hashes.argsort(kind="stable")
        self._starts = starts[order]
        self._hashes = hashes[order]

    def candidates(self, hashes: NDArray[np.uint64]) -> tuple[Ints, Ints]:
        """Say which of these hashes are here, and at which slots."""
        slots = self._hashes.searchsorted(hashes)
        hits = (self._hashes[np.minimum(slots, len(self._hashes) - 1)] == hashes).nonzero()[0]
        return hits, slots[hits]

    def confirmed(self, run: NDArray[np.uint32], slot: int) -> int | None:
        """Compare a run with the runs that have the hash at this slot. Return where an equal run starts, or None."""
        places = self._starts[slot : self._hashes.searchsorted(self._hashes[slot], "right")]
        return next((int(at) for at in places if (self._words[at : at + len(run)] == run).all()), None)


class RunIndex:
    """Every run of `length` words in some texts, and each shorter text as one run.

    Words are numbered from 1, and 0 stands between texts.
    """

    def __init__(self, texts: Iterable[Sequence[str]], length: int) -> None:
        self._length = length
        self._numbers: dict[str, int] = {}
        numbered = [
            np.array([*(self._numbers.setdefault(word, len(self._numbers) + 1) for word in text), 0], np.uint32)
            for text in texts
        ]
        self._words = np.concatenate(numbered)
        self._edges = running_total(list(map(len, numbered)))
        sizes = np.diff(self._edges) - 1
        starts = {size: self._edges[:-1][sizes == size] for size in np.unique(sizes[sizes < length]).tolist()}
        if (sizes >= length).any():
            starts[length] = _run_starts(self._words, length)
        self._runs = {size: _SortedRuns(self._words, own, size) for size, own in starts.items()}

    def first_matches(self, texts: Iterable[Sequence[str]]) -> dict[int, int]:
        """Return, for each of these texts that shares a run, where the first such run lies in the index."""
        numbers: list[int] = []
        ends = []
        for text in texts:
            numbers += map(self._numbers.get, text, repeat(0))
            numbers.append(0)
            ends.append(len(numbers))
        words = np.array(numbers, np.uint32)
        found: dict[int, int] = {}
        for size, starts, hashes in self._hashed(words):
            runs = self._runs[size]
            hits, slots = runs.candidates(hashes)
            owners = np.searchsorted(ends, starts[hits], "right")
            for owner, start, slot in zip(owners.tolist(), starts[hits].tolist(), slots.tolist(), strict=True):
                if owner not in found and (place := runs.confirmed(words[start : start + size], slot)) is not None:
                    found[owner] = place
        return dict(sorted(found.items()))

    def _hashed(self, words: NDArray[np.uint32]) -> Iterator[tuple[int, Ints, NDArray[np.uint64]]]:
        """Yield, for each length that the index has, the starts and the hashes of the runs that have no 0."""
        starts = _run_starts(words, min(self._runs))
        hashes = np.zeros(len(starts), np.uint64)
        for offset in range(max(self._runs)):
            following = words[offset:][starts]
            if offset >= min(self._runs):
                goes_on = following != 0
                starts, hashes, following = starts[goes_on], hashes[goes_on], following[goes_on]
            hashes = _extended(hashes, following)
            if offset + 1 in self._runs:
                yield offset + 1, starts, hashes

    def run_at(self, place: int) -> tuple[int, str]:
        """Return the number of the text that a run lies in, and its words."""
        text = int(self._edges.searchsorted(place, "right")) - 1
        spellings = ["", *self._numbers]
        end = min(place + self._length, self._edges[text + 1] - 1)
        return text, " ".join(spellings[number] for number in self._words[place:end])

    def identity(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self._length} {' '.join(self._numbers)}".encode() + self._words.tobytes())
