"""`view.explain()`: reading the documents behind samples. No function that a user gave to a map is run."""

import pprint
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

import numpy as np

from guideloom._core import is_float, whole_number
from guideloom._ingest.tokenizers import Tokenizer
from guideloom._io import run
from guideloom.errors import SchemaError
from guideloom.storage.formats import StreamSpanFormat, token_field
from guideloom.storage.looking import counted
from guideloom.storage.reading import Decoder, Reads
from guideloom.storage.shards.read import AllRecords, Extents
from guideloom.views._open_view import OpenView, Trace
from guideloom.views.looking._explanation import Excerpt, Explanation, Explanations, TextPart
from guideloom.views.looking._routes import leaves, route, source_on
from guideloom.views.looking._targets import Targets, targets_of
from guideloom.views.looking._values import FEW, abridged


def explain_samples(view: OpenView, indices: Iterable[int], tokenizer: Any, limit: int | None) -> Explanations:
    """Explain the samples at some indices, which the caller has checked."""
    limit = sys.maxsize if limit is None else whole_number("limit", limit, 1)
    decoders = {leaf.decoder.path: leaf.decoder for leaf in leaves(view) if leaf.decoder}
    readers: dict[str, _ExcerptReader] = {}
    explanations = Explanations()
    for index in indices:
        steps = route(view, index)
        leaf, leaf_index = steps[-1]
        parts = run(view.trace(index))
        stored = parts if leaf is view else run(leaf.trace(leaf_index))
        documents = []
        for part, targets in zip(parts, targets_of(steps, parts, stored), strict=True):
            if part.path not in readers:
                readers[part.path] = _ExcerptReader(decoders[part.path], tokenizer, limit)
            documents.append(readers[part.path].read(part, targets))
        explanations.append(Explanation(index, source_on(steps), documents, list(_notes(steps, parts, stored))))
    return explanations


def _notes(steps: list[tuple[OpenView, int]], parts: list[Trace], stored: list[Trace]) -> Iterator[str]:
    leaf, leaf_index = steps[-1]
    if leaf.calls_user_code:
        yield f"This is item {leaf_index:,} of a sequence of your own, so it has no stored documents to show."
    elif any(view.calls_user_code for view, _ in steps):
        yield "This is the sample before its map, which was not run. The map may change the text and what is learned."
    if blanked := sum(part.length for part in stored) - sum(part.length for part in parts):
        yield f"Padding takes the place of {counted(blanked, 'token')} that the run has excluded, or has read before."


class _ExcerptReader:
    """Reads parts of one dataset's records, each up to `limit` rows or characters."""

    def __init__(self, decoder: Decoder, tokenizer: Any, limit: int) -> None:
        self._decoder = decoder
        self._table = decoder.shards.table
        self._tokenizer = _tokenizer_or_none(decoder, tokenizer)
        self._limit = limit

    def read(self, part: Trace, targets: Targets | None) -> Excerpt:
        excerpt = Excerpt(**asdict(part), is_document=self._table.has_boundaries)
        extents = run(AllRecords(self._decoder.shards).records(np.array([part.record])))
        if self._table.schema.kind == "documents":
            value = self._decoded(extents)
            text = value if isinstance(value, str) else pprint.pformat(abridged(value), width=116, sort_dicts=False)
            return replace(excerpt, text=text[: self._limit], cut=max(0, len(text) - self._limit))
        length = min(part.length, self._limit)
        stored = self._fields(extents._replace(starts=extents.starts + part.start, lengths=np.array([length])))
        arrays = {name: repr(abridged(values)) for name, values in stored.items() if _is_large_array(values)}
        fields = {
            name: arrays[name] if name in arrays and values.size > self._limit else _json_values(values)
            for name, values in stored.items()
        }
        excerpt = replace(excerpt, cut=part.length - length, fields=fields, arrays=arrays or None)
        try:
            ids = stored[token_field(part.path, self._decoder.dtype) or "values"].tolist()
        except SchemaError:  # The rows are not tokens.
            return excerpt
        return self._with_text(excerpt, stored, ids, targets)

    def _decoded(self, extents: Extents) -> Any:
        (sample,) = run(self._decoder.read(Reads(extents))).items(0, 1)
        return sample

    def _fields(self, extents: Extents) -> dict[str, Any]:
        """Read rows as they are stored, whatever a user's format makes of them."""
        if type(self._decoder.format) is StreamSpanFormat:
            return dict(self._decoded(extents))
        rows = run(self._decoder.shards.rows.read(extents)).joined(self._decoder.dtype)
        return {name: rows[name] for name in rows.dtype.names} if rows.dtype.names else {"values": rows}

    def _with_text(self, excerpt: Excerpt, stored: dict[str, Any], ids: list[int], targets: Targets | None) -> Excerpt:
        learned = targets.of(ids) if targets else None
        if self._tokenizer is None:
            return replace(excerpt, learned=learned)
        parts: list[TextPart] | None = None
        if learned is not None and "loss_mask" in stored:
            rejected = np.asarray(stored.get("rejected_mask", np.zeros(len(ids))), bool).tolist()
            parts = []
            for marks, rows in groupby(zip(ids, learned, rejected, strict=True), lambda row: row[1:]):
                text = _spelled(self._tokenizer, [id for id, *_ in rows], is_start=not parts and not excerpt.start)
                parts.append(TextPart(text, *marks))
        text = _spelled(self._tokenizer, ids, is_start=not excerpt.start)
        return replace(excerpt, text=text, learned=learned, parts=parts)


def _tokenizer_or_none(decoder: Decoder, given: Any) -> Tokenizer | None:
    try:
        return decoder.tokenizer(given)
    except (OSError, ValueError, ImportError) as error:
        if given is not None:
            raise
        advice = "For text, name the tokenizer with --tokenizer, or tokenizer= in Python."
        warnings.warn(f"Showing ids. {advice} {error}", stacklevel=5)
    return None


def _spelled(tokenizer: Tokenizer, ids: list[int], *, is_start: bool) -> str:
    """An id that the tokenizer lacks may be just what the user is looking for, so it is shown."""
    decode = tokenizer.decode if is_start else tokenizer.decode_within
    runs = groupby(ids, lambda id: 0 <= id < tokenizer.vocab_size)
    return "".join(decode(list(run)) if known else "".join(f"<unknown id {id}>" for id in run) for known, run in runs)


def _is_large_array(values: Any) -> bool:
    """Say whether a field has many values, which cannot be ids."""
    return isinstance(values, np.ndarray) and values.size > FEW and (values.ndim > 1 or is_float(values.dtype))


def _json_values(values: Any) -> list[Any]:
    """Return a field as a list, with strings for what JSON has no form for."""
    if not isinstance(values, np.ndarray):
        return list(map(str, abridged(values)))
    if values.dtype.kind in "biuU" or (is_float(values.dtype) and np.isfinite(values).all()):
        return list(values.tolist())
    return list(map(str, values))
