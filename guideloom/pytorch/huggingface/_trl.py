"""TRL's trainers, on views. They insist on a `datasets.Dataset`, so their constructors are shown a stand-in."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import datasets  # type: ignore[import-untyped]
import torch
import trl
from accelerate.utils import gather, pad_across_processes, recursively_apply  # type: ignore[import-untyped]
from torch.nn.functional import pad

from guideloom._core.kernels import IGNORED
from guideloom.pytorch._stateful_loader import StatefulDataLoader
from guideloom.pytorch.huggingface._collators import FILLER, chained, padded_to_multiple
from guideloom.pytorch.huggingface._probing import replaced
from guideloom.pytorch.huggingface._tokenizer_fit import end_of_turn, stop_at
from guideloom.pytorch.huggingface._trainer import Trainer
from guideloom.views import View, shared_view

_SIDES = ("chosen", "rejected")

# Settings that a view cannot follow, and what does their job.
_REFUSED = {
    "formatting_func": "A view holds tokens: format the records before `guideloom build`.",
    "assistant_only_loss": "`guideloom build --chat` has stored which tokens are learned.",
    "padding_free": "For SFT, PackedDataset does without padding.",
    "precompute_ref_log_probs": "The reference model then runs at each step.",
    "completion_only_loss": "`guideloom build` has stored which tokens are learned.",
    "chat_template_path": "Give the template to `guideloom build`, and set it on the tokenizer that you pass.",
    "truncation_mode": "A view keeps a long record's beginning, or follows its `overflow`.",
}


class _OnViews:
    """A mixin that comes first among a class's bases, before a trainer of TRL and then our `Trainer`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **options)
        data = given.arguments.get("train_dataset")
        if not isinstance(data, View | StatefulDataLoader):
            raise TypeError(f"train_dataset must be a view or a StatefulDataLoader, not {type(data).__name__}.")
        self._check_settings(data if isinstance(data, View) else data.dataset, given.arguments)
        given.arguments["train_dataset"] = self._stand_in = datasets.Dataset.from_dict({"input_ids": [[0]]})
        super().__init__(*given.args, **given.kwargs)
        self.train_dataset = data
        if given.arguments.get("data_collator") is None:  # TRL has made a collator, which is for its own datasets.
            self._default_collator = self.data_collator  # type: ignore[attr-defined]

    @staticmethod
    def _check_settings(data: Any, arguments: Mapping[str, Any]) -> None:
        args = arguments.get("args")
        for name, way_out in _REFUSED.items():
            if arguments.get(name) or getattr(args, name, None) != getattr(type(args), name, None):
                raise ValueError(f"{name} does not go with a view, so leave it out. {way_out}")
        view = shared_view(data)
        if getattr(args, "packing", False) and view.info.samples.pad:
            raise ValueError("packing does not go with a padded view. Use PackedDataset in its place.")
        limit = getattr(args, "max_length", None)
        longest = max(getattr(each, "sequence_length", 0) for each in view.walk())
        is_default = limit is getattr(type(args), "max_length", None)  # A 1024 that was given is another object.
        if limit is not None and limit < longest and not is_default:
            warnings.warn(f"max_length={limit} has no effect: the view's own limit of {longest} holds.", stacklevel=1)

    def _input_finisher(self) -> Callable[[Any], Any]:
        """Follow `pad_to_multiple_of`, as TRL's collators do. On some GPUs it is on by default."""
        trainer: Any = super()
        finish: Callable[[Any], Any] = trainer._input_finisher()
        multiple = self.args.pad_to_multiple_of  # type: ignore[attr-defined]
        if not multiple or trainer._has_own_collator():
            return finish
        return partial(chained, finish, partial(padded_to_multiple, multiple))

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if dataset is self._stand_in or isinstance(dataset, View):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)  # type: ignore[misc]


