"""The trainers on two processes, against the same updates on one."""

import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="The processes are forked.")]

from trainer_support import arguments, built, flat_weights, letter_tokenizer, on_two_ranks, tiny  # noqa: E402

import guideloom as gl  # noqa: E402
from guideloom.pytorch import Trainer, resumable  # noqa: E402

PLAIN_STEPS = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
REVIEWS = [{"text": "warp " * (1 + number % 3) + str(number), "label": number % 3 // 2} for number in range(7)]


def test_gradients_are_shared_after_an_evaluation(tmp_path):
    view = gl.PackedDataset(built(tmp_path / "data", REVIEWS), 20, shift_labels=False)

    def train(per_device):
        args = arguments(tmp_path, per_device_train_batch_size=per_device, **PLAIN_STEPS)
        weights = []
        for by_the_same_trainer in True, False:
            trainer = Trainer(tiny(), args, train_dataset=view)
            (trainer if by_the_same_trainer else Trainer(trainer.model, args)).evaluate(view)
            trainer.train()
            weights.append(flat_weights(trainer.model))
        return torch.stack(weights)

    first, second = on_two_ranks(tmp_path, lambda: train(2))
    assert torch.equal(first, second) and torch.allclose(first, train(4), atol=1e-6)


@pytest.mark.parametrize("head", ["classifier", "masked", "causal"])
def test_a_loss_that_is_a_mean_does_not_grow_with_processes_or_accumulation(tmp_path, head):
    storage = built(tmp_path / "data", REVIEWS, keep="label")
    view = gl.PaddedDataset(
        storage, 20, shift_labels=False, columns={"labels": "label"} if head == "classifier" else ()
    )
    make = {
        "classifier": lambda: tiny("bert", transformers.AutoModelForSequenceClassification, **NO_DROPOUT),
        "masked": lambda: tiny("bert", transformers.AutoModelForMaskedLM, **NO_DROPOUT),
        "causal": tiny,  # This one does divide by the count.
    }[head]

    def train(per_device, accumulated):
        sizes = {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": accumulated}
        trainer = Trainer(make(), arguments(tmp_path, logging_steps=1, **sizes, **PLAIN_STEPS), train_dataset=view)
        trainer.train()
        loss = trainer.state.log_history[0]["loss"]
        return loss, trainer.evaluate(gl.Subset(view, range(4)))["eval_loss"], flat_weights(trainer.model)

    loss, held_out, weights = train(7, 1)
    for found in train(3, 3), *on_two_ranks(tmp_path, lambda: train(3, 2)):  # One rank's second batch is a filler.
        assert found[:2] == pytest.approx((loss, held_out), rel=1e-4) and torch.allclose(found[2], weights, atol=1e-5)


def test_a_function_for_a_classifiers_loss_may_take_a_mean_or_use_the_count(tmp_path):
    storage = built(tmp_path / "data", REVIEWS, keep="label")
    view = gl.PaddedDataset(storage, 20, shift_labels=False, columns={"labels": "label"})

    def mean(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels)

    def counted(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    def train(per_device, loss):
        model = tiny("bert", transformers.AutoModelForSequenceClassification, **NO_DROPOUT)
        args = arguments(tmp_path, per_device_train_batch_size=per_device, **PLAIN_STEPS)
        Trainer(model, args, train_dataset=view, compute_loss_func=loss).train()
        return flat_weights(model)

    found, _ = on_two_ranks(tmp_path, lambda: torch.stack([train(2, mean), train(2, counted)]))
    assert torch.allclose(found, train(4, mean), atol=1e-6)


def test_a_short_step_of_dpo_has_the_gradient_and_the_logs_of_its_own_pairs(tmp_path):
    trl = pytest.importorskip("trl")
    pairs = [{"prompt": f"{n}?", "chosen": f"yes {n}", "rejected": "no" * (1 + n)} for n in range(3)]
    view = gl.PreferenceDataset(built(tmp_path / "data", pairs, schema="preference"), 16)

    def train(per_device):
        results = []
        # With three pairs one rank has fewer, and with one pair it has none. AOT sorts a rank's pairs.
        for count, loss_type in (3, "sigmoid"), (3, "sft"), (1, "sigmoid"), (1, "sft"), (1, "aot"):
            options = {"per_device_train_batch_size": per_device, "loss_type": loss_type, "logging_steps": 1}
            args, reference = arguments(tmp_path, trl.DPOConfig, **options, **PLAIN_STEPS), tiny(initializer_range=0.5)
            data = {"train_dataset": gl.Subset(view, range(count)), "processing_class": letter_tokenizer()}
            trainer = resumable(trl.DPOTrainer)(tiny(), reference, args, **data)
            trainer.train()
            results.append((trainer.state.log_history[0], flat_weights(trainer.model)))
        return results

    for found, expected in zip(on_two_ranks(tmp_path, lambda: train(2))[0], train(4), strict=True):
        assert found[0] == pytest.approx(expected[0], rel=1e-4, abs=1e-6)
        assert torch.allclose(found[1], expected[1], atol=1e-5)


class WithTensorPeers(Trainer):
    def get_tp_size(self):
        return 2


def test_processes_that_share_a_model_get_one_batch_from_a_users_loader(tmp_path):
    view = gl.CausalLMDataset(built(tmp_path / "data", REVIEWS), 8, shift_labels=False)

    def first_batch(**ranks):
        loader = gl.StatefulDataLoader(view, local_batch_size=2, **ranks)
        return WithTensorPeers(tiny(), arguments(tmp_path), train_dataset=loader).get_train_dataloader().sample_ids(0)

    def work():
        with pytest.raises(ValueError, match="without rank and world_size"):
            first_batch(rank=torch.distributed.get_rank(), world_size=2)
        return first_batch(), first_batch(rank=0, world_size=1)

    assert on_two_ranks(tmp_path, work) == [([0, 1], [0, 1])] * 2


def test_splitting_batches_among_processes_is_refused(tmp_path):
    view = gl.CausalLMDataset(built(tmp_path / "data", REVIEWS), 8, shift_labels=False)

    def work():
        args = arguments(tmp_path, accelerator_config={"split_batches": True})
        with pytest.raises(ValueError, match="split_batches"):
            Trainer(tiny(), args, train_dataset=view).train()

    on_two_ranks(tmp_path, work)
