"""The encoder of `build`. It makes tokens of texts, lists of ids with or without a loss mask, and conversations."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from guideloom._ingest.files import MISSING, ReadOptions, Records, field, no_field
from guideloom._ingest.tokenizers import Ids, Tokenizer
from guideloom._ingest.tokenizers.chat import Chat, Choices, Rendered, prompt_alone, schema_hint
from guideloom.corpus.jobs import Advance
from guideloom.corpus.make.common import FileSplit, RecordEncoder, Rules, Tally
from guideloom.corpus.make.from_text._items import ItemSplit
from guideloom.corpus.make.from_text._survey import FIRST_RECORDS, InputSurvey
from guideloom.corpus.make.from_text._token_ids import IdsReader, Tokenized, is_ids
from guideloom.errors import RecordError
from guideloom.storage import StreamStorage
from guideloom.storage.formats import StreamNumpyFormat
from guideloom.storage.shards import Location
from guideloom.storage.writing import JoinedRecords, Writer

_BESIDE = "keys beside"  # Where an item of an iterable carries the keys that are not in `ReadOptions.fields`.


class TokenEncoder(RecordEncoder):
    """Reads the records of text files, and tokenizes them. Call `adapt` before any shard is made.

    A prepared value is a text, a `Tokenized`, or a list of one or two rendered conversations. A loss mask comes from
    conversations, or from tokenized records that carry their own.
    """

    command = "`guideloom build`"

    def __init__(self, options: ReadOptions, tokenizer: Tokenizer, chat: Chat | None, choices: Choices) -> None:
        self.options = options
        self.tokenizer = tokenizer
        self.chat = chat
        self.id_field = options.id_field
        self.tokenizer_json = tokenizer.definition
        self.has_loss_mask = chat is not None
        self.has_pairs = options.schema == "preference"
        self.limits = [options.max_record_bytes, options.max_depth]
        if allowed := sorted(choices.as_text | choices.ignore):  # These too only decide which records are bad.
            self.limits.append(xxhash.xxh32_intdigest(repr(allowed).encode()))
        self._choices = choices
        self._ids = IdsReader(options.text_field, tokenizer, choices.ignore)
        self._reading = self._also_reading(sorted(chat.unread.keys) if chat else self._ids.keys)
        self._attributes: dict[str, Any] = {"tokenizer": tokenizer.identity()}
        if self.has_pairs:
            self._attributes["schema"] = "preference"

    @property
    def dtype(self) -> np.dtype[Any]:
        flags = ["loss_mask"] if self.has_loss_mask else []
        if self.has_pairs:
            flags += ["rejected", "rejected_mask"]
        return np.dtype([("tokens", self.tokenizer.dtype), *((name, "u1") for name in flags)])

    def items_to_copy(self, items: Iterable[Any]) -> tuple[Iterator[Any], ReadOptions]:
        """Return an iterable's items, and the options by which to copy all that matters of them.

        A rerun knows a shard by the copy of its items. So a key that changes nothing stays out of that copy.
        """
        name = self.options.text_field
        copied = self.options.fields
        fields_that_matter = self.chat.unread.telling if self.chat else self._ids.mask_fields

        def with_keys_beside(item: Any) -> Any:
            if not isinstance(item, dict | Mapping) or (not self.chat and type(item.get(name)) is str):
                return item
            beside = {key: value for key, value in fields_that_matter(item).items() if key not in copied}
            return {**item, _BESIDE: beside} if beside else item

        return map(with_keys_beside, items), self._also_reading([_BESIDE])

    def adapt(self, survey: InputSurvey) -> None:
        """Decide what all shards must agree on: whether there is a loss mask, and whether a template is used."""
        records = map(_with_keys_restored, survey.first_records(self._reading))
        if not self.chat:
            self._adapt_to_ids(records)
        elif self.chat.always_uses_template or any(self._uses_template(self.chat, record) for record in records):
            self._attributes["chat_template"] = self.chat.template()
            self.rules = Rules.CHAT_TEMPLATE
        else:
            self.rules = Rules.JOINED_TEXTS

    def _adapt_to_ids(self, records: Iterable[Any]) -> None:
        has_ids = False
        for record in records:
            value = field(record, self.options.text_field) if type(record) is dict else record
            if type(value) is str and value and not has_ids and not self.options.reads_masks:
                self._reading = self.options  # A corpus of texts, in which columns such as "labels" are no masks.
                return
            if is_ids(value):
                has_ids = True
                if self._ids.may_be_padded(value, record):
                    self.rules = Rules.PADDED_IDS
                with suppress(RecordError):  # It is reported when its shard is made.
                    self.has_loss_mask = self.has_loss_mask or self._ids.read(value, record).mask is not None

    def _uses_template(self, chat: Chat, record: Any) -> bool:
        name = self.options.text_field
        with suppress(RecordError):
            if type(record) is dict and (value := field(record, name)) not in (MISSING, None):
                return chat.uses_template(name, value, record)
        return False

    def _also_reading(self, keys: Iterable[str]) -> ReadOptions:
        further = [key for key in keys if key not in self.options.fields]
        return replace(self.options, keep=(*(self.options.keep or ()), *further))

    def settings(self) -> dict[str, Any]:
        tokenizer = self.tokenizer
        if self.chat:
            further = self.chat.settings()
        else:
            ignored = sorted(self._choices.ignore - {"padding"})
            of_ids = {"the records' own loss mask": self.has_loss_mask, "ignore": ignored}
            further = {name: value for name, value in of_ids.items() if value}
        return {
            "tokenizer": tokenizer.name,
            "the tokenizer's hash": xxhash.xxh3_64_hexdigest(tokenizer.definition or tokenizer.fingerprint.encode()),
            "eos_token": tokenizer.eos_id,
            "the chat template's hash": None,
            **self.options.settings(),
            **further,
        }

    def records(self, split: FileSplit | ItemSplit, advance: Advance) -> Records:
        return split.records(self._reading, advance)

    def writer(self, location: Location) -> Writer[Any]:
        storage: StreamStorage[Any, Any] = StreamStorage(location, StreamNumpyFormat(self.dtype))
        return storage.sync_writer(overwrite=True, attributes=self._attributes)

    def use_threads(self, count: int) -> None:
        self.tokenizer.use_threads(count)

    def batch_bytes(self, threads: int) -> int:
        """One thread is fastest on a batch that fits its cache. Several need enough records to share."""
        return 2**17 if threads == 1 else min(2**23, threads * 2**19)

    def prepare(self, record: Any) -> tuple[Any, int]:
        name = self.options.text_field
        value = (record.get(name) or field(record, name)) if type(record) is dict else record  # `get` is only quicker.
        if type(value) is not str or self.chat:
            value = self._checked(value, _with_keys_restored(record))
            if type(value) is Tokenized:
                return value, len(value.ids)
            if type(value) is list:
                return value, sum(len(chat.text) for chat in value)
        elif not value.isascii():
            value.encode()  # Raises for a lone surrogate.
        return value, len(value)

    def _checked(self, value: Any, record: Any) -> Any:
        """Check whatever is not plainly a text. Read ids, and render conversations."""
        name = self.options.text_field
        value = value.decode() if type(value) is bytes else value
        if value is MISSING:
            if self.chat and record.get("prompt") and not schema_hint(record):
                raise prompt_alone(f"it has a 'prompt' and no {name!r}")
            raise no_field(record, name)
        if value is None:
            raise RecordError(f"its {name!r} is null")
        if value in ("", []) and self.options.schema in ("messages", "sharegpt"):  # Other schemas have more texts.
            return ""
        if self.chat:
            return self._rendered(self.chat, value, record if type(record) is dict else {})
        if type(value) is list and type(value[0]) is dict:
            raise RecordError(f"its {name!r} is a list of objects (for conversations, give --chat)")
        if is_ids(value):
            return self._tokenized(value, record)
        if type(value) is not str:
            raise RecordError(f"its {name!r} must be text or a list of token ids, not {ascii(value)[:60]}")
        return value

    def _rendered(self, chat: Chat, value: Any, record: dict[str, Any]) -> list[Rendered]:
        rendered = chat.render(self.options.text_field, value, record)
        if self.rules == Rules.JOINED_TEXTS and any(each.is_templated for each in rendered):
            raise RecordError(
                f"it holds messages, but the dataset stores no chat template, since the first {FIRST_RECORDS:,} "
                "records were texts (put one with messages among those, or give --chat to use the template for all)"
            )
        return rendered

    def _tokenized(self, ids: list[int], record: Any) -> Tokenized:
        found = self._ids.read(ids, record)
        if found.mask is not None and not self.has_loss_mask:
            raise RecordError(
                f"it has a loss mask, but the dataset stores none, since the first {FIRST_RECORDS:,} records had none "
                "(put one with a mask among those)"
            )
        if found.mask is not None and not found.mask.any():
            raise RecordError("its mask is 0 everywhere, so nothing would be learned")
        return found

    def encode(self, values: list[Any], tally: Tally) -> JoinedRecords:
        if not self.chat:
            return self._masked_documents(values) if self.has_loss_mask else self._documents(values)
        records = self._conversations(self.chat, values)
        tally.summary.dropped_reasoning += sum(chat.dropped_reasoning for chats in values for chat in chats)
        return records

    def _masked_documents(self, values: list[Any]) -> JoinedRecords:
        """A document without a mask is learned whole. An added end-of-text is learned if the last id is."""
        plain = self._documents(values)
        rows = np.ones(len(plain.rows), self.dtype)
        rows["tokens"] = plain.rows["tokens"]
        for value, end, length in zip(values, plain.lengths.cumsum(), plain.lengths, strict=True):
            if type(value) is Tokenized and value.mask is not None:
                rows["loss_mask"][end - length : end] = np.append(value.mask, value.mask[-1])[:length]
        return JoinedRecords(rows, plain.lengths)

    def _documents(self, values: list[Any]) -> JoinedRecords:
        """Texts get what the tokenizer puts around them. Ids are taken as they are. All end in one end-of-text."""
        tokenizer = self.tokenizer
        eos = np.array([tokenizer.eos_id])
        ending = tokenizer.suffix if tokenizer.suffix[-1:] == (tokenizer.eos_id,) else (*tokenizer.suffix, *eos)
        prefix = np.array(tokenizer.prefix, np.int64)
        suffix = np.array(ending, np.int64)
        added = len(prefix) + len(suffix)
        encoded_texts = iter(tokenizer.encode([value for value in values if type(value) is str]))
        parts: list[Ids] = [eos[:0]]
        lengths = []
        for value in values:
            if type(value) is not str:
                is_ended = value.ids[-1] == eos[0]
                parts += (value.ids,) if is_ended else (value.ids, eos)
                lengths.append(len(value.ids) + (not is_ended))
                continue
            ids = next(encoded_texts)
            if size := len(ids):
                parts += (prefix, ids, suffix) if tokenizer.prefix else (ids, suffix)
                lengths.append(size + added)
            else:
                lengths.append(0)
        rows = np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe")  # No id reaches vocab_size.
        return JoinedRecords(rows.view([("tokens", tokenizer.dtype)]), np.array(lengths, np.int64))

    def _conversations(self, renderer: Chat, values: list[list[Rendered]]) -> JoinedRecords:
        """A pair is one record: the chosen conversation, then the rejected one, which has no `loss_mask` of 1."""
        ids, masks = zip(*renderer.encode([chat for chats in values for chat in chats]), strict=True)
        lengths = np.array(list(map(len, ids)))
        mask = np.concatenate(masks)
        rows = np.zeros(len(mask), self.dtype)
        rows["tokens"] = np.concatenate(ids)
        rows["loss_mask"] = mask
        if not self.has_pairs:
            return JoinedRecords(rows, lengths)
        rejected = (np.arange(len(lengths)) % 2).repeat(lengths)
        rows["rejected"] = rejected
        rows["rejected_mask"] = mask * rejected
        rows["loss_mask"] = mask * (1 - rejected)
        return JoinedRecords(rows, lengths[::2] + lengths[1::2])

    def split_key(self, value: Any) -> Any:
        if type(value) is list:  # Pairs go by their prompt, since several pairs often share one.
            value = value[0].text[: value[0].spans[0][0] if self.has_pairs else None]
        elif type(value) is Tokenized:
            value = value.ids
        return value.encode() if isinstance(value, str) else value


def _with_keys_restored(record: Any) -> Any:
    """Undo what `items_to_copy` did to an item."""
    return record | record[_BESIDE] if type(record) is dict and _BESIDE in record else record
