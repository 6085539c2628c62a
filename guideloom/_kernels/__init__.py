"""The hot loops: functions from arrays to arrays, which know nothing of files or views."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._kernels._crc32c import BLOCK, block_checksums
from guideloom._util import Ints

IGNORED = -100  # The label that torch's cross entropy, and so every trainer, leaves out of the loss.


class DocumentSegments(NamedTuple):
    """The parts of documents that fill some rows of tokens, in order: where each starts, and how long it is."""

    rows: Ints
    columns: NDArray[np.unsignedinteger[Any]]  # As narrow as can be: positions are worked out in this type.
    lengths: Ints


def next_token_batch(
    tokens: NDArray[Any], loss_mask: NDArray[Any] | None, documents: DocumentSegments | None, shift: int
) -> dict[str, Ints]:
    """Make `input_ids`, `labels` and, given the documents, `position_ids`.

    With a `shift` of 1, each row of tokens is one longer than the inputs, and each label is the next token.
    """
    length = tokens.shape[1] - shift
    labels = tokens[:, shift:].astype(np.int64)
    batch = {"input_ids": tokens[:, :length].astype(np.int64), "labels": labels}
    if loss_mask is not None:
        np.copyto(labels, IGNORED, where=np.logical_not(loss_mask[:, shift:]))
    if documents is not None:
        rows, columns, lengths = documents
        starts = columns.repeat(lengths).reshape(tokens.shape)[:, :length]
        batch["position_ids"] = (np.arange(length, dtype=columns.dtype) - starts).astype(np.int64)
        targets = (columns >= shift).nonzero()[0]  # Nothing in its row predicts a document's first token.
        labels[rows[targets], columns[targets] - shift] = IGNORED
    return batch
