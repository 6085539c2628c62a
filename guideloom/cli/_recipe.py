"""Recipes as the commands see them."""

import os
from typing import Any

from guideloom import View, load_recipe
from guideloom.cli._options import storage_options_from


def is_recipe(path: str) -> bool:
    is_named_so = path.lower().endswith((".yaml", ".yml", ".json"))
    return is_named_so and os.path.basename(path) not in ("index.json", "manifest.json") and not os.path.isdir(path)


def recipe_from(path: str, storage_options: str | None) -> View[Any]:
    """Load a recipe, and import none of its functions. They cannot change which records a run reads."""
    return load_recipe(path, import_functions=False, storage_options=storage_options_from(storage_options))


def mix_seed(view: View[Any]) -> int | None:
    """Return the seed of a view that is its own order, as a mix is. Return None if a loader decides the order."""
    return view.describe(until=0).seed
