"""Finding a text in a run of tokens, however the text was cut into tokens.

Tables over the vocabulary find the places whose tokens could spell a short piece of the text, the *needle*. They may
give a false place, but never miss one. Only the tokens near those places are decoded, and the decoded text decides.

A *state* of the scan is a set of bits. Bit n means that the needle's first n characters were just read.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom._core.kernels import flagged
from guideloom._ingest.tokenizers import Tokenizer

_LONGEST_NEEDLE = 32  # In characters. A state has one bit for each.
_BLOCK = 128  # Tokens that are decoded at once.
_MARGIN = 8  # More tokens on each side of a block, since its first and last may be spelled in another way.
_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # How a token that is part of a character is spelled.


class Vocabulary:
    """What all needles need of a tokenizer. `sample` is some of the corpus's ids, to judge how common each is."""

    def __init__(self, tokenizer: Tokenizer, sample: NDArray[Any]) -> None:
        self.tokenizer = tokenizer
        self.spellings = [tokenizer.decode_within([id]) for id in range(tokenizer.vocab_size)]
        self.array = np.array(self.spellings, np.dtypes.StringDType())
        self.lengths = np.array([min(len(spelling), _LONGEST_NEEDLE) for spelling in self.spellings], np.uint32)
        self._endings: Counter[str] = Counter()  # How many of the sample's tokens end in each string.
        for id, count in zip(*np.unique(sample.clip(0, len(self.spellings) - 1), return_counts=True), strict=True):
            spelling = self.spellings[id]
            self._endings.update({spelling[start:]: count for start in range(len(spelling))})

    def as_stored(self, text: str) -> str:
        """Return a text as the data spells it. A tokenizer may change case, accents or blanks, and so must a search."""
        tokenizer = self.tokenizer
        before, after = ("a" if edge.isspace() else "" for edge in (text[0], text[-1]))  # Keeps blanks at the ends.
        guarded = f"{before}{text}{after}"
        with suppress(Exception):  # The tokenizer cannot encode the text, so it has not changed the text either.
            if tokenizer.decode(tokenizer.encode([guarded])[0].tolist()) == guarded:
                return text
            stored = tokenizer.decode(tokenizer.encode_markup([guarded])[0].tolist())
            stored = stored.removeprefix(before).removesuffix(after)
            words = stored
            for token in tokenizer.special_tokens:
                words = words.replace(token, "")
            if words.strip():  # Otherwise only tokens for unknown characters are left, which stand for any text.
                return stored
        return text

    def rarest_part(self, text: str) -> str:
        """Choose a needle that few tokens could begin, since the scan must follow up each such token."""
        starts = range(max(1, len(text) - _LONGEST_NEEDLE // 2))
        parts = [text[start : start + _LONGEST_NEEDLE] for start in starts]
        return min(parts, key=lambda part: sum(self._endings[part[:length]] for length in range(1, len(part) + 1)))


class Needle:
    """Finds one text."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._text = text = vocabulary.as_stored(text)
        self._tokenizer = vocabulary.tokenizer
        self._lengths = vocabulary.lengths
        # Tokens can end within a character beyond ASCII. A needle with such characters must suspect every such token.
        plain = max(re.findall("[\0-\x7f]*", text), key=len)
        needle = vocabulary.rarest_part(plain if len(plain) > 3 or text.isascii() else text)
        spellings = vocabulary.spellings
        self._holds = np.array([needle in each or (_PARTIAL in each and not needle.isascii()) for each in spellings])
        # For each token: the states that it begins, the states that it can follow, and the states that it completes.
        self._begins, self._continues, self._ends = np.zeros((3, len(spellings)), np.uint32)
        for read in range(1, len(needle)):
            bit = np.uint32(1 << read)
            start, rest = np.array([[needle[:read]], [needle[read:]]], vocabulary.array.dtype)
            self._begins[np.strings.endswith(vocabulary.array, start)] |= bit
            self._ends[np.strings.startswith(vocabulary.array, rest)] |= bit
            self._continues[np.strings.startswith(rest, vocabulary.array)] |= bit
        padding = 2 ** len(spellings).bit_length() - len(spellings)
        self._is_first = np.pad(self._holds | (self._begins > 0), (0, padding))
        # A special token matches only as a whole. Otherwise "text" would be found in every "<|endoftext|>".
        self._barred = {id: token for token, id in self._tokenizer.special_tokens.items() if token not in text}
        self._is_first[list(self._barred)] = False

    def matches(self, ids: NDArray[Any], edges: Ints) -> Iterator[tuple[int, Ints]]:
        """Search the records `ids[edges[n] : edges[n + 1]]`.

        Yield the n of each record that holds the text, and a start and a stop within it for each occurrence.
        """
        places = np.sort(self._places(ids))
        for number in np.unique(edges.searchsorted(places, "right") - 1).tolist():
            first, stop = edges[number : number + 2]
            own_places = places[places.searchsorted(first) : places.searchsorted(stop)] - first
            if spans := list(self._spans(ids[first:stop], own_places)):
                yield number, np.array(spans)

    def _places(self, ids: NDArray[Any]) -> Ints:
        """Return places among the ids, at least one for each time that the needle comes."""
        highest = len(self._ends) - 1
        places = flagged(ids, self._is_first)
        tokens = ids[places].clip(0, highest)
        found = [places[self._holds[tokens]]]
        states = self._begins[tokens]
        while len(places):
            is_alive = (states > 0) & (places + 1 < len(ids))
            places = places[is_alive] + 1
            states = states[is_alive]
            tokens = ids[places].clip(0, highest)
            found.append(places[(states & self._ends[tokens]) > 0])
            states = (states & self._continues[tokens]) << self._lengths[tokens]
        return np.concatenate(found)

    def _spans(self, ids: NDArray[Any], places: Ints) -> Iterator[tuple[int, int]]:
        """Yield a span for each time that the text comes in a record, decoding only the blocks near some places."""
        reach = len(self._text.encode(errors="replace")) + _MARGIN  # A token holds a byte at least.
        block_size = max(_BLOCK, reach)
        highest = self._tokenizer.vocab_size - 1
        first = 0
        for block in np.unique(places // block_size).tolist():
            first = max(first, block * block_size - reach)
            stop = (block + 1) * block_size + reach
            while span := self._first_span(ids[first:stop].clip(0, highest).tolist()):
                if not self._cuts_a_special_token(ids[first + span[0] : first + span[1]].clip(0, highest).tolist()):
                    yield first + span[0], first + span[1]
                first += span[0] + 1

    def _cuts_a_special_token(self, ids: list[int]) -> bool:
        """Say whether a match needs part of a special token. The blank that a decoder puts before one is no part."""
        spelled = self._tokenizer.decode_within(ids)
        for id in self._barred.keys() & ids:
            spelled = spelled.replace(self._barred[id], "")
        return self._text not in spelled

    def _first_span(self, ids: list[int]) -> tuple[int, int] | None:
        """Find the fewest tokens that hold the text where it first comes."""
        text, decode = self._text, self._tokenizer.decode_within
        if text not in decode(ids):
            return None
        stop = bisect_left(range(len(ids) + 1), True, key=lambda stop: text in decode(ids[:stop]))
        start = bisect_left(range(stop), True, key=lambda start: text not in decode(ids[start:stop])) - 1
        return start, stop
