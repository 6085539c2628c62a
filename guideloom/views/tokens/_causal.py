"""Windows for next-token prediction."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, flag
from guideloom._io import Plan, both, run
from guideloom.errors import GuideLoomError
from guideloom.storage.reading import Decoder, LazyBatch
from guideloom.storage.shards.read import Extents
from guideloom.views._open_view import OpenView
from guideloom.views._settings import Mark
from guideloom.views._stored import MIB, StorageView, fitting
from guideloom.views.tokens._fields import FieldSides
from guideloom.views.tokens._overflow import overflow_among
from guideloom.views.tokens._tokens import DocumentPieces, OpenTokenView, ShiftLabels, TokenCount

_PROBES = 128
_PROBE_ROWS = 2048

# It only lifts a refusal. A recipe's `overflow` for whole records, further up, must not let windows cut them.
AllowSplit = Annotated[Literal["split"] | None, overflow_among("split"), Mark.NOT_IDENTITY, Mark.NOT_INHERITED]


@dataclass(frozen=True)
class CausalLMDataset(StorageView[dict[str, Any]], tag="causal"):
    """Windows of a token stream as `input_ids` and `labels`, both int64 and `sequence_length` long.

    The tokens are the field named "tokens", or else the only one. A label is -100 where a stored "loss_mask" is 0.

    Args:
        shift_labels: Must be given. False for models that shift for themselves, as those of transformers do. True for
            a loss of your own: `labels[i]` is then the token after `input_ids[i]`.
        document_masking: Whether to add `position_ids`, which start at 0 in each window and at each stored record,
            and to set a label to -100 where one document would predict the next.
        overflow: Windows would part answers from their prompts, so conversations are refused. "split" allows that,
            for data whose loss mask marks no prompts.
        fields: Further stored fields, each aligned with the "input" or the "label" of its token, such as
            `{"top_logits": "input", "weight": "label"}`. They keep their dtype and shape, and are 0 on padding.
    """

    sequence_length: TokenCount
    _: KW_ONLY
    shift_labels: ShiftLabels = None
    document_masking: Annotated[bool, flag] = False
    overflow: AllowSplit = None
    fields: FieldSides = None

    def _open_on(self, decoder: Decoder) -> OpenView:
        return _OpenCausal(self, decoder)


class _OpenCausal(OpenTokenView):
    def __init__(self, view: CausalLMDataset, decoder: Decoder) -> None:
        super().__init__(
            view, decoder, view.sequence_length, view.shift_labels, view.fields, positions=view.document_masking
        )
        length = max(0, self.source.num_rows - self.shift) // view.sequence_length
        self.set_info(length, self.full_length_samples())
        if view.overflow is None and self._cuts_conversations():
            flaw = (
                f"{self.path} has a loss_mask, as conversations do, and windows would part answers from their prompts. "
                "Use PackedDataset or PaddedDataset (in a recipe `view: packed`, and in a config such a recipe in the "
                "place of `shards`). If the documents may be cut anywhere, pass overflow='split'."
            )
            self.info = replace(self.info, flaws=(flaw,))

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.rows_of(indices)
        reading = self.source.shards.rows.read(extents, to_copy=True)
        if not self.positions:
            return self.token_batch((yield from reading), None)
        rows, pieces = yield from both(reading, self.source.pieces(extents))
        edges = pieces.reads.searchsorted(np.arange(len(indices) + 1))
        return self.token_batch(rows, DocumentPieces(pieces.lengths, edges))

    def rows_of(self, indices: Ints) -> Plan[Extents]:
        return self.source.extents(indices * self.sequence_length, self.width)

    def samples_with_rows(self, start: int, stop: int) -> Ints:
        first = max(0, start - self.shift) // self.sequence_length
        return np.arange(first, min(self.info.length, -(-stop // self.sequence_length)))

    def _cuts_conversations(self) -> bool:
        source = self.source
        if not self.has_loss_mask or not self.info.length:
            return False
        record_length = source.num_rows // source.num_records if source.uniform and source.num_records else None
        if record_length and self.sequence_length % record_length == 0:
            return False  # Every window holds whole records.
        return self.tokenizer is not None or self._has_prompts()  # `build` stores a mask only for prompts.

    def _has_prompts(self) -> bool:
        """Look at rows from all over the data. A mask that only hides single tokens, such as separators, marks none."""
        total = self.source.num_rows
        length = min(total, fitting(MIB // 32, self.dtype.itemsize, _PROBE_ROWS) + 1)
        starts = np.linspace(0, total - length, min(_PROBES, -(-total // length))).astype(np.int64)
        with suppress(GuideLoomError):  # The read of the damaged window will raise it, in its turn.
            rows = run(self.source.shards.rows.read(run(self.source.extents(starts, length)))).joined(self.dtype)
            hidden = rows["loss_mask"].reshape(len(starts), length) == 0
            return bool((hidden[:, 1:] & hidden[:, :-1]).any())
        return True
