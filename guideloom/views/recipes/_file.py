"""A recipe's file as plain values, and its version."""

import json
import os
from collections.abc import Callable
from typing import Any

from guideloom._core import whole_number
from guideloom._io import is_url, without_secrets
from guideloom.errors import RecipeError
from guideloom.storage.shards import PathLike

VERSION = 2

_MAX_JSON_BYTES = 64 * 2**20


class Unquoted(str):
    """A scalar of a YAML file as it is written, and the `value` that YAML gives it. `path: 2024` needs the text."""

    value: Any

    @staticmethod
    def of(text: str, value: Any) -> "Unquoted":
        scalar = Unquoted(text)
        scalar.value = value
        return scalar


def local_file(path: PathLike) -> str:
    if is_url(given := os.fspath(path)):
        raise RecipeError(f"A recipe is a local file, and {without_secrets(given)} is a URL. Give a path on a disk.")
    return os.path.abspath(os.path.expanduser(given))


def read_file(file: str) -> tuple[Any, int]:
    """Return a recipe without its key `version`, and that version. A file that has none is of version 1."""
    if file.lower().endswith(".json"):
        document = _read_json(file)
    else:
        from guideloom._ingest.files import read_yaml  # That package is slow to import, and JSON needs none of it.

        document = read_yaml(file, Unquoted.of)
    if not isinstance(document, dict) or "version" not in document:
        return document, 1
    version = whole_number("version", typed(document.pop("version"), yaml_value), 1)
    if version > VERSION:
        raise ValueError(f"It has version {version}, but this release reads up to {VERSION}. Upgrade GuideLoom.")
    return document, version


def yaml_value(scalar: Unquoted) -> Any:
    return scalar.value


def typed(value: Any, meaning: Callable[[Unquoted], Any]) -> Any:
    """Give all unquoted scalars in a value their meaning."""
    if isinstance(value, list):
        return [typed(each, meaning) for each in value]
    if isinstance(value, dict):
        return {key: typed(each, meaning) for key, each in value.items()}
    return meaning(value) if isinstance(value, Unquoted) else value


def _read_json(file: str) -> Any:
    if os.path.getsize(file) > _MAX_JSON_BYTES:
        raise ValueError(f"The file has more than {_MAX_JSON_BYTES:,} bytes. Save long lists as selections.")
    with open(file, "rb") as stream:
        return json.load(stream, object_pairs_hook=_without_repeats, parse_float=_number)


def _number(text: str) -> int | float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The key {key!r} comes twice. Keep one.")
        found[key] = value
    return found
