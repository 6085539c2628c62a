"""`guideloom inspect`: facts about a dataset, found without decoding it."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import Any

import numpy as np

from guideloom._core import Ints
from guideloom._io import run
from guideloom.cli._column_facts import column_facts, column_lines
from guideloom.cli._display import counted, say, say_json
from guideloom.cli._options import (
    ColumnsDir,
    Dataset,
    DType,
    Json,
    Layout,
    StorageOptions,
    Until,
    storage_options_from,
    undecoded_storage,
)
from guideloom.cli._recipe import Recipe, is_recipe
from guideloom.cli._timeline import run_facts, run_lines
from guideloom.errors import GuideLoomError, ShardCorruptError
from guideloom.storage import Selection, open_at
from guideloom.storage.shards import MANIFEST, VALIDATION, AllRecords, Location, RecordSource

_MEASURED = 2**24  # Past this many records, the histogram is of evenly spaced runs of them.
_RUN = 2**16
_MASK_RUN, _MASK_RUNS = 2**16, 256  # Past this many runs of rows, learned tokens are counted in evenly spaced ones.
_POWERS = 2 ** np.arange(63)


def inspect(
    dataset: Dataset,
    until: Until = None,
    columns_dir: ColumnsDir = None,
    layout: Layout = None,
    dtype: DType = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Describe a dataset: its schema, tokenizer, sizes, columns and documents' lengths. Or draw a recipe's run."""
    if is_recipe(dataset):
        recipe = Recipe(dataset, storage_options)
        facts = run_facts(recipe, recipe.until(until))
        _print(facts, run_lines(facts), as_json)
        return
    if until is not None:
        raise ValueError("--until is for a recipe, which is a file of YAML or JSON.")
    location = Location(dataset, storage_options_from(storage_options))
    storage = undecoded_storage(dataset, layout, dtype, storage_options, columns_dir)
    try:
        facts = _storage_facts(storage) | {"missing_checksums": []}
    except ShardCorruptError:
        if not (missing := _missing_checksums(storage)):
            raise
        storage._check = False
        facts = _storage_facts(storage) | {"missing_checksums": missing}
        facts["shards_with_checksums"] -= len(missing)
    facts = {"path": location.path, **facts}
    facts["validation"] = _validation(location.child(VALIDATION)) if facts["layout"] == "guideloom" else None
    _print(facts, chain(_lines(facts), column_lines(facts["columns"])), as_json)


def _missing_checksums(storage: Any) -> list[str]:
    """Name the checksums files that are listed but lost. The data is whole without them."""
    with closing(storage._open_shards()) as shards:
        names = [shard.name("checksums") for shard in shards.table.listed if "checksums" in shard.files]
    directory, backend, missing = storage._location.directory(), storage._location.backend(None), []
    for path in map(directory.file, names):
        try:
            backend.size(path)
        except FileNotFoundError:
            missing.append(path)
    return missing


def _storage_facts(storage: Any) -> dict[str, Any]:
    with closing(storage._open_records()) as source:
        facts = {**_facts(source), "selection": None}
        facts["columns"] = column_facts(source, storage._column_store(source.shards.table))
        if isinstance(storage, Selection):
            whole = {"documents": source.shards.num_records, "rows": source.shards.num_rows}
            facts["selection"] = {"dataset": storage.storage_dir, **whole, "made_by": storage._made_by}
    return facts


def _print(facts: dict[str, Any], lines: Iterator[str], as_json: bool) -> None:
    if as_json:
        say_json(facts)
    else:
        for line in lines:
            say(line.replace("\n", "\\n"))


def _facts(source: RecordSource) -> dict[str, Any]:
    table, dtype = source.shards.table, source.shards.dtype
    attributes, checksums = dict(table.schema.attributes), table.parts.get("checksums")
    fields = {name: _field_type(dtype[name]) for name in dtype.names or ()}
    return {
        "layout": table.layout,
        "kind": table.schema.kind,
        "format": table.schema.format,
        "dtype": None if table.schema.kind == "documents" else fields or str(dtype),
        "tokenizer": attributes.pop("tokenizer") if isinstance(attributes.get("tokenizer"), dict) else None,
        "attributes": attributes,
        "shards": len(table.rows),
        "shards_with_checksums": int(np.count_nonzero(checksums.sizes)) if checksums else 0,
        "documents": source.num_records if table.has_boundaries else None,
        "rows": source.num_rows,
        "learned": _learned(source) if "loss_mask" in fields and source.num_rows else None,
        "bytes": sum(int(part.sizes.sum()) for part in table.parts.values()),
        "provenance": "origins" in table.parts,
        "fingerprint": source.fingerprint,
        "lengths": _lengths(source) if table.has_boundaries and source.num_records else None,
    }


def _field_type(field: np.dtype[Any]) -> str:
    return f"{field.base} {field.shape}" if field.shape else str(field)


def _validation(location: Location) -> dict[str, Any] | None:
    """Describe the documents that a build held out."""
    with suppress(GuideLoomError, OSError):
        if location.directory().read(MANIFEST) is not None:
            with closing(open_at(location, None, None)) as shards:
                return {"path": location.path, "documents": shards.num_records, "rows": shards.num_rows}
    return None