class SFTTrainer(_OnViews, trl.SFTTrainer, Trainer):
    """TRL's `SFTTrainer`, for a `PackedDataset`, `PaddedDataset` or `CausalLMDataset`."""

    _library_loss = trl.SFTTrainer.compute_loss

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        view = self._train_view()
        if view is None:
            return
        ending = end_of_turn(view, self._tokenizer)
        stop_at(self.model, ending)  # TRL does so when it is made, too.
        stored = shared_view(view).info.samples.tokenizer or {}
        eos_id = self._tokenizer.eos_token_id
        if self.args.eos_token is not None and eos_id not in (stored.get("eos_id", eos_id), ending):
            raise ValueError(
                f"eos_token={self.args.eos_token!r} does not go with this view, whose texts do not end with it. Leave "
                "it out, or build the data with --eos-token."
            )

    def _reject_skip_prepare_without_labels(self, named: Mapping[str, Any], collator: Any) -> None:
        own = {name: data for name, data in named.items() if not isinstance(data, View)}
        super()._reject_skip_prepare_without_labels(own, collator)

    @staticmethod
    def _model_inputs(batch: Any) -> Any:
        if "input_ids" not in batch:
            raise ValueError(f"SFTTrainer needs input_ids, but the view gives {list(batch)}. Use PaddedDataset.")
        if "attention_mask" in batch or "position_ids" in batch:
            return batch
        return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}  # TRL counts tokens by either.


class DPOTrainer(_OnViews, trl.DPOTrainer, Trainer):
    """TRL's `DPOTrainer`, for a `PreferenceDataset`."""

    _library_loss = trl.DPOTrainer.compute_loss

    @staticmethod
    def _model_inputs(batch: Any) -> Any:
        """Stack all the chosen sides on all the rejected sides."""
        if "completion_mask" in batch:  # The user's collator has done that.
            return batch
        if "chosen_input_ids" not in batch:
            raise ValueError(f"DPOTrainer needs pairs, but the view gives {list(batch)}. Use PreferenceDataset.")
        inputs = dict(batch)
        width = max(inputs[f"{side}_input_ids"].shape[1] for side in _SIDES)
        for key, fill in ("input_ids", 0), ("attention_mask", 0), ("labels", IGNORED):
            sides = [inputs.pop(f"{side}_{key}") for side in _SIDES]
            inputs[key] = torch.cat([pad(each, (0, width - each.shape[1]), value=fill) for each in sides])
        inputs["completion_mask"] = (inputs.pop("labels") != IGNORED).long()
        return inputs

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Weigh each pair of an epoch's short last step as on one process, in the gradient and in the logs."""
        pairs = 0 if FILLER in inputs else len(inputs["input_ids"]) // 2
        counts = self.accelerator.gather(inputs["input_ids"].new_tensor([pairs])).tolist()
        with ExitStack() as changes:
            if min(counts) < max(counts):
                loss: Callable[..., torch.Tensor] = self.compute_loss
                weight = pairs * len(counts) / sum(counts)
                uneven = partial(_gather_unevenly, FILLER in inputs)
                changes.enter_context(
                    replaced(self, compute_loss=lambda *given, **named: loss(*given, **named) * weight)
                )
                changes.enter_context(replaced(self.accelerator, gather=uneven))
            return super().training_step(model, inputs, *more, **options)  # type: ignore[no-untyped-call]


def _gather_unevenly(is_filler: bool, data: Any) -> Any:
    """Gather the values of all ranks' real pairs. Accelerate's own way needs equally many on each rank."""

    def gather_one(values: torch.Tensor) -> torch.Tensor:
        values = torch.atleast_1d(values.detach())
        is_real = torch.full((len(values),), int(not is_filler), device=values.device)
        gathered: torch.Tensor = gather(pad_across_processes(values))
        return gathered[gather(pad_across_processes(is_real)) == 1]

    return recursively_apply(gather_one, data)


ADAPTERS = {trl.SFTTrainer: SFTTrainer, trl.DPOTrainer: DPOTrainer}
