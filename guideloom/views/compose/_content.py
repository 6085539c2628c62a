"""A hash of each record's content, which picks its side of a split. Users' splits depend on every bit of this."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom.errors import SchemaError
from guideloom.storage.formats import DocumentFieldsFormat, split_by, token_field
from guideloom.views._scanning import rows_of_records
from guideloom.views._stored import OpenStorageView
from guideloom.views.order import derive_key

_MOST_ROWS = 2**22  # Records that begin with this many equal rows count as copies.
_SLOW_BYTES = 2**34


def content_hashes(view: OpenStorageView, seed: int) -> NDArray[np.uint64]:
    """Hash all the records under a view. Copies get one hash, wherever they lie, and so do pairs with one prompt."""
    source = view.source
    if source.num_rows * view.dtype.itemsize > _SLOW_BYTES:
        warnings.warn(
            f"Splitting {view.path} by document reads all of it, in every process and on every start. To do that "
            "once, save the parts with save_recipe, or hold documents out with `build --validation`.",
            stacklevel=1,
        )
    is_stream = view.table.schema.kind != "documents"
    records = rows_of_records(source, np.arange(source.num_records), _MOST_ROWS if is_stream else None)
    hashed = partial(xxhash.xxh3_64_intdigest, seed=derive_key("split by document", seed))
    if {"tokens", "loss_mask", "rejected", "rejected_mask"} <= set(view.dtype.names or ()):
        return _prompt_hashes(records, hashed, tokens_merge=(view.tokenizer or {}).get("name") != "bytes")
    return np.fromiter(map(hashed, map(_content(view), records)), np.uint64, source.num_records)


def _content(view: OpenStorageView) -> Callable[[NDArray[Any]], Any]:
    """Return the function from a record's rows to the bytes that make it the same as another."""
    if isinstance(view.decoder.format, DocumentFieldsFormat):
        return lambda rows: split_by(rows.tobytes(), "id")
    if view.table.schema.kind == "documents":
        return _all_bytes
    try:
        field = token_field(view.path, view.dtype)
    except SchemaError:
        return _all_bytes
    return lambda rows: _token_bytes(rows if field is None else rows[field])


def _all_bytes(rows: NDArray[Any]) -> bytes:
    return rows.tobytes()


def _token_bytes(tokens: NDArray[Any]) -> bytes:
    """The same tokens are the same text, whatever their width and their loss mask."""
    return tokens.astype("<i8").tobytes()


def _prompt_hashes(
    pairs: Iterable[NDArray[Any]], hashed: Callable[[bytes], int], tokens_merge: bool
) -> NDArray[np.uint64]:
    """Hash the tokens before each pair's first target.

    A prompt's last token, such as a space, may merge with some answers and not with others. So a prompt that is
    another prompt plus one token counts as that other prompt.
    """
    hashes = []
    shorter = {}  # From a prompt's hash to the hash of that prompt without its last token.
    for pair in pairs:
        learned = pair["loss_mask"].nonzero()[0]
        prompt = pair["tokens"][: learned[0] if len(learned) else None]
        hashes.append(hashed(_token_bytes(prompt)))
        if tokens_merge:
            shorter[hashes[-1]] = hashed(_token_bytes(prompt[:-1]))
    same = {prompt: other for prompt, other in shorter.items() if other in shorter}
    return np.array([same.get(prompt, prompt) for prompt in hashes], np.uint64)
