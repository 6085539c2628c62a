"""Refusing a run that would learn the wrong thing without any error."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers

from guideloom.pytorch._stateful_loader import StatefulDataLoader
from guideloom.pytorch.huggingface._collators import Collator
from guideloom.pytorch.huggingface._losses import WeighingTrainer
from guideloom.pytorch.huggingface._model_fit import SHIFTED_TWICE, check_classifier, has_packs, has_shifted_labels
from guideloom.pytorch.huggingface._packed_attention import (
    UNDER_CONTEXT_PARALLELISM,
    has_several_documents,
    mask_flaw,
    model_flaw,
    takes_packs,
    with_document_boundaries,
)
from guideloom.pytorch.huggingface._resuming import ResumingTrainer
from guideloom.pytorch.huggingface._tokenizer_fit import classifier_flaw, template_flaw, tokenizer_of, vocabulary_flaw
from guideloom.views import View, shared_view


class CheckingTrainer(WeighingTrainer, ResumingTrainer):
    """Checks each view before it is read, and each batch of packs before the model gets it."""

    check_tokenizer = True

    _default_collator: Collator = staticmethod(transformers.default_data_collator)
    _library_loss: Callable[..., Any] = WeighingTrainer.compute_loss  # It shifts labels, and reads no other key.
    _is_first_step = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._fitting_tokenizers: set[str] = set()  # By fingerprint, since a comparison can take seconds.
        self._model_flaws: dict[tuple[Any, ...], str | None] = {}  # By the way in which a batch marks its documents.
        super().__init__(*arguments, **options)

    def _train_view(self) -> View[Any] | None:
        data = self.train_dataset
        data = data.dataset if isinstance(data, StatefulDataLoader) else data
        return data if isinstance(data, View) else None

    def _has_own_loss(self) -> bool:
        """Say whether a subclass of the user's overrides `compute_loss`."""
        return type(self).compute_loss is not type(self)._library_loss

    def _has_own_collator(self) -> bool:
        return self.data_collator not in (self._default_collator, transformers.default_data_collator)

    def _check_run(self, is_collated: bool) -> None:
        """Check the training data, and the evaluation data too, so that the run does not fail hours later."""
        self._is_first_step = True
        if (view := self._train_view()) is not None:
            self._check_view(view, is_collated)
            tokenizer = tokenizer_of(self) if self.check_tokenizer else None
            if flaw := template_flaw(view, tokenizer) or classifier_flaw(view, tokenizer, self.model):
                self._refuse_flaw(flaw)
        if self.args.eval_strategy != "no":
            held_out = self.eval_dataset
            for data in held_out.values() if isinstance(held_out, dict) else [held_out]:
                if isinstance(data, View):
                    self._check_evaluation(data)

    def _check_evaluation(self, view: View[Any]) -> None:
        for flaw in shared_view(view).info.flaws:
            self._refuse_flaw(flaw)
        self._check_view(view, self._has_own_collator())

    def _check_view(self, view: View[Any], is_collated: bool) -> None:
        has_own_loss = self._has_own_loss() or self.compute_loss_func is not None
        if not is_collated:
            check_classifier(view, self.model, self._has_own_loss())
        if has_shifted_labels(view) and not has_own_loss:
            raise ValueError(SHIFTED_TWICE)
        if self.get_cp_size() > 1 and has_packs(view):
            self._refuse_flaw(UNDER_CONTEXT_PARALLELISM)
        stored = shared_view(view).info.samples.tokenizer
        if self.check_tokenizer and stored and stored["fingerprint"] not in self._fitting_tokenizers:
            if flaw := vocabulary_flaw(view, tokenizer_of(self), self.model):
                self._refuse_flaw(flaw)
            else:
                self._fitting_tokenizers.add(stored["fingerprint"])

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        """Take the batches of one update, and count their targets."""
        with self._counting(has_shifted_labels(self._train_view())):
            return super().get_batch_samples(*arguments, **options)

    def training_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        """In the first step, find out what the user's loss does with shifted labels."""
        with ExitStack() as changes:
            if self._is_first_step:
                self._is_first_step = False
                changes.enter_context(self._watching_labels(self._train_view()))
            return super().training_step(model, inputs, *more, **options)

    @contextmanager
    def _watching_labels(self, view: View[Any] | None) -> Iterator[None]:
        """Refuse a loss of the user's that hands shifted labels on to a model of transformers."""

        def check_inputs(_: Any, arguments: Any, inputs: Mapping[str, Any]) -> None:
            if inputs.get("labels") is not None and inputs.get("shift_labels") is None:
                self._refuse_flaw(
                    f"compute_loss gives the model its labels. {SHIFTED_TWICE} Or, if the loss is all your own, take "
                    "them out first: labels = inputs.pop('labels')."
                )

        shifts = any(isinstance(each, transformers.PreTrainedModel) for each in self.model.modules())
        if shifts and has_shifted_labels(view) and self._has_own_loss() and self.compute_loss_func is None:
            with self.model.register_forward_pre_hook(check_inputs, with_kwargs=True):
                yield
        else:
            yield

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Keep packed documents apart, in training and in evaluation."""
        inputs = super()._prepare_inputs(inputs)
        if not takes_packs(self.model, inputs):
            return inputs
        inputs = with_document_boundaries(inputs, self.model, self.args.n_gpu)
        flaw = self._model_flaw(inputs) or mask_flaw(self.model, inputs)
        if flaw and has_several_documents(inputs):
            self._refuse_flaw(flaw)
        return inputs

    def _model_flaw(self, inputs: Mapping[str, Any]) -> str | None:
        """Probe at the first batch, whether it has several documents or not: all processes must do so together."""
        if self.get_cp_size() > 1:
            return UNDER_CONTEXT_PARALLELISM
        form = getattr(inputs.get("attention_mask"), "ndim", 0) == 4, "seq_idx" in inputs
        if form not in self._model_flaws:
            self._model_flaws[form] = model_flaw(self.model, inputs, self.accelerator.mixed_precision != "no")
        return self._model_flaws[form]
