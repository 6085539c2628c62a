"""Records as the texts that they were made of."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from guideloom._io import Plan
from guideloom.errors import RecordError, SchemaError
from guideloom.storage._tokenizer import is_ids_only, stored_identity
from guideloom.storage.formats import token_field
from guideloom.storage.reading import Decoder, Reads

if TYPE_CHECKING:
    from guideloom._ingest.tokenizers import Tokenizer

_TEXT_FIELDS = ("text", "txt")  # The second is WebDataset's.
_TOKEN_FIELDS = ("tokens", "input_ids")
_LAST_TOKENS = 8  # Enough to hold an end-of-text and the blanks after it.


def read_texts(decoder: Decoder, reads: Reads, *, tokenizer: Any) -> Plan[Iterator[str]]:
    """Read records as texts. `tokenizer` is the user's, or None for the one that made the data."""
    assert reads.records is not None
    numbers = reads.records.tolist()
    if decoder.shards.table.schema.kind == "documents":
        samples = yield from decoder.read(reads)
        records = zip(samples.items(0, samples.count), numbers, strict=True)
        return (_text_in(decoder, record, number, tokenizer) for record, number in records)
    field = token_field(decoder.path, decoder.dtype)
    detokenizer = _Detokenizer(decoder, tokenizer)
    arrays = (yield from decoder.shards.rows.read(reads.extents)).arrays(decoder.dtype, 0, len(numbers))
    return map(detokenizer.text, arrays if field is None else [rows[field] for rows in arrays], numbers)


def _text_in(decoder: Decoder, record: Any, number: int, tokenizer: Any) -> str:
    """Return the text of a decoded document: the document itself, its text field, or its tokens spelled out."""
    value = record
    if isinstance(record, Mapping):
        field = next((name for name in (*_TEXT_FIELDS, *_TOKEN_FIELDS) if name in record), None)
        if field is None:
            raise SchemaError(
                f"Record {number} of {decoder.path} has no field 'text', but {str(list(record))[:300]}. "
                "Index the storage, and take the field that you want."
            )
        value = record[field]
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | memoryview):
        try:
            return str(value, "utf-8")
        except UnicodeError as error:
            raise RecordError(f"Record {number} of {decoder.path} is not text in UTF-8: {error}.") from None
    if _is_ids(value):
        return _Detokenizer(decoder, tokenizer).text(np.asarray(value), number)
    raise SchemaError(
        f"Record {number} of {decoder.path} holds {type(value).__name__} in the place of a text. "
        "Index the storage to get the record as it is."
    )


def _is_ids(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return isinstance(value, list | tuple) and all(type(item) is int for item in value)


class _Detokenizer:
    """Spells a record's ids out, without the tokens that a build puts around each document.

    It decodes one record at a time. A library's batch call starts its threads, which a forked worker cannot use.
    """

    def __init__(self, decoder: Decoder, given: Any) -> None:
        self._path = decoder.path
        self._tokenizer = tokenizer = _required_tokenizer(decoder, given)
        attributes = decoder.shards.table.schema.attributes
        identity = stored_identity(attributes)
        stored_eos = identity.get("eos_id")  # A build may have been given another one than the tokenizer's own.
        self._eos = stored_eos if type(stored_eos) is int else tokenizer.eos_id
        self._template = attributes.get("chat_template")
        eos = [] if self._eos is None else [self._eos]
        suffix = list(tokenizer.suffix)
        self._endings = [suffix + eos, suffix, eos]
        # Some other tools put the end-of-text before each document.
        self._beginnings = [list(tokenizer.prefix)] if identity else [list(tokenizer.prefix), eos]

    def text(self, ids: Any, number: int) -> str:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._tokenizer.vocab_size:
            unknown = ids.min() if ids.min() < 0 else ids.max()
            raise RecordError(
                f"Record {number} of {self._path} has the id {unknown}, which the tokenizer {self._tokenizer.name} "
                "lacks. Give the tokenizer that made the data."
            )
        strip = self._without_added_eos if self._template else self._without_affixes
        return self._tokenizer.decode(strip(ids.tolist()))

    def _without_affixes(self, ids: list[int]) -> list[int]:
        ending = next((each for each in self._endings if each and ids[-len(each) :] == each), [])
        ids = ids[: len(ids) - len(ending)]
        beginning = next((each for each in self._beginnings if each and ids[: len(each)] == each), [])
        return ids[len(beginning) :]

    def _without_added_eos(self, ids: list[int]) -> list[int]:
        """Keep what a chat template wrote. The build added an end-of-text only if that was not the last token."""
        if self._eos is None or ids[-1:] != [self._eos]:
            return ids
        eos_text = self._tokenizer.decode([self._eos])
        template_writes_eos = "eos_token" in str(self._template) or eos_text in str(self._template)
        had_ended = self._tokenizer.decode(ids[-_LAST_TOKENS:-1]).rstrip().endswith(eos_text)
        return ids if template_writes_eos and not had_ended else ids[:-1]


def _required_tokenizer(decoder: Decoder, given: Any) -> Tokenizer:
    way_out = "Name the one that made the data, as in text(0, tokenizer='gpt2')."
    try:
        tokenizer = decoder.tokenizer(given)
    except (OSError, ValueError) as error:
        if given is None:
            error.add_note(f"The tokenizer of {decoder.path} was not found. {way_out}")
        raise
    if tokenizer is None or is_ids_only(tokenizer.name):
        raise SchemaError(f"{decoder.path} holds token ids, and names no tokenizer that has their text. {way_out}")
    return tokenizer
