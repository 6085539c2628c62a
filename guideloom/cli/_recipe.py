"""A recipe as the commands see it. None of its functions is imported: those cannot change which records a run reads."""

import json
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from guideloom.cli._options import storage_options_from
from guideloom.errors import CheckpointError
from guideloom.loader.engine import check_same_run
from guideloom.views import StoredView, shared_view
from guideloom.views.mix import MixedDataset, position_of, source_ids
from guideloom.views.recipes import read_recipe


def is_recipe(path: str) -> bool:
    is_named_so = path.lower().endswith((".yaml", ".yml", ".json"))
    return is_named_so and os.path.basename(path) not in ("index.json", "manifest.json") and not os.path.isdir(path)


def unchanged(sample: Any, *_: object) -> Any:
    return sample


class Recipe:
    def __init__(self, path: str, storage_options: str | None) -> None:
        self.path, self.storage_options = path, storage_options_from(storage_options)
        self.view = read_recipe(path, lambda _: unchanged, self.storage_options)
        self.opened = shared_view(self.view)

    @cached_property
    def mix(self) -> MixedDataset[Any] | None:
        """The mix whose positions are the run's, if the recipe is one, or a map of one."""
        view: Any = self.view
        while self.opened.info.endless and not isinstance(view, MixedDataset):
            view = view.view
        return view if self.opened.info.endless else None

    def datasets(self) -> dict[str, StoredView]:
        return {view.path: view for view in self.opened.walk() if isinstance(view, StoredView)}

    def source_at(self, index: int) -> str | None:
        """Name the source of a sample, if the recipe is a mix."""
        numbers = source_ids(self.opened, np.array([index])) if self.mix is not None else None
        return None if numbers is None or self.mix is None else self.mix.source_names[numbers[0]]

    def rows_at(self, index: int) -> int | None:
        """Return the length of a sample as it is stored, before any map."""
        view, indices = self.opened, np.array([index])
        while view.children:
            numbers, indices = view.locate(indices)
            view = list(view.children.values())[numbers[0]]
        return view.info.samples.rows

    def until(self, given: str | None) -> int:
        """Read --until: a position, or a JSON file that holds a loader's state of this run."""
        if given is None:
            return self.opened.info.length
        if given.isdecimal():
            return int(given)
        given = os.path.join(given, "trainer_state.json") if os.path.isdir(given) else given
        with open(given, "rb") as file:
            try:
                state = next(_states(json.load(file)), None)
            except (ValueError, RecursionError):
                state = None
        if state is None:
            raise CheckpointError(
                f"{given} holds no loader's state. Give a position, a JSON file of loader.state_dict(), or a "
                "trainer_state.json."
            )
        check_same_run(state, self.opened.info)
        return position_of("--until", state)


def _states(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if {"observation_offset", "epoch", "view", "data_fingerprint", "num_samples"} <= value.keys():
            yield value
        for inner in value.values():
            yield from _states(inner)
