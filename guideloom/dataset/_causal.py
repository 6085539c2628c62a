"""Windows for next-token prediction."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import numpy as np

from guideloom._kernels import IGNORED
from guideloom._shards import Extents
from guideloom._util import Ints, flag, whole_number
from guideloom.dataset._descriptions import NextTokens
from guideloom.dataset._fields import Side, checked_fields, fields_repr
from guideloom.dataset._open_view import OpenView, read_pass
from guideloom.dataset._stored import MIB, checked_stream, fitting, opened
from guideloom.dataset._tokens import MAX_SEQUENCE_LENGTH, Documents, TokenView
from guideloom.dataset._view import View
from guideloom.errors import GuideLoomError
from guideloom.io import Plan, both, run
from guideloom.storage import Decoder, LazyBatch, Storage

_PROBES = 128


class CausalLMDataset(View[dict[str, Ints]]):
    """Windows of a token stream as `input_ids` and `labels`, both int64 and `sequence_length` long.

    The tokens are the field named "tokens", or else the only one. A label is -100 where a stored "loss_mask" is 0.

    Args:
        shift_labels: Whether `labels[i]` is the token after `input_ids[i]`. Pass False for models that shift for
            themselves, as those of transformers do.
        document_masking: Whether to add `position_ids`, which start at 0 in each window and at each stored record,
            and to set a label to -100 where one document would predict the next.
        fields: Further stored fields, each aligned with the "input" or the "label" of its token, such as
            `{"top_logits": "input", "weight": "label"}`. They keep their dtype and shape, and are 0 on padding.
    """

    fields: Mapping[str, Side] = MappingProxyType({})  # Views that release 0.1.0 pickled have none of their own.

    def __init__(
        self,
        storage: Storage[Any, Any] | View[Any],
        sequence_length: int,
        *,
        shift_labels: bool = True,
        document_masking: bool = False,
        fields: Mapping[str, Side] | None = None,
    ) -> None:
        self.storage = checked_stream(storage, "CausalLMDataset")
        self.sequence_length = whole_number("sequence_length", sequence_length, 1, MAX_SEQUENCE_LENGTH)
        self.shift_labels = flag("shift_labels", shift_labels)
        self.document_masking = flag("document_masking", document_masking)
        self.fields = checked_fields(fields)

    def _open(self) -> OpenView:
        return opened(self.storage, _OpenNextTokens, self)

    def __repr__(self) -> str:
        return (
            f"CausalLMDataset({self.storage!r}, sequence_length={self.sequence_length}, "
            f"shift_labels={self.shift_labels}, document_masking={self.document_masking}{fields_repr(self.fields)})"
        )


class _OpenNextTokens(TokenView):
    def __init__(self, decoder: Decoder, view: CausalLMDataset) -> None:
        super().__init__(decoder, view.sequence_length, view.shift_labels, view.fields, positions=view.document_masking)
        description = NextTokens(
            path=self.path,
            data=self.source.fingerprint,
            length=max(0, self.source.num_rows - self.shift) // view.sequence_length,
            sequence_length=view.sequence_length,
            shift_labels=view.shift_labels,
            document_masking=view.document_masking,
            fields=tuple(view.fields.items()),
        )
        self.describe_tokens(description)
        if self.has_loss_mask and description.length and self.width > 1:
            with suppress(GuideLoomError):  # The read of that window will raise it, in its turn.
                self._warn_of_windows_without_targets()

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.rows_of(indices)
        reading = self.source.shards.rows.read(extents, to_copy=True)
        if not self.positions:
            return self.token_batch((yield from reading), None)
        rows, pieces = yield from both(reading, self.source.pieces(extents))
        edges = pieces.reads.searchsorted(np.arange(len(indices) + 1))
        return self.token_batch(rows, Documents(pieces.lengths, edges))

    def rows_of(self, indices: Ints) -> Plan[Extents]:
        return self.source.extents(indices * self.sequence_length, self.width)

    def holding_rows(self, start: int, stop: int) -> Ints:
        first = max(0, start - self.shift) // self.sequence_length
        return np.arange(first, min(self.info.length, -(-stop // self.sequence_length)))

    def _warn_of_windows_without_targets(self) -> None:
        """Look at some windows from all over the data."""
        length = self.info.length
        count = fitting(4 * MIB, self.info.samples.stored_size, min(length, _PROBES))
        labels = run(read_pass(self, np.arange(count) * (length // count))).batch(0, count)["labels"]
        if empty := np.count_nonzero((labels[:, 1 - self.shift :] == IGNORED).all(axis=1)):
            warnings.warn(
                f"Windows cut the documents in {self.path}, and with its loss_mask, {empty} of the {count} that were "
                "tried have no target. A batch of such windows has a loss of NaN. For conversations use "
                "PackedDataset, or else raise sequence_length.",
                stacklevel=1,
            )
