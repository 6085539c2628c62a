"""Making one shard: records are checked, encoded in batches, and written with their origins."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom.corpus._cpus import usable_cpus
from guideloom.corpus._output import Output
from guideloom.corpus._pieces import ShardInput
from guideloom.corpus._records import MISSING, Doubt, Reading, decoded, field, no_field, not_unicode
from guideloom.corpus._summary import MAX_LISTED, BadRecord, BuildSummary, Concern
from guideloom.errors import RecordError
from guideloom.filesystem._catalog import Schema, describe_dtype
from guideloom.filesystem._writer import ShardWriter
from guideloom.text._chat import Chat, Rendered
from guideloom.text._tokenizer_base import Ids, Tokenizer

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

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([("tokens", self.tokenizer.dtype), *([("loss_mask", "u1")] if self.chat else [])])

    def __call__(self, shard: ShardInput, advance: Callable[[int], None] = lambda _: None, threads: int = 0) -> None:
        """Make and commit a shard. `threads` are the tokenizer's, if they are not one for each core."""
        threads = threads or usable_cpus()
        # One thread is fastest on a batch that fits its cache. Several need enough documents to share.
        batch_bytes = 2**17 if threads == 1 else min(2**23, threads * 2**19)
        schema = Schema("stream", describe_dtype(self.dtype), "numpy", {"tokenizer": self.identity})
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


class _Maker:
    def __init__(self, job: Job, number: int, writers: Sequence[ShardWriter], batch_bytes: int) -> None:
        self.job, self.number, self.writers, self.batch_bytes = job, number, writers, batch_bytes
        self.summary = BuildSummary(shards=1)
        self.concerns: dict[str, Concern] = {}
        self._values: list[Any] = []  # Texts, arrays of ids, or rendered conversations.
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
            elif not value.isascii():
                value.encode()
        except (RecordError, UnicodeError) as error:
            self.flush()  # So that errors come in the order of their lines.
            self._bad(file, line, not_unicode(error) if isinstance(error, UnicodeError) else error)
            return
        if not (size := len(value.text if type(value) is Rendered else value)):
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
        if value in ("", []):
            return ""
        if chat:
            return chat.render(value, record.get("tools") if type(record) is dict else None)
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

    def _warn(self, file: str | None, line: int, reason: str) -> None:
        """Note a warning in the shard's report. One that is raised in a worker would not reach the user."""
        self.concerns.setdefault(reason, Concern(file, line, reason)).count += 1

    def _bad(self, file: str | None, line: int, reason: object) -> None:
        record = BadRecord(file, line, str(reason)[:2000].encode(errors="backslashreplace").decode())
        if not self.job.skip:
            raise RecordError(f"{record}. Correct it, or leave bad records out with --on-error skip.") from None
        self.summary.skipped += 1
        if self.summary.skipped <= MAX_LISTED:
            self.summary.bad_records += (record,)

    def flush(self) -> None:
        values, origins = self._values, self._origins
        self._values, self._origins, self._size = [], [], 0
        if values:
            self._write(values, origins)

    def _write(self, values: list[Any], origins: list[_Origin]) -> None:
        try:
            rows, lengths = self._conversations(values) if self.job.chat else self._documents(values)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A panic in a tokenizer is no Exception. One document fails its whole batch.
            if len(values) == 1:
                self._bad(origins[0].file, origins[0].line, f"it cannot be tokenized ({error})")
            else:
                for value, origin in zip(values, origins, strict=True):
                    self._write([value], [origin])
            return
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
        return _Encoded(rows.view(self.job.dtype), np.array(lengths, np.int64))

    def _conversations(self, values: list[Rendered]) -> _Encoded:
        assert self.job.chat
        eos, parts = self.job.tokenizer.eos_id, []
        for ids, mask in map(self.job.chat.encode, values):
            rows = np.zeros(len(ids) + (len(ids) and ids[-1] != eos), self.job.dtype)
            rows["tokens"][-1:] = eos
            rows["tokens"][: len(ids)], rows["loss_mask"][: len(ids)] = ids, mask
            parts.append(rows)
        return _Encoded(np.concatenate(parts), np.array(list(map(len, parts))))

    def _held_out(self, value: Any) -> bool:
        """Decide by the content alone, so that duplicates stay together. Users' splits depend on this hash."""
        text: Any = value.text if type(value) is Rendered else value
        return xxhash.xxh3_64_intdigest(text.encode() if isinstance(text, str) else text) < self.job.validation * 2**64


def _storable(id: Any) -> str | None:
    if id is MISSING or id is None:
        return None
    return (id.hex() if type(id) is bytes else str(id)).encode(errors="backslashreplace").decode()
