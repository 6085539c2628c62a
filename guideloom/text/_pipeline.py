"""`DataPipeline`: its arguments, its order and its checkpoint. The engine does the running."""

from collections.abc import Iterator
from itertools import tee
from typing import Any, Literal, TypeAlias

from guideloom._engine import (
    Batches,
    State,
    StreamLoader,
    check_offset,
    marking_last,
    read_records,
    replayed,
    shuffled,
    shuffled_indices,
)
from guideloom._tokenizers import Encoder
from guideloom._util import flag, groups, whole_number
from guideloom.dataset import Info, checked_source, is_indexable, shared_view
from guideloom.shuffle import derive_key
from guideloom.text._rows import RowCollator

_Row: TypeAlias = tuple[Any, int, State]  # A row, its number for errors, and the state after it.


class DataPipeline(StreamLoader):
    """Padded NumPy batches of token ids from rows of text or ids. One loop over it is one epoch.

    Args:
        source: A list, a Hugging Face `Dataset` or `IterableDataset`, a view, a storage or any iterable. Its rows are
            strings, dicts, or lists or arrays of ids.
        tokenizer: Needed for text. It is called with a batch's texts, or with one at a time if it takes no list.
        batch_size: Rows in each batch.
        max_length: Every row is cut or padded on the right to this length.
        mode: "lm" gives an int32 array of ids, and "embed" a dict of `input_ids` and `attention_mask`.
        shuffle_buffer: How many rows are held to draw from at random. 0 keeps the source's order.
        text_column: Where a dict has its text.
        ids_column: Where a dict has its ids, which win over its text.
        mask_column: Where a dict with ids may have its attention mask.
        pad_id: What pads the ids.
        drop_last: Whether to drop a last batch that is not full.
        label_column: Where a dict has its label: a number, or a list with one for each token. With this, a batch is
            always a dict, and has `labels` too.
        label_pad_id: What pads lists of labels.
        seed: With the epoch, it decides the shuffle.
    """

    def __init__(
        self,
        source: Any,
        tokenizer: Any = None,
        batch_size: int = 8,
        max_length: int = 512,
        mode: Literal["lm", "embed"] = "lm",
        shuffle_buffer: int = 0,
        text_column: str = "text",
        ids_column: str = "input_ids",
        mask_column: str = "attention_mask",
        pad_id: int = 0,
        drop_last: bool = False,
        label_column: str | None = None,
        label_pad_id: int = -100,
        seed: int = 0,
    ) -> None:
        advice = "Load a path or a name first, and pick one split of a DatasetDict."
        self.source = checked_source("source", source, streams=True, advice=advice)
        if mode not in ("lm", "embed"):
            raise ValueError(f"mode must be 'lm' or 'embed', not {mode!r}.")
        if pad_id is None:
            raise TypeError("pad_id is None. If the tokenizer has no pad token, give its end-of-text id.")
        batch_size, drop_last = whole_number("batch_size", batch_size, 1), flag("drop_last", drop_last)
        super().__init__(("observation_offset", "checksum"), self.source, batch_size, drop_last)
        self._buffer = whole_number("shuffle_buffer", shuffle_buffer)
        self._seed = whole_number("seed", seed)
        self._collate = RowCollator(
            encoder=None if tokenizer is None else Encoder(tokenizer),
            max_length=whole_number("max_length", max_length, 1),
            ids_only=mode == "lm" and label_column is None,
            text_column=text_column,
            ids_column=ids_column,
            mask_column=mask_column,
            pad_id=whole_number("pad_id", pad_id, -(2**31), 2**31 - 1),
            label_column=label_column,
            label_pad_id=whole_number("label_pad_id", label_pad_id, -(2**63), 2**63 - 1),
        )

    def _batches(self, epoch: int, start: State) -> Batches:
        for items, last in marking_last(groups(self._rows(epoch, start), self.batch_size, self._drop_last)):
            try:
                batch = self._collate([row for row, _, _ in items])
            except Exception as error:
                error.add_note(self._culprit(items))
                raise
            yield batch, None if last else items[-1][2]

    def _culprit(self, items: list[_Row]) -> str:
        """Name the first row of a failed batch that fails by itself."""
        where = "the shuffled stream" if self._buffer and not is_indexable(self.source) else "the source"
        for row, number, _ in items:
            try:
                self._collate([row])
            except Exception:
                return f"In row {number} of {where}."
        return f"In the batch of the rows {[number for _, number, _ in items]} of {where}."

    def _rows(self, epoch: int, start: State) -> Iterator[_Row]:
        source, key, done = self.source, derive_key("buffer", self._seed, epoch), start[0]
        if not is_indexable(source):
            stream = replayed(shuffled(source, self._buffer, key) if self._buffer else source, *start)
            return ((row, state[0] - 1, state) for row, state in stream)
        check_offset(epoch, done, len(source))
        indices = shuffled_indices(len(source), self._buffer, key, done) if self._buffer else range(done, len(source))
        view = shared_view(source)
        first = epoch * len(source) if view.info.endless else 0  # Each epoch of a mix goes on where the last stopped.
        to_read, numbers = tee(first + index for index in indices)
        positions = range(epoch * len(source) + done, (epoch + 1) * len(source))
        rows = zip(read_records(view, to_read, positions), numbers, strict=True)
        return ((row, number, (count, 0)) for count, (row, number) in enumerate(rows, done + 1))

    def _settings(self) -> dict[str, Any]:
        stream = {} if is_indexable(self.source) else {"view": "stream", "data_fingerprint": "", "num_samples": 0}
        return {"shuffle_buffer": self._buffer, "shuffle_seed": self._seed if self._buffer else 0, **stream}

    def _data(self) -> Info | None:
        return shared_view(self.source).info if is_indexable(self.source) else None
