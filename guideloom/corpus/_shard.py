"""Making one shard: records are checked, encoded in batches, and written with their origins."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._shards import Schema, ShardWriter, describe_dtype
from guideloom._tokenizers import Chat, Ids, Rendered, Tokenizer
from guideloom.corpus._cpus import usable_cpus
from guideloom.corpus._masks import LOOKED_AT, mask_of
from guideloom.corpus._output import Output
from guideloom.corpus._pieces import ShardInput
from guideloom.corpus._records import MISSING, Doubt, Reading, decoded, field, no_field, not_unicode
from guideloom.corpus._summary import MAX_LISTED, BadRecord, BuildSummary, Concern, count_cause
from guideloom.errors import RecordError

_PER_DOCUMENT = 128  # What a document counts for beyond its text, so that a batch of tiny ones is bounded too.


class _Origin(msgspec.Struct, omit_defaults=True, gc=False):
    line: int
    file: str | None = None
    id: str | int | None = None


@dataclass(frozen=True)
class Job:
    """All that a worker needs to make any shard."""

    output: Output
    reading: Reading
    tokenizer: Tokenizer
    identity: dict[str, Any]
    chat: Chat | None
    validation: float
    skip: bool
    masked: bool  # Whether there is a loss mask, from conversations or from the records themselves.

    @property
    def has_pairs(self) -> bool:
        return self.reading.schema == "preference"

    @property
    def dtype(self) -> np.dtype[Any]:
        flags = ["loss_mask", "rejected", "rejected_mask"] if self.has_pairs else ["loss_mask"] if self.masked else []
        return np.dtype([("tokens", self.tokenizer.dtype), *((name, "u1") for name in flags)])

    def __call__(self, shard: ShardInput, advance: Callable[[int], None] = lambda _: None, threads: int = 0) -> None:
        """Make and commit a shard. `threads` are the tokenizer's, if they are not one for each core."""
        threads = threads or usable_cpus()
        # One thread is fastest on a batch that fits its cache. Several need enough documents to share.
        batch_bytes = 2**17 if threads == 1 else min(2**23, threads * 2**19)
        attributes = {"tokenizer": self.identity} | ({"schema": "preference"} if self.has_pairs else {})
        schema = Schema("stream", describe_dtype(self.dtype), "numpy", attributes)
        with ExitStack() as cleanup:
            writers = [ShardWriter(directory, schema, overwrite=True) for directory in self.output.datasets()]
            for writer in writers:
                cleanup.callback(writer.abandon)
            maker = _Maker(self, shard.number, writers, batch_bytes)
            for piece in shard.pieces:
                for line, record in piece.records(self.reading, advance):
                    maker.add(piece.file, line, record)
            maker.flush()
            for writer in writers:
                writer.commit(shard.number)
        self.output.report(shard.number, shard.key, maker.summary, list(maker.concerns.values()))


class _Encoded(NamedTuple):
    rows: NDArray[Any]
    lengths: NDArray[np.int64]  # 0 for a document without tokens.


class _Masked(NamedTuple):
    ids: Ids
    mask: NDArray[np.uint8]


