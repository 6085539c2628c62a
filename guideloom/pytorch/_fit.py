"""Whether a view fits a model of transformers, where a misfit would train without any error."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from guideloom.dataset import StoredView, View, shared_view

SHIFTED_TWICE = "The view's labels are shifted, and the model would shift them again. Make it with shift_labels=False."


def _stored(view: View[Any]) -> list[StoredView]:
    return [each for each in shared_view(view).walk() if isinstance(each, StoredView)]


def _further_keys(view: View[Any]) -> set[str]:
    return {key for each in _stored(view) for key in each.further_keys}


def has_shifted_labels(data: Any) -> bool:
    return (
        isinstance(data, View) and bool(shared_view(data).info.samples.shifted) and "label" not in _further_keys(data)
    )


@contextmanager
def warning_of_labels(model: Any) -> Iterator[None]:
    """Warn if a loss of the user's hands shifted labels on to the model."""

    def look(_: Any, arguments: Any, inputs: Mapping[str, Any]) -> None:
        if inputs.get("labels") is not None:
            warnings.warn(f"compute_loss gives the model its labels. {SHIFTED_TWICE}", stacklevel=1)

    with model.register_forward_pre_hook(look, with_kwargs=True):
        yield


def check_classifier(view: View[Any], model: Any) -> None:
    """Refuse padded rows without a class, or whose ends the model would not find."""
    info = shared_view(view).info
    if not info.samples.pad or not any(
        type(each).__name__.endswith("SequenceClassification") for each in model.modules()
    ):
        return
    if not info.runs_user_code and not _further_keys(view):
        raise ValueError("A classifier needs a class for each row. Give the view columns={'labels': NAME}.")
    expected = model.config.get_text_config().pad_token_id
    given = {getattr(each, "pad_id", expected) for each in _stored(view)}
    if hasattr(model, "score") and expected is not None and given != {expected}:  # Only decoders have that head.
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


def warn_of_other_tokenizer(view: View[Any], tokenizer: Any) -> None:
    """Compare with the vocabulary before added tokens. Ids beyond the model's are an error anyway."""
    stored, size = shared_view(view).info.samples.tokenizer, getattr(tokenizer, "vocab_size", 0)
    if stored and stored.get("vocab_size", size) < size:
        warnings.warn(
            f"The data has the {stored['vocab_size']:,} tokens of {stored.get('name')!r}, and the model's "
            f"tokenizer has {size:,}. Build the data with --tokenizer and the model's name.",
            stacklevel=1,
        )
