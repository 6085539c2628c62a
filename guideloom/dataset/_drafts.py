"""Drafts: many steps' samples in the compact form in which they were read. Slicing one makes a step's batch.

A read must be large to hide what a plan costs, but three int64 arrays are twelve times the size of the stored tokens.
Made one step at a time, they never leave the processor's cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints, ranges
from guideloom.engine._collate import Deferred
from guideloom.io._memory import PendingRows

IGNORED = -100  # The label that torch's cross entropy, and so every trainer, leaves out of the loss.


class Runs(NamedTuple):
    """The documents that fill some rows, from the first row's first to the last row's last."""

    rows: Ints
    columns: NDArray[np.unsignedinteger[Any]]  # As narrow as can be: positions are worked out in this type.
    lengths: Ints

    @classmethod
    def of(cls, lengths: Ints, width: int) -> Runs:
        """Lay runs, none of them empty or across the end of a row, end to end."""
        starts = lengths.cumsum() - lengths
        rows = starts // width
        return cls(rows, (starts - rows * width).astype(np.min_scalar_type(width)), lengths)


class TokenRows:
    """Rows of tokens, from which slices make `input_ids`, `labels` and, given `runs`, `position_ids`.

    If `shifted`, a row has one token more than a sample has inputs. `loss_mask` may be None.
    """

    def __init__(self, tokens: Any, loss_mask: Any, runs: Runs | None, shifted: bool) -> None:
        self.tokens, self.loss_mask, self.runs, self.shifted = tokens, loss_mask, runs, shifted

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, part: slice) -> dict[str, Ints]:
        tokens, shift = self.tokens[part], int(self.shifted)
        length = tokens.shape[1] - shift
        labels = tokens[:, shift:].astype(np.int64)
        batch = {"input_ids": tokens[:, :length].astype(np.int64), "labels": labels}
        if self.loss_mask is not None:
            np.copyto(labels, IGNORED, where=np.logical_not(self.loss_mask[part][:, shift:]))
        if self.runs is not None:
            start = part.start or 0
            first, last = self.runs.rows.searchsorted((start, start + len(tokens))).tolist()
            rows, columns, lengths = (values[first:last] for values in self.runs)
            starts = columns.repeat(lengths).reshape(tokens.shape)[:, :length]
            batch["position_ids"] = (np.arange(length, dtype=columns.dtype) - starts).astype(np.int64)
            targets = (columns >= shift).nonzero()[0]  # Nothing in its row predicts a document's first token.
            labels[rows[targets] - start, columns[targets] - shift] = IGNORED
        return batch


class _Gathered:
    """Rows that lie in several arrays. A slice copies just its own."""

    def __init__(self, rows: list[NDArray[Any]], shape: tuple[int, ...]) -> None:
        self._rows, self._shape = rows, shape

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, part: slice) -> NDArray[Any]:
        rows = self._rows[part]
        # A rank's last batch may be empty, and still has a dtype.
        return np.concatenate(rows or [self._rows[0][:0]]).reshape(len(rows), *self._shape)


def interleave(drafts: Sequence[Any], order: Ints) -> Any:
    """Join drafts of one form, none of them empty. Sample i of the result is number `order[i]` of them all."""
    drafts = [draft[:] if isinstance(draft, Deferred) else draft for draft in drafts]
    first = drafts[0]
    if isinstance(first, TokenRows):
        return _interleave_tokens(drafts, order)
    if isinstance(first, dict):
        return {key: interleave([draft[key] for draft in drafts], order) for key in first}
    if (pending := PendingRows.join(drafts, order)) is not None:
        return pending
    # Iterating gives views of an array's rows, so nothing is copied yet.
    rows = list(chain.from_iterable(draft._rows if isinstance(draft, _Gathered) else draft for draft in drafts))
    rows = [rows[number] for number in order.tolist()]
    return rows if isinstance(first, list) else _Gathered(rows, rows[0].shape)


def _interleave_tokens(drafts: Sequence[TokenRows], order: Ints) -> TokenRows:
    tokens, loss_mask, runs = interleave([draft.tokens for draft in drafts], order), None, None
    if any(draft.loss_mask is not None for draft in drafts):
        ones = np.ones(tokens[:1].shape[1:], bool)
        masks = [_Gathered([ones] * len(d), ones.shape) if d.loss_mask is None else d.loss_mask for d in drafts]
        loss_mask = interleave(masks, order)
    if parts := [draft.runs for draft in drafts if draft.runs is not None]:
        _, columns, lengths = map(np.concatenate, zip(*parts, strict=True))
        firsts = (columns == 0).nonzero()[0]
        counts = np.diff(firsts, append=len(columns))[order]
        picked = ranges(firsts[order], counts)
        runs = Runs(np.arange(len(order)).repeat(counts), columns[picked], lengths[picked])
    return TokenRows(tokens, loss_mask, runs, drafts[0].shifted)
