"""An amendment in a recipe. Its keys are the fields of `Amendment`, and only `exclude` has forms of its own."""

from typing import Any

from guideloom._core import flag
from guideloom.views._recipe_hooks import RecipeReader
from guideloom.views._settings import settings_of
from guideloom.views.mix._amendment import Amendment, Exclusion
from guideloom.views.mix._exclusions import SavedNumbers
from guideloom.views.mix._weights import plain_weights


def read_amendment(node: Any, reader: RecipeReader) -> dict[str, Any]:
    """Return the arguments of `amend` that a recipe's node stands for."""
    reader.checked(node, [setting.name for setting in settings_of(Amendment)], ["at"])
    if "sequence_length" in node:
        reader.inherit("sequence_length", node["sequence_length"])
    arguments = reader.arguments(Amendment, {key: value for key, value in node.items() if key != "exclude"})
    if "exclude" in node:
        arguments["exclude"] = reader.each(node, "exclude", dict, lambda records: _read_records(records, reader))
    return arguments


def _read_records(node: Any, reader: RecipeReader) -> Any:
    if isinstance(node, list):
        return reader.value(node)
    if isinstance(node, dict) and "records" in node:
        reader.checked(node, ("records", "fingerprint", "mask"), ("records", "fingerprint"))
        is_mask = flag("mask", reader.value(node.get("mask", False)))
        return SavedNumbers(reader.text(node["fingerprint"]), reader.value(node["records"]), is_mask)
    return reader.storage(node)


def amendment_node(amendment: Amendment) -> dict[str, Any]:
    """Return what a recipe is to hold for an amendment."""
    node = {name: getattr(amendment, name) for name in ("at", *amendment.given)}
    if amendment.weights is not None:
        node["weights"] = plain_weights(amendment.weights)
    if amendment.exclude is not None:
        node["exclude"] = {name: _records_node(exclusion) for name, exclusion in amendment.exclude.items()}
    return node


def _records_node(exclusion: Exclusion) -> Any:
    if exclusion.selection is not None:
        return exclusion.selection
    # The fingerprint keeps the numbers from meaning other records once the dataset is rebuilt.
    node: dict[str, Any] = {"fingerprint": exclusion.dataset, "records": exclusion.records}
    return node | {"mask": True} if exclusion.is_mask else node