def _learned(source: RecordSource) -> dict[str, Any]:
    starts, measured, learned = range(0, source.num_rows, _MASK_RUN), 0, 0
    for start in starts[:: -(-len(starts) // _MASK_RUNS)]:
        length = min(_MASK_RUN, source.num_rows - start)
        extents = run(source.extents(np.array([start]), length))
        mask = run(source.shards.rows.read(extents)).joined(source.shards.dtype)["loss_mask"]
        measured, learned = measured + length, learned + int(np.count_nonzero(mask.reshape(length, -1).any(axis=1)))
    return {"tokens": learned * source.num_rows // measured, "share": learned / measured, "measured": measured}


def _sampled_lengths(source: RecordSource) -> Iterator[Ints]:
    shards, stride = source.shards, -(-source.num_records // _MEASURED)
    if not isinstance(source, AllRecords):
        for first in range(0, source.num_records, _RUN * stride):
            yield run(source.records(np.arange(first, min(first + _RUN, source.num_records)))).lengths
        return
    records = shards.table.records.tolist()
    runs = [(shard, first) for shard, count in enumerate(records) for first in range(0, count, _RUN)]
    for shard, first in runs[::stride]:
        yield np.diff(run(shards.record_offsets(shard, first, min(_RUN, records[shard] - first))))


def _lengths(source: RecordSource) -> dict[str, Any]:
    counts, extremes = np.zeros(64, np.int64), []
    for lengths in _sampled_lengths(source):
        counts += np.bincount(_POWERS.searchsorted(lengths, "right"), minlength=64)
        extremes += [int(lengths.min()), int(lengths.max())]
    buckets = range(min(extremes).bit_length(), max(extremes).bit_length() + 1)
    return {
        "measured": int(counts.sum()),
        "min": min(extremes),
        "mean": source.num_rows / source.num_records,
        "max": max(extremes),
        "histogram": [{"from": 2**bits // 2, "to": 2**bits - 1, "documents": int(counts[bits])} for bits in buckets],
    }


def _checksums_line(facts: dict[str, Any]) -> str:
    if facts["layout"] != "guideloom":
        return "none; `guideloom convert` makes a dataset that has them"
    have, shards = facts["shards_with_checksums"], facts["shards"]
    line = f"for each block, in {have:,} of {counted(shards, 'shard')}"
    if missing := facts["missing_checksums"]:
        lost = f"{missing[0]} is" if len(missing) == 1 else f"{missing[0]} and {len(missing) - 1:,} more are"
        return f"{line}; {lost} missing, so reads fail until `guideloom upgrade` makes the checksums anew"
    return line if have == shards else f"{line}; `guideloom upgrade` adds the rest"


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    tokenizer, dtype, lengths = facts["tokenizer"], facts["dtype"], facts["lengths"]
    unit = "bytes" if dtype is None else "tokens" if tokenizer or "tokens" in dtype else "rows"
    learned, validation, selection = facts["learned"], facts["validation"], facts["selection"]
    about = "about " if learned and learned["measured"] < facts["rows"] else ""
    attributes = {name: value for name, value in facts["attributes"].items() if name != "chat_template"}
    rows = {
        "path": facts["path"],
        "selection": selection and f"from the {selection['documents']:,} documents of {selection['dataset']}",
        "chosen by": selection and selection["made_by"][:1000],
        "layout": facts["layout"],
        "kind": f"{facts['kind'].replace('_', ' ')}, in the {facts['format']} format",
        "fields": ", ".join(map(" ".join, dtype.items())) if isinstance(dtype, dict) else dtype,
        "tokenizer": tokenizer
        and f"{tokenizer.get('name')} ({tokenizer.get('vocab_size')} ids, end-of-text {tokenizer.get('eos_id')})",
        "template": "chat_template" in facts["attributes"] and "stored; --json prints it",
        "attributes": attributes and json.dumps(attributes, ensure_ascii=False)[:1000],
        "shards": f"{facts['shards']:,}",
        "documents": "not marked in these files" if facts["documents"] is None else f"{facts['documents']:,}",
        unit: f"{facts['rows']:,}",
        "learned": learned and f"{about}{learned['tokens']:,} {unit} ({learned['share']:.1%})",
        "validation": validation
        and f"{validation['documents']:,} more documents, of {validation['rows']:,} {unit}, in {validation['path']}",
        "on disk": f"{facts['bytes']:,} bytes",
        "checksums": _checksums_line(facts),
        "provenance": facts["provenance"] and "file, line and id of each document",
        "lengths": lengths and f"{lengths['min']:,} to {lengths['max']:,} {unit}, {lengths['mean']:,.1f} on average",
    }
    yield from (f"{name:<12}{value}" for name, value in rows.items() if value)
    if lengths:
        yield ""
        most = max(bucket["documents"] for bucket in lengths["histogram"])
        for bucket in lengths["histogram"]:
            span, count = f"{bucket['from']:,} - {bucket['to']:,}", bucket["documents"]
            yield f"{span:>25} {count:>12,}  {'#' * -(-36 * count // most)}".rstrip()
        if lengths["measured"] < facts["documents"]:
            yield f"The histogram and the range are of {lengths['measured']:,} documents from all over the dataset."
