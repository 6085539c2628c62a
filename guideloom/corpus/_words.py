"""Text as words, and an index that finds the runs of words which a text shares with some others."""

import unicodedata
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._util import Ints, running_total

# Scripts that put no spaces between words. Each of their letters counts as one.
_UNSPACED = ("CJK ", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Spellings(dict[int, str | None]):
    """What each character becomes, for `str.translate`."""

    def __missing__(self, code: int) -> str | None:
        character, spelling = chr(code), None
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


class RunIndex:
    """Every run of `length` words in some texts. Words are numbered from 1, and 0 stands between texts."""

    def __init__(self, texts: Iterable[Sequence[str]], length: int) -> None:
        self._length, self._numbers = length, dict[str, int]()
        numbered = [
            np.array([*(self._numbers.setdefault(word, len(self._numbers) + 1) for word in text), 0], np.uint32)
            for text in texts
        ]
        self._words, self._edges = np.concatenate(numbered), running_total(list(map(len, numbered)))
        starts, hashes = self._runs(self._words)
        order = hashes.argsort(kind="stable")
        self._starts, self._hashes = starts[order], hashes[order]

    def _runs(self, words: NDArray[np.uint32]) -> tuple[Ints, NDArray[np.uint64]]:
        """Find the runs that have no 0, and hash them."""
        zeros = running_total(words == 0)
        starts = (zeros[self._length :] == zeros[: max(0, len(zeros) - self._length)]).nonzero()[0]
        hashes = np.zeros(len(starts), np.uint64)
        for offset in range(self._length):
            hashes = (hashes ^ (hashes >> np.uint64(29))) * _MULTIPLIER + words[offset:][starts]
        return starts, hashes

    def first_matches(self, texts: Iterable[Sequence[str]]) -> dict[int, int]:
        """Return, for each of these texts that shares a run, where the first such run lies in the index."""
        numbers: list[int] = []
        ends = []
        for text in texts:
            numbers += map(self._numbers.get, text, repeat(0))
            numbers.append(0)
            ends.append(len(numbers))
        words, found = np.array(numbers, np.uint32), dict[int, int]()
        starts, hashes = self._runs(words)
        slots = self._hashes.searchsorted(hashes)
        hits = (self._hashes[np.minimum(slots, len(self._hashes) - 1)] == hashes).nonzero()[0]
        owners = np.searchsorted(ends, starts[hits], "right")
        for owner, start, slot in zip(owners.tolist(), starts[hits].tolist(), slots[hits].tolist(), strict=True):
            if owner not in found and (place := self._confirmed(words[start : start + self._length], slot)) is not None:
                found[owner] = place
        return found

    def _confirmed(self, run: NDArray[np.uint32], slot: int) -> int | None:
        """Compare a run with those of the index that have the hash at this slot."""
        places = self._starts[slot : self._hashes.searchsorted(self._hashes[slot], "right")]
        return next((int(at) for at in places if (self._words[at : at + self._length] == run).all()), None)

    def run_at(self, place: int) -> tuple[int, str]:
        """Return the number of the text that a run lies in, and its words."""
        spellings = ["", *self._numbers]
        words = " ".join(spellings[number] for number in self._words[place : place + self._length])
        return int(self._edges.searchsorted(place, "right")) - 1, words

    def identity(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self._length} {' '.join(self._numbers)}".encode() + self._words.tobytes())
