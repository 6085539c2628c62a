"""Giving each target of an update the same weight, on any number of processes and under gradient accumulation."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from transformers.trainer_utils import unwrap_peft_model

from guideloom._core.kernels import IGNORED
from guideloom.pytorch.huggingface._collators import FILLER
from guideloom.pytorch.huggingface._probing import probe, replaced


class WeighingTrainer(transformers.Trainer):  # type: ignore[misc]
    """Corrects the loss of a model that returns a mean.

    transformers counts an update's targets, and assumes that any model with `**kwargs` divides its loss by that count.
    Classifiers and many others return a mean, so their loss would grow with the processes and the accumulated steps.
    """

    _returns_mean: bool | None = None  # Unknown until the first batch for which it matters.

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Weigh a mean by this batch's share of the update's targets."""
        factor = self._factor_for_a_mean(inputs, num_items_in_batch)
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if factor is None:
            return result
        return (result[0] * factor, result[1]) if return_outputs else result * factor

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """Give a filler batch no gradient, whatever the loss makes of it."""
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

    def _factor_for_a_mean(self, inputs: Any, total: Any) -> Any:
        """Return the factor for the loss, or None if it needs none."""
        args = self.args
        is_whole_update = args.world_size == args.gradient_accumulation_steps == 1 and args.n_gpu <= 1
        if total is None or is_whole_update or self.loss_is_scaled_for_ga is False:
            return None
        labels = inputs.get("labels")
        if not isinstance(labels, torch.Tensor):
            return None
        if self.compute_loss_func is not None:  # The function must handle accumulation, but not the processes.
            copies = args.world_size // self.get_tp_size()
            is_multiplied = labels.ndim == 1 and args.average_tokens_across_devices and copies > 1
            return 1 / copies if is_multiplied and self._is_a_mean(inputs) else None
        if self.label_smoother or not self.model_accepts_loss_kwargs or not self._is_a_mean(inputs):
            return None
        targets = inputs.get("shift_labels", labels[..., 1:] if self._loss_shifts_labels else labels)
        total = torch.as_tensor(total).flatten()[0].clamp(min=1)  # DataParallel has a copy for each GPU.
        return (targets != IGNORED).sum() / total / max(1, args.n_gpu)

    def _is_a_mean(self, inputs: Mapping[str, Any]) -> bool:
        """Find out, once, whether the loss ignores the count of targets that it is given."""
        if self._returns_mean is None:
            one, hundred = (self._loss_for(inputs, count) for count in (1, 100))
            self._returns_mean = 0 < one < 1.1 * hundred
        return self._returns_mean

    def _loss_for(self, inputs: Mapping[str, Any], count: int) -> float:
        """Probe the loss of a batch, if it is told that the update has so many targets."""
        inputs = dict(inputs)
        labels = inputs.pop("labels")
        labels = labels.masked_fill(labels == IGNORED, 0)  # A filler has no target, and so no loss to compare.
        total = torch.tensor(count, device=labels.device)
        if self.compute_loss_func is not None:
            return float(self.compute_loss_func(probe(self.model, inputs), labels, num_items_in_batch=total).mean())
        is_of_the_library = type(unwrap_peft_model(self.model)).__module__.startswith("transformers")
        if self._loss_shifts_labels and is_of_the_library and "input_ids" in inputs:
            # A whole batch's logits might not fit into memory, where training uses a fused loss.
            labels = inputs["input_ids"][:1, :16]
            inputs = {"input_ids": labels}
        outputs = probe(self.model, {**inputs, "labels": labels, "num_items_in_batch": total})
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs[0]
        return 0.0 if loss is None else float(loss.mean())
