"""A long text's ids, piece by piece, as the tokenizer would give them for the whole.

A tokenizer is a black box here. It may merge across any cut, and add ids of its own at both ends. So pieces overlap,
and only ids that are far from both ends of what was encoded are used. Two pieces are joined only if the overlap,
encoded alone, ends as the first piece does and begins as the second does: that shows where its ids lie in each, and
that neither cut reaches the joint. Otherwise the two are encoded as one.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from guideloom._core import Ints, whole_number
from guideloom.errors import RecordError

PIECE = 2**15  # Characters. Tokenizers slow down on longer texts.
MAX_PIECE = 2**24
_OVERLAP = 2**10
_FEWEST_IDS = 16  # In an overlap, a quarter of which must be more than a tokenizer adds at either end.
_WORD_END = re.compile(r"(?<=\S)\s")


class CharTokenizer:
    """The default tokenizer: each byte of UTF-8, modulo `vocab_size`. Below 256 that can confuse bytes, and warns."""

    __module__ = "guideloom.config"  # `torch.save` stores a class's path, and only the public path is sure to stay.

    def __init__(self, vocab_size: int = 256) -> None:
        self.vocab_size = whole_number("vocab_size", vocab_size, 1)

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text."""
        data = text.encode()
        if self.vocab_size >= 256 or max(data, default=0) < self.vocab_size:
            return list(data)
        message = f"With vocab_size={self.vocab_size}, different bytes get the same id. Raise it to 256 to keep them."
        warnings.warn(message, stacklevel=2)
        return [byte % self.vocab_size for byte in data]

    __call__ = encode


class EncodedPiece(NamedTuple):
    """Some of the text's ids, and how to find them again: encode from character `start`, and skip `first` ids."""

    ids: Ints
    start: int
    first: int


def pieces_of(parts: Iterable[str]) -> Iterator[str]:
    """Cut a text anew, between words where it has any: a tokenizer may know only whole words."""
    text = ""
    for part in parts:
        text += part
        while len(text) >= 2 * PIECE:
            end = _WORD_END.search(text, PIECE, 2 * PIECE - _OVERLAP)
            cut = end.start() if end else PIECE
            yield text[:cut]
            text = text[cut:]
    if text:
        yield text


def encoded_pieces(parts: Iterable[str], encode: Callable[[str], Ints], start: int = 0) -> Iterator[EncodedPiece]:
    """Yield the ids of a text that begins at character `start` of its file."""
    pieces = pieces_of(parts)
    text = next(pieces, "")
    ids = encode(text) if text else np.zeros(0, np.int64)
    first = 0
    while following := next(pieces, ""):
        end = _WORD_END.search(text, len(text) - 2 * _OVERLAP, len(text) - _OVERLAP)
        overlap = text[end.start() if end else -_OVERLAP :]
        shared = encode(overlap)
        later = encode(overlap + following)
        margin = len(shared) // 4
        if (
            len(shared) >= _FEWEST_IDS
            and np.array_equal(shared[-2 * margin :], ids[-2 * margin :])
            and np.array_equal(shared[:-margin], later[: len(shared) - margin])
        ):
            yield EncodedPiece(ids[first:-margin], start, first)
            start += len(text) - len(overlap)
            text = overlap + following
            ids = later
            first = len(shared) - margin
            continue
        while len(following) < len(text) and (more := next(pieces, "")):  # Doubling keeps the work linear.
            following += more
        text += following
        head = ids[:first]
        if len(text) <= MAX_PIECE:
            ids = encode(text)
        if len(text) > MAX_PIECE or not np.array_equal(ids[:first], head):
            raise RecordError(
                f"From character {start:,} on, the text cannot be cut anywhere without changing its ids. Is the "
                f"tokenizer random, or does it truncate or pad? A piece may have up to {MAX_PIECE:,} characters."
            )
    yield EncodedPiece(ids[first:], start, first)


def blocks_of(pieces: Iterable[EncodedPiece], size: int, skip: int = 0) -> Iterator[tuple[Ints, tuple[int, int]]]:
    """Yield blocks of `size + 1` ids that overlap by one id, each with the position at which the next block begins.

    The last block may be shorter, but has at least two ids.
    """
    held = np.zeros(0, np.int64)
    for piece in pieces:
        ids = piece.ids[skip:]
        first = piece.first + skip
        skip = max(0, skip - len(piece.ids))
        first -= len(held)
        held = np.concatenate([held, ids])
        while len(held) > size:  # The block's last id, with which the next begins, is always in this piece.
            first += size
            yield held[: size + 1], (piece.start, first)
            held = held[size:]
    if len(held) > 1:
        yield held, (piece.start, first + len(held) - 1)
