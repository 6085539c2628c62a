"""Giving each target of an update the same weight, on any number of processes and under gradient accumulation."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from transformers.trainer_utils import unwrap_peft_model

from guideloom._kernels import IGNORED
from guideloom.pytorch._collators import FILLER
from guideloom.pytorch._probing import probe, replaced


class WeighingTrainer(transformers.Trainer):  # type: ignore[misc]
    """transformers counts an update's targets, and takes any model with `**kwargs` to divide its loss by that count.

    Classifiers and many others return a mean, so their loss would grow with the processes and the accumulated steps.
    """

    _returns_mean: bool | None = None  # Unknown until the first batch for which it matters.

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Weigh a mean by this batch's share of the update's targets."""
        share = self._share_of_targets(inputs, num_items_in_batch)
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if share is None:
            return result
        return (result[0] * share, result[1]) if return_outputs else result * share

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Have a filler teach nothing, whatever the loss makes of it."""
        with ExitStack() as changes:
            if isinstance(inputs, Mapping) and FILLER in inputs:
                loss = self.compute_loss
                inputs = {key: value for key, value in inputs.items() if key != FILLER}
                changes.enter_context(
                    replaced(self, compute_loss=lambda *given, **named: loss(*given, **named).nan_to_num() * 0)
                )
            return super().training_step(model, inputs, *more, **options)

    @contextmanager
    def _counting(self, are_shifted: bool) -> Iterator[None]:
        """Count the first column too if the labels are shifted. transformers skips it, for the model's own loss."""
        with replaced(self, _loss_shifts_labels=self._loss_shifts_labels and not are_shifted):
            yield

    def _share_of_targets(self, inputs: Any, total: Any) -> Any:
        """Return the factor for the model's loss, or None if it needs none."""
        args = self.args
        is_whole_update = args.world_size == args.gradient_accumulation_steps == 1 and args.n_gpu <= 1
        is_own_loss = self.compute_loss_func or self.label_smoother or self.loss_is_scaled_for_ga is False
        if total is None or is_whole_update or is_own_loss or not self.model_accepts_loss_kwargs:
            return None
        if not isinstance(labels := inputs.get("labels"), torch.Tensor):
            return None
        if self._returns_mean is None:
            self._returns_mean = self._ignores_the_count(inputs)
        if not self._returns_mean:
            return None
        targets = inputs.get("shift_labels", labels[..., 1:] if self._loss_shifts_labels else labels)
        total = torch.as_tensor(total).flatten()[0].clamp(min=1)  # DataParallel has a copy for each GPU.
        return (targets != IGNORED).sum() / total / max(1, args.n_gpu)

    def _ignores_the_count(self, inputs: Mapping[str, Any]) -> bool:
        is_of_the_library = type(unwrap_peft_model(self.model)).__module__.startswith("transformers")
        if self._loss_shifts_labels and is_of_the_library and "input_ids" in inputs:
            # A whole batch's logits might not fit into memory, where training uses a fused loss.
            tokens = inputs["input_ids"][:1, :16]
            inputs = {"input_ids": tokens, "labels": tokens}
        else:  # A filler has no target, and so no loss to compare.
            inputs = {**inputs, "labels": inputs["labels"].masked_fill(inputs["labels"] == IGNORED, 0)}
        losses = []
        for count in 1, 100:
            outputs = probe(self.model, {**inputs, "num_items_in_batch": inputs["labels"].new_tensor(count).long()})
            losses.append(outputs.get("loss") if isinstance(outputs, dict) else outputs[0])
        return losses[0] is not None and 0 < losses[0].mean().item() < 1.1 * losses[1].mean().item()
