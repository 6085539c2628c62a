"""Windows for next-token prediction, and what they share with packs."""

import warnings
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints, flag, whole_number
from guideloom.dataset._drafts import Runs, TokenRows
from guideloom.dataset._plain import checked_stream
from guideloom.dataset._samples import Samples, StoredSamples, Trace
from guideloom.dataset._view import View
from guideloom.errors import GuideLoomError, SchemaError
from guideloom.io._plan import Plan, run, together
from guideloom.storage._decoders import Decoder
from guideloom.storage._storages import AnyStreamStorage

MAX_SEQUENCE_LENGTH = 2**30
_PROBES, _PROBE_BYTES = 128, 4 * 2**20


class CausalLMDataset(View[dict[str, Ints]]):
    """Windows of a token stream as `input_ids` and `labels`, both int64 and `sequence_length` long.

    The tokens are the field named "tokens", or else the only one. A label is -100 where a stored "loss_mask" is 0.

    Args:
        shift_labels: Whether `labels[i]` is the token after `input_ids[i]`. Pass False for models that shift for
            themselves, as those of transformers do.
        document_masking: Whether to add `position_ids`, which start at 0 in each window and at each stored record,
            and to set a label to -100 where one document would predict the next.
    """

    def __init__(
        self,
        storage: AnyStreamStorage[Any, Any],
        sequence_length: int,
        *,
        shift_labels: bool = True,
        document_masking: bool = False,
    ) -> None:
        self.storage = checked_stream(storage, "CausalLMDataset")
        self.sequence_length = whole_number("sequence_length", sequence_length, 1, MAX_SEQUENCE_LENGTH)
        self.shift_labels = flag("shift_labels", shift_labels)
        self.document_masking = flag("document_masking", document_masking)

    def _open(self) -> Samples:
        return _NextTokens(self, self.storage._open())

    def _settings(self) -> str:
        return (
            f"sequence_length={self.sequence_length}, shift_labels={self.shift_labels}, "
            f"document_masking={self.document_masking}"
        )

    def __repr__(self) -> str:
        return f"CausalLMDataset({self.storage!r}, {self._settings()})"


class TokenSamples(StoredSamples):
    """Samples that are made from a `TokenRows`."""

    rows: int

    def __init__(self, path: str, decoder: Decoder, length: int, shifted: bool, positions: bool) -> None:
        super().__init__(path, decoder)
        self.rows, self.shifted, self.width = length, shifted, length + shifted
        self._field = _token_field(path, self.shards.dtype)
        if positions:
            self.require_boundaries()
        self.sample_bytes = 8 * length * (2 + positions)
        self.draft_bytes = self.width * self.shards.dtype.itemsize
        labels = "shifted labels" if shifted else "unshifted labels"
        self.form = f"{length:,} input_ids with {labels}{' and position_ids' if positions else ''}"

    @property
    def group_size(self) -> int:
        return min(2048, max(1, 8 * 2**20 // self.sample_bytes))

    @property
    def draft_size(self) -> int:
        return min(2048, max(1, 2 * 2**20 // self.draft_bytes))

    @abstractmethod
    def draft(self, indices: Ints) -> Plan[TokenRows]: ...

    def batch(self, indices: Ints) -> Plan[Any]:
        return (yield from self.draft(indices))[:]

    def items(self, indices: Ints) -> Plan[list[Any]]:
        batch = yield from self.batch(indices)
        return [dict(zip(batch, rows, strict=True)) for rows in zip(*batch.values(), strict=True)]

    def fields(self, rows: Any) -> tuple[Any, NDArray[Any] | None]:
        """Return the tokens, and the loss mask if one is stored, from rows or a dict of their fields."""
        if self._field is None:
            return rows, None
        return rows[self._field], rows["loss_mask"] if "loss_mask" in (self.shards.dtype.names or ()) else None


def _token_field(path: str, dtype: np.dtype[Any]) -> str | None:
    names = [name for name in dtype.names or () if name != "loss_mask"]
    field = "tokens" if "tokens" in names else names[0] if len(names) == 1 else None
    if (dtype if field is None else dtype[field]).kind not in "iu":
        raise SchemaError(
            f"{path} has rows of {dtype}, but tokens must be one integer a row, in a field named 'tokens' or in the "
            "only one. For other data, use StreamDataset."
        )
    if "loss_mask" in (dtype.names or ()) and dtype["loss_mask"].kind not in "biuf":
        raise SchemaError(f"{path} has a loss_mask of {dtype['loss_mask']}, but it must be one number a row.")
    return field


class _NextTokens(TokenSamples):
    def __init__(self, view: CausalLMDataset, decoder: Decoder) -> None:
        self._masking = view.document_masking
        super().__init__(view.storage.storage_dir, decoder, view.sequence_length, view.shift_labels, self._masking)
        self.length = max(0, self.shards.num_rows - self.shifted) // self.rows
        self.description = f"CausalLMDataset({view._settings()})"
        if self.length and "loss_mask" in (self.shards.dtype.names or ()):
            self._warn_of_windows_without_targets()

    def _warn_of_windows_without_targets(self) -> None:
        """Look at some windows from all over the data."""
        count = min(self.length, _PROBES, max(1, _PROBE_BYTES // self.draft_bytes))
        pieces = self.shards.split(np.arange(count) * (self.length // count) * self.rows, self.width)
        try:
            masks = run(self.shards.windows(pieces, self.width))["loss_mask"]
        except GuideLoomError:  # The read of that window will raise it, in its turn.
            return
        if self.width > 1 and (empty := count - int(masks[:, 1:].any(axis=1).sum())):
            warnings.warn(
                f"Windows cut the documents in {self.path}, and with its loss_mask, {empty} of the {count} that were "
                "tried have no target. A batch of such windows has a loss of NaN. For conversations use "
                "PackedDataset, or else raise sequence_length.",
                stacklevel=1,
            )

    def draft(self, indices: Ints) -> Plan[TokenRows]:
        pieces = self.shards.split(indices * self.rows, self.width)
        windows = self.shards.pending_windows(pieces, self.width)
        if not self._masking:
            return TokenRows(*self.fields((yield from windows)), None, self.shifted)
        rows, records = yield from together(windows, self.shards.records_in(pieces))
        return TokenRows(*self.fields(rows), Runs.of(records.lengths, self.width), self.shifted)

    def trace(self, index: int) -> Plan[list[Trace]]:
        return self.trace_rows(self.shards.split(np.array([index * self.rows]), self.width))
