"""`DataPipeline`: its arguments, its order and its checkpoint. The engine does the running."""

from collections.abc import Iterator
from itertools import islice, tee
from typing import Any, Literal, NamedTuple, TypeAlias

from guideloom._core import cut, flag, groups, whole_number
from guideloom._ingest.tokenizers import UserTokenizer
from guideloom.loader._reprs import source_repr
from guideloom.loader.engine import (
    CursorState,
    NotGiven,
    ResumableBatches,
    StreamLoader,
    check_offset,
    check_ranks,
    ignored_seed_flaws,
    marking_last,
    records_at,
    replayed,
    resolve_ranks,
    shuffled,
    shuffled_indices,
    undivided_flaws,
)
from guideloom.loader.pipeline._row_collator import RowCollator
from guideloom.views import (
    OpenStorageView,
    OpenView,
    checked_source,
    is_indexable,
    kept_open,
    refuse_flaws,
    shared_view,
)
from guideloom.views.order import EpochSteps, derive_key
from guideloom.views.states import STREAM_ENTRIES

_NumberedRow: TypeAlias = tuple[Any, int]  # A row, and its number for errors.
_DEFAULT_SEED = NotGiven(0)
_HOW_TO_DIVIDE = (
    "To divide the source between them, pass their number as world_size. If it is divided already, or each should load "
    "all of it, pass world_size=1."
)
_MASK_IS_LOST = (
    "The source has a loss_mask, as conversations do, and DataPipeline would give its ids without that, so prompts "
    "would be learned. Give it a PaddedDataset and label_column='labels', or use BatchLoader. For the ids alone, give "
    "it DocumentDataset(storage).map(lambda record: record['tokens'])."
)


