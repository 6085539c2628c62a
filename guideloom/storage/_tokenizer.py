"""Finding the tokenizer that made a dataset."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from guideloom.errors import SchemaError
from guideloom.storage.shards import VALIDATION, Location

if TYPE_CHECKING:
    from guideloom._ingest.tokenizers import Tokenizer

# Where a dataset keeps a copy of its tokenizer.
BUILD_FOLDER = "build"
TOKENIZER_FILE = "tokenizer.json"


def tokenizer_copy(dataset: Location) -> bytes | None:
    """Read the tokenizer.json that a dataset keeps. Held-out data shares that of its build."""
    parent, folder = dataset.split()
    return (parent if folder == VALIDATION else dataset).child(BUILD_FOLDER).directory().read(TOKENIZER_FILE)


def stored_tokenizer(dataset: Location, attributes: Mapping[str, Any], given: Any) -> "Tokenizer | None":
    """Take the user's word; or else the copy in the dataset, or the stored name, if the fingerprint agrees.

    Return None if the data names no tokenizer, and raise if the one that it names is not to be had.
    """
    from guideloom._ingest.tokenizers import HuggingFace, load_tokenizer

    stored = attributes["tokenizer"] if isinstance(attributes.get("tokenizer"), dict) else {}
    name, fingerprint = str(stored.get("name")), stored.get("fingerprint")
    if given is not None:
        tokenizer = load_tokenizer(given)
        if fingerprint not in (None, tokenizer.fingerprint):
            warnings.warn(
                f"{tokenizer.name} is not the tokenizer that made this data, so the text may be wrong.", stacklevel=1
            )
        return tokenizer
    if fingerprint is None:
        return None
    copy = tokenizer_copy(dataset)
    if copy and (tokenizer := HuggingFace(name, copy, lambda _: None)).fingerprint == fingerprint:
        return tokenizer
    if (tokenizer := load_tokenizer(name)).fingerprint == fingerprint:  # The copy may be that of overwritten data.
        return tokenizer
    raise SchemaError(f"{name[:200]} is no longer the tokenizer that made this data.")