class _Maker:
    def __init__(self, job: Job, number: int, writers: Sequence[ShardWriter], batch_bytes: int) -> None:
        self.job, self.number, self.writers, self.batch_bytes = job, number, writers, batch_bytes
        self.summary = BuildSummary(shards=1, learned_tokens=0 if job.masked else None)
        self.concerns: dict[str, Concern] = {}
        self._values: list[
            Any
        ] = []  # Texts, ids with or without a mask, or lists of one or two rendered conversations.
        self._origins: list[_Origin] = []
        self._size = 0

    def add(self, file: str | None, line: int, record: Any) -> None:
        reading, id = self.job.reading, None
        if type(record) is dict:
            value = record.get(reading.text_field) or field(record, reading.text_field)  # The first is only quicker.
            id = record.get(reading.id_field) or field(record, reading.id_field)
            if type(id) is not int and not (type(id) is str and id.isascii()):
                id = _storable(id)
        elif type(record) is Doubt:
            self._warn(file, line, record.reason)
            return
        else:
            value = record
        try:
            if type(value) is not str or self.job.chat:
                value = self._prepared(value, record)
                if type(value) is np.ndarray:
                    value = self._with_mask(value, record, file, line)
            elif not value.isascii():
                value.encode()
        except (RecordError, UnicodeError) as error:
            self.flush()  # So that errors come in the order of their lines.
            self._bad(file, line, not_unicode(error) if isinstance(error, UnicodeError) else error)
            return
        if not (size := len(value) if type(value) is str else _size(value)):
            self.summary.empty += 1
            return
        self._values.append(value)
        self._origins.append(_Origin(line, file, id))
        self._size += size + _PER_DOCUMENT
        if self._size >= self.batch_bytes:
            self.flush()

    def _prepared(self, value: Any, record: Any) -> Any:
        """Check whatever is not plainly a text."""
        name, chat = self.job.reading.text_field, self.job.chat
        value = decoded(value) if type(value) is bytes else value
        if isinstance(value, RecordError):
            raise value
        if value is MISSING:
            raise no_field(record, name)
        if value is None:
            raise RecordError(f"its {name!r} is null")
        if value in ("", []) and self.job.reading.schema in ("messages", "sharegpt"):  # Others have further texts.
            return ""
        if chat:
            return chat.render(name, value, record if type(record) is dict else {})
        if type(value) is list and type(value[0]) is dict:
            raise RecordError(f"its {name!r} is a list of objects (for conversations, give --chat)")
        if type(value) is list and set(map(type, value)) == {int}:
            return self._ids(value)
        if type(value) is not str:
            raise RecordError(f"its {name!r} must be text or a list of token ids, not {ascii(value)[:60]}")
        return value

    def _ids(self, ids: list[int]) -> Ids:
        tokenizer = self.job.tokenizer
        for id in (min(ids), max(ids)):
            if not 0 <= id < tokenizer.vocab_size:
                raise RecordError(
                    f"it holds the id {id}, but those of {tokenizer.name!r} run from 0 to {tokenizer.vocab_size - 1} "
                    "(name the tokenizer that made it with --tokenizer)"
                )
        return np.array(ids, "<u4")

    def _with_mask(self, ids: Ids, record: Any, file: str | None, line: int) -> Ids | _Masked:
        if not self.job.reading.reads_masks:
            with suppress(RecordError):
                if mask_of(record, ids) is not None:
                    self._warn(
                        file, line, "its mask is not stored, since the ids are not in a field such as 'input_ids'"
                    )
            return ids
        if (mask := mask_of(record, ids)) is None:
            return ids
        if not self.job.masked:
            raise RecordError(
                f"it has a loss mask, but the dataset stores none, since the first {LOOKED_AT:,} records had none "
                "(put one with a mask among those)"
            )
        if not mask.any():
            raise RecordError("its mask is 0 everywhere, so nothing would be learned")
        return _Masked(ids, mask)

    def _warn(self, file: str | None, line: int, reason: str) -> None:
        """Note a warning in the shard's report. One that is raised in a worker would not reach the user."""
        self.concerns.setdefault(reason, Concern(file, line, reason)).count += 1

    def _bad(self, file: str | None, line: int, reason: object) -> None:
        record = BadRecord(file, line, str(reason)[:2000].encode(errors="backslashreplace").decode())
        if not self.job.skip:
            raise RecordError(f"{record}. Correct it, or leave bad records out with --on-error skip.") from None
        self.summary.skipped += 1
        count_cause(self.summary, record.reason)
        if self.summary.skipped <= MAX_LISTED:
            self.summary.bad_records += (record,)

    def flush(self) -> None:
        values, origins = self._values, self._origins
        self._values, self._origins, self._size = [], [], 0
        if values:
            self._write(values, origins)

    def _write(self, values: list[Any], origins: list[_Origin]) -> None:
        try:
            rows, lengths = self._encoded(values)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A panic in a tokenizer is no Exception. One document fails its whole batch.
            if len(values) == 1:
                self._bad(origins[0].file, origins[0].line, f"it cannot be tokenized ({error})")
            else:
                for value, origin in zip(values, origins, strict=True):
                    self._write([value], [origin])
            return
        if self.job.chat:
            self.summary.dropped_reasoning += sum(chat.dropped_reasoning for chats in values for chat in chats)
        self.summary.empty += int((lengths == 0).sum())
        sides = np.array(list(map(self._held_out, values)) if self.job.validation else [False] * len(values))
        for side, writer in enumerate(self.writers):
            chosen = (sides == side) & (lengths > 0)
            own = rows if chosen.all() else rows[chosen.repeat(lengths)]
            stored = list(map(msgspec.json.encode, compress(origins, chosen.tolist())))
            if stored:
                writer.add(self.number, own, lengths[chosen].tolist(), origins=stored)
            if side:
                self.summary.validation_documents += len(stored)
                self.summary.validation_tokens += len(own)
            else:
                self.summary.documents += len(stored)
                self.summary.tokens += len(own)
                if self.summary.learned_tokens is not None:
                    self.summary.learned_tokens += int(np.count_nonzero(own["loss_mask"]))

    def _encoded(self, values: list[Any]) -> _Encoded:
        if self.job.chat:
            return self._conversations(values)
        return self._masked_documents(values) if self.job.masked else self._documents(values)

    def _masked_documents(self, values: list[Any]) -> _Encoded:
        """A document without a mask is learned whole. An added end-of-text is learned if the last id is."""
        tokens, lengths = self._documents([value.ids if type(value) is _Masked else value for value in values])
        rows = np.ones(len(tokens), self.job.dtype)
        rows["tokens"] = tokens["tokens"]
        for value, end, length in zip(values, lengths.cumsum(), lengths, strict=True):
            if type(value) is _Masked:
                rows["loss_mask"][end - length : end] = np.append(value.mask, value.mask[-1])[:length]
        return _Encoded(rows, lengths)

    def _documents(self, values: list[Any]) -> _Encoded:
        """Texts get what the tokenizer puts around them. Ids are taken as they are. All end in one end-of-text."""
        tokenizer = self.job.tokenizer
        eos = np.array([tokenizer.eos_id])
        ending = tokenizer.suffix if tokenizer.suffix[-1:] == (tokenizer.eos_id,) else (*tokenizer.suffix, *eos)
        prefix, suffix = np.array(tokenizer.prefix, np.int64), np.array(ending, np.int64)
        encoded, added = iter(tokenizer.encode([v for v in values if type(v) is str])), len(prefix) + len(suffix)
        parts: list[Ids] = [eos[:0]]
        lengths = []
        for value in values:
            if type(value) is not str:
                parts += (value,) if value[-1] == eos[0] else (value, eos)
                lengths.append(len(value) + (value[-1] != eos[0]))
            elif size := len(ids := next(encoded)):
                parts += (prefix, ids, suffix) if tokenizer.prefix else (ids, suffix)
                lengths.append(size + added)
            else:
                lengths.append(0)
        rows = np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")  # No id reaches vocab_size.
        return _Encoded(rows.view([("tokens", tokenizer.dtype)]), np.array(lengths, np.int64))

    def _conversations(self, values: list[list[Rendered]]) -> _Encoded:
        """A pair is one record: the chosen conversation, then the rejected one, which has no `loss_mask` of 1."""
        assert self.job.chat
        ids, masks = zip(*self.job.chat.encode([chat for chats in values for chat in chats]), strict=True)
        lengths, mask = np.array(list(map(len, ids))), np.concatenate(masks)
        rows = np.zeros(len(mask), self.job.dtype)
        rows["tokens"], rows["loss_mask"] = np.concatenate(ids), mask
        if not self.job.has_pairs:
            return _Encoded(rows, lengths)
        rejected = (np.arange(len(lengths)) % 2).repeat(lengths)
        rows["rejected"], rows["rejected_mask"], rows["loss_mask"] = rejected, mask * rejected, mask * (1 - rejected)
        return _Encoded(rows, lengths[::2] + lengths[1::2])

    def _held_out(self, value: Any) -> bool:
        """Decide by the content alone, so that duplicates stay together. Users' splits depend on this hash."""
        if type(value) is list:  # Pairs go by their prompt, which often has several.
            value = value[0].text[: value[0].spans[0][0] if self.job.has_pairs else None]
        text: Any = value.ids if type(value) is _Masked else value
        return xxhash.xxh3_64_intdigest(text.encode() if isinstance(text, str) else text) < self.job.validation * 2**64


def _size(value: Any) -> int:
    if type(value) is list:
        return sum(len(chat.text) for chat in value)
    return len(value.ids if type(value) is _Masked else value)


def _storable(id: Any) -> str | None:
    if id is MISSING or id is None:
        return None
    return (id.hex() if type(id) is bytes else str(id)).encode(errors="backslashreplace").decode()