class _RowStep(NamedTuple):
    rows: list[_NumberedRow]  # This rank's rows. At an epoch's end there may be none.
    example: Any  # The row from which an empty batch takes its form.
    state: CursorState  # After the step.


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
        rank: This process takes rows `rank`, `rank + world_size`, and so on. None finds it as `BatchLoader` does.
        world_size: The number of processes that share the source. In a job of several it must be given: pass 1 if
            this process has a source of its own.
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
        seed: int = _DEFAULT_SEED,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        advice = "Load a path or a name first, and pick one split of a DatasetDict."
        self.source = checked_source("source", source, streams=True, advice=advice)
        if mode not in ("lm", "embed"):
            raise ValueError(f"mode must be 'lm' or 'embed', not {mode!r}.")
        if pad_id is None:
            raise TypeError("pad_id is None. If the tokenizer has no pad token, give its end-of-text id.")
        super().__init__(("observation_offset", "checksum"), self.source, whole_number("batch_size", batch_size, 1))
        self._drop_last = flag("drop_last", drop_last)
        self._kept_reader: Any = None
        self._shuffle_buffer = whole_number("shuffle_buffer", shuffle_buffer)
        self._seed = whole_number("seed", seed)
        self._seed_is_given = not isinstance(seed, NotGiven)
        self._given_ranks = check_ranks(rank, world_size)
        self._collate = RowCollator(
            tokenizer=None if tokenizer is None else UserTokenizer(tokenizer),
            max_length=whole_number("max_length", max_length, 1),
            ids_only=mode == "lm" and label_column is None,
            text_column=text_column,
            ids_column=ids_column,
            mask_column=mask_column,
            pad_id=whole_number("pad_id", pad_id, -(2**31), 2**31 - 1),
            label_column=label_column,
            label_pad_id=whole_number("label_pad_id", label_pad_id, -(2**63), 2**63 - 1),
        )

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({source_repr(self.source)}, batch_size={self.batch_size}, "
            f"max_length={self._collate.max_length}, shuffle_buffer={self._shuffle_buffer})"
        )

    def _epoch_batches(self, epoch: int, start: CursorState) -> ResumableBatches:
        if self._given_ranks == (None, None):  # Also after a restore, since the state may be of a single process.
            refuse_flaws(undivided_flaws(_HOW_TO_DIVIDE))
        steps_of = self._indexed_steps if is_indexable(self.source) else self._streamed_steps
        for step, last in marking_last(steps_of(epoch, start)):
            try:
                batch = self._collate([row for row, _ in step.rows] or [step.example])
            except Exception as error:
                error.add_note(self._failing_row_note(step.rows))
                raise
            if not step.rows:
                batch = cut(batch, 0, 0)
            yield batch, None if last else step.state

    def _failing_row_note(self, items: list[_NumberedRow]) -> str:
        """Name the first row of a failed batch that fails by itself."""
        where = "the shuffled stream" if self._shuffle_buffer and not is_indexable(self.source) else "the source"
        for row, number in items:
            try:
                self._collate([row])
            except Exception:
                return f"In row {number} of {where}."
        return f"In the batch of the rows {[number for _, number in items]} of {where}."

    def _streamed_steps(self, epoch: int, start: CursorState) -> Iterator[_RowStep]:
        """Every rank reads the whole stream, and keeps its share."""
        rank, world_size = self._ranks()
        rows = (
            shuffled(self.source, self._shuffle_buffer, self._shuffle_key(epoch))
            if self._shuffle_buffer
            else self.source
        )
        for group in groups(replayed(rows, *start), self.batch_size * world_size, self._drop_last):
            own = [(row, state[0] - 1) for row, state in group[rank::world_size]]
            yield _RowStep(own, group[0][0], group[-1][1])

    def _indexed_steps(self, epoch: int, start: CursorState) -> Iterator[_RowStep]:
        view = self._opened_source()
        done = start[0]
        length = view.info.length
        check_offset(epoch, done, length)
        steps = EpochSteps(length, done, self.batch_size, *self._ranks(), self._drop_last)
        key = self._shuffle_key(epoch)
        indices = (
            shuffled_indices(length, self._shuffle_buffer, key, done) if self._shuffle_buffer else range(done, length)
        )
        first = epoch * length if view.info.endless else 0  # Each epoch of a mix goes on where the last stopped.
        to_read, numbers = tee(first + index for index in islice(indices, steps.rank, None, steps.world_size))
        positions = range(epoch * length + done + steps.rank, (epoch + 1) * length, steps.world_size)
        rows = zip(records_at(view, to_read, positions), numbers, strict=True)
        for step in range(steps.total):
            own = list(islice(rows, self.batch_size))
            example = None if own else next(records_at(view, [0], range(1)))
            yield _RowStep(own, example, (steps.offset_after(step + 1), 0))

    def _shuffle_key(self, epoch: int) -> int:
        return derive_key("buffer", self._seed, epoch)

    def _ranks(self) -> tuple[int, int]:
        """Divide the source only when told to, since it may be this rank's share already."""
        return (0, 1) if self._given_ranks == (None, None) else resolve_ranks(*self._given_ranks)

    def _global_batch(self) -> int:
        return self.batch_size * self._ranks()[1]

    def _drops_last(self) -> bool:
        return self._drop_last

    def _is_shuffled(self) -> bool:
        return self._shuffle_buffer > 0

    def _design_flaws(self) -> tuple[str, ...]:
        flaws = super()._design_flaws()
        view = self._source_view()
        if view is None:
            return flaws
        if self._seed_is_given and not self._shuffle_buffer:
            flaws += ignored_seed_flaws(view.info, self._seed, "DataPipeline's seed")
        if self._shuffle_buffer and view.info.staged:
            flaws += ("shuffle_buffer would move samples across the stages or amendments of this mix. Leave it out.",)
        has_mask = any(
            isinstance(each, OpenStorageView) and "loss_mask" in (each.dtype.names or ()) for each in view.walk()
        )
        if has_mask and not view.info.runs_user_code and self._collate.label_column is None:
            flaws += (_MASK_IS_LOST,)
        return flaws

    def _saved_settings(self) -> dict[str, Any]:
        stream = {} if is_indexable(self.source) else STREAM_ENTRIES
        return {
            "shuffle_buffer": self._shuffle_buffer,
            "shuffle_seed": self._seed if self._shuffle_buffer else 0,
            **stream,
        }

    def _source_view(self) -> OpenView | None:
        return self._opened_source() if is_indexable(self.source) else None

    def _opened_source(self) -> OpenView:
        """Keep the source open, since each opening hashes some of its rows. A list may grow between epochs."""
        if self._kept_reader is None or len(self._kept_reader) != len(self.source):
            self._kept_reader = kept_open(self.source)
        return shared_view(self._kept_reader)
