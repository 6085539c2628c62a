"""Turning records into tokens: texts, lists of ids with or without a loss mask, and conversations."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._inputs import MASK_KEYS, MISSING, ReadOptions, Records, field, no_field
from guideloom._kernels import IGNORED
from guideloom._shards import Location
from guideloom._tokenizers import MASKS_VERSION, Chat, Ids, Rendered, Tokenizer
from guideloom.corpus._job import Encoder
from guideloom.corpus._splits import FileSplit, ItemSplit, ShardInput
from guideloom.corpus._summary import Tally
from guideloom.errors import RecordError
from guideloom.storage import JoinedRecords, Origin, StreamStorage, Writer
from guideloom.storage_format import StreamNumpyFormat

_LOOKED_AT = 1000  # All shards have the same fields, so this many records at the start decide whether there is a mask.


class _Masked(NamedTuple):
    ids: Ids
    mask: NDArray[np.uint8]


class TokenEncoder(Encoder):
    """Reads the records of text files, and tokenizes them.

    A prepared value is a text, an array of ids, a `_Masked`, or a list of one or two rendered conversations. `masked`
    says whether the dataset has a loss mask, from conversations or from the records themselves.
    """

    command = "`guideloom build`"

    def __init__(self, options: ReadOptions, tokenizer: Tokenizer, chat: Chat | None, masked: bool) -> None:
        self.options, self.tokenizer, self.chat, self.masked = options, tokenizer, chat, masked
        self.id_field, self.limits = options.id_field, (options.max_record_bytes, options.max_depth)
        self.tokenizer_json, self.masks_version = tokenizer.definition, MASKS_VERSION if chat else 0
        self.has_pairs = options.schema == "preference"
        flags = ["loss_mask", "rejected", "rejected_mask"] if self.has_pairs else ["loss_mask"] if masked else []
        self.dtype = np.dtype([("tokens", tokenizer.dtype), *((name, "u1") for name in flags)])
        self._attributes = {"tokenizer": tokenizer.identity()} | ({"schema": "preference"} if self.has_pairs else {})

    def settings(self) -> dict[str, Any]:
        tokenizer = self.tokenizer
        own_masks = {"the records' own loss mask": True} if self.masked else {}
        return {
            "tokenizer": tokenizer.name,
            "the tokenizer's hash": xxhash.xxh3_64_hexdigest(tokenizer.definition or tokenizer.fingerprint.encode()),
            "eos_token": tokenizer.eos_id,
            "the chat template's hash": None,
            **self.options.settings(),
            **(self.chat.settings() if self.chat else own_masks),
        }

    def records(self, split: FileSplit | ItemSplit, advance: Callable[[int], None]) -> Records:
        return split.records(self.options, advance)

    def writer(self, location: Location) -> Writer[Any]:
        storage: StreamStorage[Any, Any] = StreamStorage(location, StreamNumpyFormat(self.dtype))
        return storage.sync_writer(overwrite=True, attributes=self._attributes)

    def use_threads(self, count: int) -> None:
        self.tokenizer.use_threads(count)

    def batch_bytes(self, threads: int) -> int:
        """One thread is fastest on a batch that fits its cache. Several need enough records to share."""
        return 2**17 if threads == 1 else min(2**23, threads * 2**19)

    def prepare(self, record: Any, origin: Origin, tally: Tally) -> tuple[Any, int]:
        name = self.options.text_field
        value = (record.get(name) or field(record, name)) if type(record) is dict else record  # `get` is only quicker.
        if type(value) is not str or self.chat:
            value = self._checked(value, record)
            if type(value) is np.ndarray:
                return self._with_mask(value, record, origin, tally), len(value)
            if type(value) is list:
                return value, sum(len(chat.text) for chat in value)
        elif not value.isascii():
            value.encode()
        return value, len(value)

    def _checked(self, value: Any, record: Any) -> Any:
        """Check whatever is not plainly a text, and render conversations."""
        name = self.options.text_field
        value = value.decode() if type(value) is bytes else value
        if value is MISSING:
            raise no_field(record, name)
        if value is None:
            raise RecordError(f"its {name!r} is null")
        if value in ("", []) and self.options.schema in ("messages", "sharegpt"):  # Others have further texts.
            return ""
        if self.chat:
            return self.chat.render(name, value, record if type(record) is dict else {})
        if type(value) is list and type(value[0]) is dict:
            raise RecordError(f"its {name!r} is a list of objects (for conversations, give --chat)")
        if type(value) is list and set(map(type, value)) == {int}:
            return self._ids(value)
        if type(value) is not str:
            raise RecordError(f"its {name!r} must be text or a list of token ids, not {ascii(value)[:60]}")
        return value

    def _ids(self, ids: list[int]) -> Ids:
        tokenizer = self.tokenizer
        for id in (min(ids), max(ids)):
            if not 0 <= id < tokenizer.vocab_size:
                raise RecordError(
                    f"it holds the id {id}, but those of {tokenizer.name!r} run from 0 to {tokenizer.vocab_size - 1} "
                    "(name the tokenizer that made it with --tokenizer)"
                )
        return np.array(ids, "<u4")

    def _with_mask(self, ids: Ids, record: Any, origin: Origin, tally: Tally) -> Ids | _Masked:
        if not self.options.reads_masks:
            with suppress(RecordError):
                if _mask_of(record, ids) is not None:
                    tally.warn(origin, "its mask is not stored, since the ids are not in a field such as 'input_ids'")
            return ids
        if (mask := _mask_of(record, ids)) is None:
            return ids
        if not self.masked:
            raise RecordError(
                f"it has a loss mask, but the dataset stores none, since the first {_LOOKED_AT:,} records had none "
                "(put one with a mask among those)"
            )
        if not mask.any():
            raise RecordError("its mask is 0 everywhere, so nothing would be learned")
        return _Masked(ids, mask)

    def encode(self, values: list[Any], tally: Tally) -> JoinedRecords:
        if not self.chat:
            return self._masked_documents(values) if self.masked else self._documents(values)
        records = self._conversations(self.chat, values)
        tally.summary.dropped_reasoning += sum(chat.dropped_reasoning for chats in values for chat in chats)
        return records

    def store(self, writer: Writer[Any], shard: int, records: JoinedRecords, origins: list[Origin]) -> None:
        writer.extend(shard, records, origins=origins)  # type: ignore[arg-type]

    def _masked_documents(self, values: list[Any]) -> JoinedRecords:
        """A document without a mask is learned whole. An added end-of-text is learned if the last id is."""
        plain = self._documents([value.ids if type(value) is _Masked else value for value in values])
        rows = np.ones(len(plain.rows), self.dtype)
        rows["tokens"] = plain.rows["tokens"]
        for value, end, length in zip(values, plain.lengths.cumsum(), plain.lengths, strict=True):
            if type(value) is _Masked:
                rows["loss_mask"][end - length : end] = np.append(value.mask, value.mask[-1])[:length]
        return JoinedRecords(rows, plain.lengths)

    def _documents(self, values: list[Any]) -> JoinedRecords:
        """Texts get what the tokenizer puts around them. Ids are taken as they are. All end in one end-of-text."""
        tokenizer = self.tokenizer
        eos = np.array([tokenizer.eos_id])
        ending = tokenizer.suffix if tokenizer.suffix[-1:] == (tokenizer.eos_id,) else (*tokenizer.suffix, *eos)
        prefix, suffix = np.array(tokenizer.prefix, np.int64), np.array(ending, np.int64)
        encoded, added = iter(tokenizer.encode([v for v in values if type(v) is str])), len(prefix) + len(suffix)
        parts: list[Ids] = [eos[:0]]
        lengths = []
        for value in values:
            if type(value) is not str:
                is_ended = value[-1] == eos[0]
                parts += (value,) if is_ended else (value, eos)
                lengths.append(len(value) if is_ended else len(value) + 1)
            elif size := len(ids := next(encoded)):
                parts += (prefix, ids, suffix) if tokenizer.prefix else (ids, suffix)
                lengths.append(size + added)
            else:
                lengths.append(0)
        rows = np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")  # No id reaches vocab_size.
        return JoinedRecords(rows.view([("tokens", tokenizer.dtype)]), np.array(lengths, np.int64))

    def _conversations(self, renderer: Chat, values: list[list[Rendered]]) -> JoinedRecords:
        """A pair is one record: the chosen conversation, then the rejected one, which has no `loss_mask` of 1."""
        ids, masks = zip(*renderer.encode([chat for chats in values for chat in chats]), strict=True)
        lengths, mask = np.array(list(map(len, ids))), np.concatenate(masks)
        rows = np.zeros(len(mask), self.dtype)
        rows["tokens"], rows["loss_mask"] = np.concatenate(ids), mask
        if not self.has_pairs:
            return JoinedRecords(rows, lengths)
        rejected = (np.arange(len(lengths)) % 2).repeat(lengths)
        rows["rejected"], rows["rejected_mask"], rows["loss_mask"] = rejected, mask * rejected, mask * (1 - rejected)
        return JoinedRecords(rows, lengths[::2] + lengths[1::2])

    def content(self, value: Any) -> Any:
        if type(value) is list:  # Pairs go by their prompt, which often has several.
            value = value[0].text[: value[0].spans[0][0] if self.has_pairs else None]
        elif type(value) is _Masked:
            value = value.ids
        return value.encode() if isinstance(value, str) else value


def _mask_of(record: Any, ids: Collection[Any]) -> NDArray[np.uint8] | None:
    """Return 1 for each id that all masks of the record let a model learn, or None if that is every id."""
    learned = None
    for key in MASK_KEYS if type(record) is dict else ():
        values = record.get(key)
        # Labels that leave nothing out are a copy of the ids, or classes.
        if type(values) is not list or (key == "labels" and IGNORED not in values):
            continue
        if len(values) != len(ids):
            raise RecordError(f"its {key!r} has {len(values):,} values, but there are {len(ids):,} ids")
        if key == "labels":
            if any(label not in (IGNORED, id) for label, id in zip(values, ids, strict=True)):
                raise RecordError("each of its 'labels' must be -100 or the id at the same place, without a shift")
            mask = np.array(values) != IGNORED
        elif all(value in (0, 1) for value in values):
            mask = np.array(values, bool)
        else:
            raise RecordError(f"its {key!r} must hold only 0 and 1")
        learned = mask if learned is None else learned & mask
    return None if learned is None or learned.all() else learned.astype(np.uint8)


def look_for_masks(shards: Iterable[ShardInput], options: ReadOptions) -> tuple[bool, Iterable[ShardInput]]:
    """Say whether the first records have masks. Return the shards too, since an iterator of them is used up."""
    rest, seen = iter(shards), []

    def records() -> Iterator[Any]:
        for shard in rest:
            seen.append(shard)
            for split in shard.splits:
                yield from (record for _, record in split.records(options, lambda _: None))

    found = any(_has_mask(record, options) for record in islice(records(), _LOOKED_AT))
    return found, shards if isinstance(shards, Sequence) else chain(seen, rest)


def _has_mask(record: Any, options: ReadOptions) -> bool:
    with suppress(RecordError):  # It is reported when its shard is made.
        ids = field(record, options.text_field) if type(record) is dict else None
        return type(ids) is list and _mask_of(record, ids) is not None
    return False
