"""What a storage's repr says, in a terminal and in a notebook.

A repr never raises and never waits: it reads only the catalog of a small local dataset in our own format.
"""

import os
from contextlib import suppress
from itertools import islice

from guideloom._io import without_secrets
from guideloom.storage._spec import CLASS_NAMES, StorageSpec
from guideloom.storage._tokenizer import stored_identity
from guideloom.storage.looking import html_card, printable
from guideloom.storage.shards import MANIFEST
from guideloom.storage.shards.read import ShardTable

_LARGEST_MANIFEST = 2**20  # Bytes, which list some thousands of shards.
_MOST_ENTRIES = 1000  # In the directory of an unsealed dataset, where each shard's record is a file to read.


def storage_repr(spec: StorageSpec) -> str:
    facts = [
        f"{value:,} {name.removesuffix('s') if value == 1 else name}" if isinstance(value, int) else f"{name} {value}"
        for name, value in _facts(spec).items()
    ]
    return printable(f"<{_title(spec)}: {', '.join(facts)}>").replace("\n", "\\n")


def storage_html(spec: StorageSpec) -> str:
    facts = _facts(spec)
    if spec.chosen is not None:
        facts["made by"] = spec.chosen.made_by[:1000]
    return html_card(_title(spec), facts)


def _title(spec: StorageSpec) -> str:
    return f"{CLASS_NAMES[spec.kind]} {spec.path!r}" if spec.chosen is None else f"Selection from {spec.path!r}"


def _facts(spec: StorageSpec) -> dict[str, int | str]:
    facts: dict[str, int | str] = {}
    table = _quick_table(spec)
    has_tokens = "tokens" in (spec.row_dtype.names or ()) and spec.row_dtype["tokens"].kind in "iu"
    unit = "bytes" if spec.kind == "documents" else "tokens" if has_tokens else "rows"
    if spec.chosen is not None:
        facts |= {"records": spec.chosen.facts.records, unit: spec.chosen.facts.rows}
    elif table is not None:
        facts |= {"records": int(table.records.sum()), unit: int(table.rows.sum()), "shards": len(table.rows)}
    facts["format"] = type(spec.format).__name__
    if spec.kind != "documents":
        facts["dtype"] = str(spec.row_dtype)
    if spec.is_foreign and spec.layout:
        facts["layout"] = spec.layout
    if table is not None and "name" in (identity := stored_identity(table.schema.attributes)):
        facts["tokenizer"] = without_secrets(str(identity["name"]))[:100]
    if not spec.check:
        facts["checks"] = "off"
    if spec.chosen is not None:
        facts["made by"] = spec.chosen.made_by[:200]
    return facts


def _quick_table(spec: StorageSpec) -> ShardTable | None:
    """Read the dataset's catalog, if that takes only moments."""
    if spec.location.is_url or spec.is_foreign:
        return None
    with suppress(Exception):
        if _has_small_catalog(spec.path):
            return spec.location.table()
    return None


def _has_small_catalog(folder: str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.getsize(os.path.join(folder, MANIFEST)) <= _LARGEST_MANIFEST
    with os.scandir(folder) as entries:
        return next(islice(entries, _MOST_ENTRIES, None), None) is None
