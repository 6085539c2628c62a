"""`guideloom inspect`: the display of `describe`."""

from dataclasses import replace

from guideloom.cli._display import say_result
from guideloom.cli._options import ColumnsDir, Dataset, DType, Json, Layout, StorageOptions, Until, undecoded_storage
from guideloom.cli._recipe import is_recipe, recipe_from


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
        summary = recipe_from(dataset, storage_options).describe(until)
        say_result(replace(summary, path=dataset), as_json)
    elif until is None:
        say_result(undecoded_storage(dataset, layout, dtype, storage_options, columns_dir).describe(), as_json)
    else:
        raise ValueError("--until is for a recipe, which is a file of YAML or JSON.")
