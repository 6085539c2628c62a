"""Finding the tokenizer that made a dataset. Loading one can take seconds, so each process keeps the last few."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from guideloom.errors import SchemaError
from guideloom.storage.shards import VALIDATION, Location

if TYPE_CHECKING:
    from guideloom._ingest.tokenizers import Tokenizer

# Where a dataset keeps a copy of its tokenizer.
BUILD_FOLDER = "build"
TOKENIZER_FILE = "tokenizer.json"

_KEPT = 4


def tokenizer_copy(dataset: Location) -> bytes | None:
    """Read the tokenizer.json that a dataset keeps. A validation set shares the copy of its build."""
    parent, folder = dataset.split()
    build = parent if folder == VALIDATION else dataset
    return build.child(BUILD_FOLDER).directory().read(TOKENIZER_FILE)


def stored_identity(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a dataset's attributes say of its tokenizer, which may be nothing."""
    identity = attributes.get("tokenizer")
    return identity if isinstance(identity, dict) else {}


def is_ids_only(name: str) -> bool:
    """Say whether a tokenizer's name is "ids:SIZE", which stands for one that was not at hand."""
    return name.startswith("ids:")


def stored_tokenizer(dataset: Location, attributes: Mapping[str, Any], given: Any) -> Tokenizer | None:
    """Return the `given` tokenizer or, for None, the one that made the data. Callers must not change it.

    Return None if the data names no tokenizer, and raise if the one that it names cannot be found.
    """
    identity = stored_identity(attributes)
    name = str(identity.get("name"))
    fingerprint = identity.get("fingerprint")
    if given is not None:
        tokenizer = _load(given)
        if fingerprint not in (None, tokenizer.fingerprint) and not is_ids_only(name):
            warnings.warn(
                f"{tokenizer.name} is not the tokenizer that made this data, so the text may be wrong.", stacklevel=1
            )
        return tokenizer
    if fingerprint is None:
        return None
    if definition := tokenizer_copy(dataset):
        tokenizer = _from_definition(name, definition)
        if tokenizer.fingerprint == fingerprint:  # The copy may be left over from data that was overwritten.
            return tokenizer
    tokenizer = _load(name)
    if tokenizer.fingerprint != fingerprint:
        raise SchemaError(f"{name[:200]} is no longer the tokenizer that made this data.")
    return tokenizer


@lru_cache(_KEPT)
def _from_definition(name: str, definition: bytes) -> Tokenizer:
    from guideloom._ingest.tokenizers import HuggingFace

    return HuggingFace(name, definition, lambda _: None)


def _load(given: Any) -> Tokenizer:
    return _load_once(_Given(given))


class _Given:
    """What a user gave as a tokenizer, as a key that changes when the tokenizer's file or vocabulary does."""

    def __init__(self, given: Any) -> None:
        self.given = given
        if isinstance(given, str | os.PathLike):
            self._key: object = os.fspath(given), _file_version(os.path.expanduser(given))
        else:  # The cache holds the object, so no other object can get its id.
            backend = getattr(given, "backend_tokenizer", given)
            self._key = id(given), backend.get_vocab_size() if hasattr(backend, "get_vocab_size") else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Given) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _file_version(path: str) -> tuple[int, ...] | None:
    with suppress(OSError, ValueError):
        status = os.stat(os.path.join(path, TOKENIZER_FILE) if os.path.isdir(path) else path)
        return status.st_ino, status.st_ctime_ns, status.st_size
    return None


@lru_cache(_KEPT)
def _load_once(key: _Given) -> Tokenizer:
    from guideloom._ingest.tokenizers import load_tokenizer

    return load_tokenizer(key.given)
