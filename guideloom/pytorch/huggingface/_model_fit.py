"""Whether a view fits a model of transformers, where a misfit would train without any error."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from guideloom._io import run
from guideloom.views import OpenStorageView, View, read_pass, shared_reader, shared_view

SHIFTED_TWICE = "The view's labels are shifted, and the model would shift them again. Make it with shift_labels=False."


class UncheckedSamples:
    """A view as a sequence for torch's loader. Whether the view is fit for the run is left to the trainer."""

    def __init__(self, view: View[Any]) -> None:
        self.view = view

    def __len__(self) -> int:
        return len(self.view)

    def __getitem__(self, index: int) -> Any:
        return shared_reader(self.view)[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return shared_reader(self.view).__getitems__(indices)


def stored_views(view: View[Any]) -> list[OpenStorageView]:
    return [each for each in shared_view(view).walk() if isinstance(each, OpenStorageView)]


def some_samples(view: View[Any], count: int = 1) -> list[Mapping[str, Any]]:
    """Read about `count` samples that are dicts, as they are before any map. Each source gives at least one."""
    sources = [each for each in stored_views(view) if each.info.length]
    samples: list[Any] = []
    for source in sources:
        length = source.info.length
        indices = np.linspace(0, length - 1, min(length, -(-count // len(sources))), dtype=np.int64)
        samples += run(read_pass(source, indices)).items(0, len(indices))
    return [sample for sample in samples if isinstance(sample, Mapping)]


def has_packs(view: View[Any]) -> bool:
    """Say whether the samples mark the documents within them."""
    if not any("position_ids" in sample for sample in some_samples(view)):
        return False
    sample = UncheckedSamples(view)[0]
    return isinstance(sample, Mapping) and "position_ids" in sample


def has_pairs(view: View[Any]) -> bool:
    """Say whether the samples are preference pairs that no map has changed."""
    is_mapped = shared_view(view).info.runs_user_code
    return not is_mapped and any("rejected_mask" in each.masks for each in stored_views(view))


def _further_keys(view: View[Any]) -> set[str]:
    return {key for each in stored_views(view) for key in each.further_keys}


def has_shifted_labels(data: Any) -> bool:
    return (
        isinstance(data, View) and bool(shared_view(data).info.samples.shifted) and "label" not in _further_keys(data)
    )


def is_classifier(model: Any) -> bool:
    return any(type(each).__name__.endswith("SequenceClassification") for each in model.modules())


def check_classifier(view: View[Any], model: Any, has_own_loss: bool) -> None:
    """Refuse padded rows without a class, or whose ends the model would not find."""
    info = shared_view(view).info
    if not info.samples.pad or not is_classifier(model):
        return
    if not has_own_loss and has_pairs(view):
        raise ValueError(
            "A classifier has no loss for pairs. For a reward model, use a subclass of the trainer whose compute_loss "
            "scores chosen_input_ids and rejected_input_ids."
        )
    if not has_own_loss and not info.runs_user_code and not _further_keys(view):
        raise ValueError("A classifier needs a class for each row. Give the view columns={'labels': NAME}.")
    expected = model.config.get_text_config().pad_token_id if hasattr(model, "score") else None  # A decoder's head.
    given = {each.info.description.settings.get("pad_id", expected) for each in stored_views(view)}
    if expected is not None and given != {expected}:
        raise ValueError(
            f"The model finds the end of a row by its config.pad_token_id. Give the view pad_id={expected}."
        )


def warn_of_unused_keys(view: View[Any], model: Any) -> None:
    taken = {"label", "labels", *inspect.signature(model.forward).parameters}
    if unused := sorted(_further_keys(view) - taken):
        warnings.warn(
            f"The view's {unused} have no effect, since the model has no such arguments. Use them in a subclass's "
            "compute_loss.",
            stacklevel=1,
        )
