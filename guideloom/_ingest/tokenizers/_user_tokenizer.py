"""Calling a user's tokenizer as the user would, for loaders that tokenize while they read."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom._ingest.tokenizers._load import load_tokenizer
from guideloom.errors import RecordError


class UserTokenizer:
    """Gives the ids that a user's tokenizer would give for each text alone, its own special tokens included.

    It takes what `load_tokenizer` does, a function of a text, or an object with `encode`. An object that is both is
    called, unless `prefer_encode` is set.
    """

    def __init__(self, tokenizer: Any, *, prefer_encode: bool = False) -> None:
        self._loaded = None
        self._affixes = (0, 0)  # The number of special tokens before and after each text.
        self._cuts_left = False
        self._takes_lists: bool | None = None  # Unknown until it is tried.
        is_name = isinstance(tokenizer, str | os.PathLike)
        if is_name or hasattr(tokenizer, "to_str") or hasattr(tokenizer, "encode_ordinary"):
            self._loaded = load_tokenizer(tokenizer)
            self._affixes = len(self._loaded.prefix), len(self._loaded.suffix)
            return
        ways = (getattr(tokenizer, "encode", None), tokenizer)
        function = next(filter(callable, ways if prefer_encode else reversed(ways)), None)
        if function is None:
            raise TypeError(f"tokenizer must be a name, a function or an object with encode(), not {tokenizer!r}.")
        self._function = function
        self._batch_function = function if function is tokenizer else getattr(tokenizer, "encode_batch", None)
        self._options = {}
        if any(base.__name__ == "PreTrainedTokenizerBase" for base in type(tokenizer).__mro__):  # From transformers.
            self._options = {"verbose": False}  # It would warn of texts that are too long, which we cut ourselves.
            self._affixes = _affixes_of(tokenizer)
            self._cuts_left = tokenizer.truncation_side == "left"

    def truncated(self, values: NDArray[Any], length: int) -> NDArray[Any]:
        """Cut a text's ids, or values that line up with them, as the tokenizer would: its special tokens stay."""
        before, after = self._affixes
        if len(values) <= length or length < before + after:
            return values[:length]
        head = before if self._cuts_left else length - after
        return np.concatenate([values[:head], values[len(values) - (length - head) :]])

    def encode(self, text: str) -> Ints:
        if self._loaded is not None:
            return self.encode_batch([text])[0]
        return _unpadded(self._function(text, **self._options))

    def encode_batch(self, texts: list[str]) -> list[Ints]:
        """Encode several texts, in one call if the tokenizer turns out to accept a list."""
        if (loaded := self._loaded) is not None:
            prefix, suffix = np.array(loaded.prefix, np.int64), np.array(loaded.suffix, np.int64)
            return [np.concatenate([prefix, ids, suffix], dtype=np.int64) for ids in loaded.encode_markup(texts)]
        if self._takes_lists:
            return self._in_one_call(texts)
        if self._takes_lists is None and self._batch_function is not None and len(texts) > 1:
            self._takes_lists = False
            with suppress(Exception):  # A real failure comes again below, for the one text that causes it.
                ids = self._in_one_call(texts)
                self._takes_lists = True
                return ids
        return [self.encode(text) for text in texts]

    def _in_one_call(self, texts: list[str]) -> list[Ints]:
        assert self._batch_function is not None
        result = self._batch_function(list(texts), **self._options)
        rows: Sequence[Any] = _ids_in(result)
        if len(rows) != len(texts):
            raise RecordError(f"The tokenizer gave {len(rows):,} results for {len(texts):,} texts.")
        ids = [_unpadded(row) for row in rows]
        masks = _field(result, "attention_mask")
        if masks is None or len(set(map(len, ids))) > 1:
            return ids
        return [_unpadded(row, mask) for row, mask in zip(ids, masks, strict=True)]


def _affixes_of(tokenizer: Any) -> tuple[int, int]:
    """Count the special tokens that a tokenizer of transformers puts before and after a text."""
    added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    before = added.index(0) if 0 in added else 0
    return before, sum(added) - before


def as_ids(values: Any, name: str) -> Ints:
    """Return values as one array of int64, or raise an error about `name`. A batch of one sequence is accepted too."""
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.array(None)
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    whole = array.dtype.kind in "biu" or (array.dtype.kind == "f" and bool((array == np.trunc(array)).all()))
    if array.ndim != 1 or not whole:
        raise RecordError(f"{name} must be one sequence of whole numbers, not {str(values)[:80]!r}.")
    return array.astype(np.int64, copy=False)


def _field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def _ids_in(result: Any) -> Any:
    return next((ids for name in ("input_ids", "ids") if (ids := _field(result, name)) is not None), result)


def _unpadded(result: Any, mask: Any = None) -> Ints:
    """Return the ids in a tokenizer's result for one text, without the padding that `mask` or its own mask marks."""
    ids = as_ids(_ids_in(result), "What the tokenizer returns")
    mask = _field(result, "attention_mask") if mask is None else mask
    return ids if mask is None else ids[np.ravel(mask) != 0]
