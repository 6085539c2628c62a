"""Stored records as something to read: text where the tokenizer can be found, and otherwise their values."""

import pprint
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np

from guideloom._core import is_float
from guideloom._io import run
from guideloom.cli._display import note
from guideloom.cli._values import FEW, described
from guideloom.errors import SchemaError
from guideloom.storage import Decoder, Reads, stored_tokenizer
from guideloom.storage.formats import token_field
from guideloom.storage.shards import AllRecords, Location
from guideloom.views import Trace


class Excerpts:
    def __init__(self, location: Location, decoder: Decoder, tokenizer: str | None, limit: int) -> None:
        self._decoder, self._limit = decoder, limit
        self._tokenizer = _tokenizer(location, decoder.shards.table.schema.attributes, tokenizer)

    def of(self, trace: Trace) -> dict[str, Any]:
        """Return where a part of a record came from, and up to `limit` rows or characters of it."""
        shards, excerpt = self._decoder.shards, asdict(trace)
        extents = run(AllRecords(shards).records(np.array([trace.record])))
        if shards.table.schema.kind == "documents":
            (value,) = run(self._decoder.read(Reads(extents))).items(0, 1)
            text = value if isinstance(value, str) else pprint.pformat(described(value), width=116, sort_dicts=False)
            return excerpt | {"text": text[: self._limit], "cut": max(0, len(text) - self._limit)}
        length = min(trace.length, self._limit)
        extents = extents._replace(starts=extents.starts + trace.start, lengths=np.array([length]))
        (sample,) = run(self._decoder.read(Reads(extents))).items(0, 1)
        fields = sample if isinstance(sample, dict) else {"values": sample}
        excerpt |= {"cut": trace.length - length, **self._values(fields)}
        with suppress(SchemaError):
            ids = excerpt["fields"][token_field(trace.path, shards.dtype) or "values"]
            if self._tokenizer:
                excerpt["text"] = self._text(ids)
                if "loss_mask" in fields:
                    excerpt["parts"] = list(self._parts(ids, excerpt["fields"]))
        return excerpt

    def _values(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Describe the large arrays that cannot be ids. Give the values of those fields that have up to `limit`."""
        large = {name: field for name, field in fields.items() if isinstance(field, np.ndarray) and field.size > FEW}
        arrays = {
            name: repr(described(field)) for name, field in large.items() if field.ndim > 1 or is_float(field.dtype)
        }
        unlisted = {name for name in arrays if large[name].size > self._limit}
        values = {name: arrays[name] if name in unlisted else _plain(field) for name, field in fields.items()}
        return {"fields": values, "arrays": arrays} if arrays else {"fields": values}

    def _parts(self, ids: list[int], fields: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
        """Cut a text into what is learned, what is not, and the rejected answer of a preference pair."""
        rows = zip(ids, fields["loss_mask"], fields.get("rejected_mask", [0] * len(ids)), strict=True)
        for (learned, rejected), part in groupby(rows, lambda row: (bool(row[1]), bool(row[2]))):
            text = self._text([id for id, _, _ in part])
            yield {"learned": learned, "text": text} | ({"rejected": True} if rejected else {})

    def _text(self, ids: list[int]) -> str:
        """An id that the tokenizer lacks may be just what the user is looking for, so it is shown."""
        runs = groupby(ids, lambda id: 0 <= id < self._tokenizer.vocab_size)
        return "".join(
            self._tokenizer.decode(list(run)) if known else "".join(f"<unknown id {id}>" for id in run)
            for known, run in runs
        )


def _plain(field: Any) -> list[Any]:
    if isinstance(field, np.ndarray) and field.dtype.kind in "biuU":
        return list(field.tolist())
    if isinstance(field, np.ndarray) and is_float(field.dtype) and np.isfinite(field).all():
        return list(field.tolist())
    return list(map(str, field if isinstance(field, np.ndarray) else described(field)))  # What JSON has no form for.


def lines_of(excerpt: dict[str, Any], noun: str) -> Iterator[str]:
    """Yield an excerpt's heading and content. Content has a margin, so that none of it can pass for a heading.

    The margin is + where the loss counts, - beside the rejected answer of a preference pair, and otherwise |.
    """
    source = [f"{excerpt['file']}"] if excerpt["file"] is not None else []
    source += [f"{name} {excerpt[name]}" for name in ("line", "id") if excerpt[name] is not None]
    rows = f", rows {excerpt['start']:,} to {excerpt['start'] + excerpt['length']:,}" if "fields" in excerpt else ""
    heading = f"{noun} {excerpt['record']}{rows}"
    yield (f"{heading}: {', '.join(source)}" if source else heading).replace("\n", "\\n")
    fields = excerpt.get("fields", {}) | excerpt.get("arrays", {})
    if "text" in excerpt:
        for part in excerpt.get("parts", [excerpt]):
            margin = "+" if part.get("learned") else "-" if part.get("rejected") else "|"
            yield from (f"  {margin} {line}" for line in part["text"].split("\n"))
        fields = {name: values for name, values in fields.items() if name == "spans"}
    yield from (f"  {name!r}: {values}" for name, values in fields.items())
    if excerpt["cut"]:
        yield f"  ... and {excerpt['cut']:,} more. See --limit."


def _tokenizer(location: Location, attributes: dict[str, Any], given: str | None) -> Any:
    try:
        return stored_tokenizer(location, attributes, given)
    except (OSError, ValueError, ImportError) as error:
        if given is not None:
            raise
        note(f"Showing ids. For text, name the tokenizer with --tokenizer. {error}")
    return None
