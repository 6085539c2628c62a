"""`guideloom.pytorch.Trainer` in one process. Several processes are in test_trainer_ranks.py and test_frameworks.py."""

import json
import os
import signal
import time
from itertools import pairwise

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support import token_storage  # noqa: E402
from trainer_support import SHAPE, watch  # noqa: E402
from transformers.trainer_jit_checkpoint import JITCheckpointCallback  # noqa: E402
from views_support import numbered_view, numbers  # noqa: E402

from guideloom import CausalLMDataset, MixedDataset, PackedDataset, PaddedDataset, StreamDataset  # noqa: E402
from guideloom.pytorch import Trainer, resumable  # noqa: E402

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 50, **SHAPE}
DOCUMENTS = [np.random.default_rng(length).integers(5, 50, length).tolist() for length in (9, 5, 7, 2, 4, 3, 6)]


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.5))


def arguments(folder, **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    return transformers.TrainingArguments(folder / "run", **{**quiet, **options})


# Packed documents


def kernel(q, k, v, softmax_scale=None, causal=False):
    """Do on the CPU what `flash_attn_func` does. Inputs are (..., tokens, heads, features)."""
    q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale)
    return attended.transpose(-2, -3).contiguous()


def varlen_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
    """Do the same for `flash_attn_varlen_func`, and be as strict about the lengths."""
    edges = cu_seqlens_q.tolist()
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32 and edges == cu_seqlens_k.tolist()
    assert (edges[0], edges[-1]) == (0, len(q)) and max_seqlen_q == max_seqlen_k == max(np.diff(edges))
    return torch.cat([kernel(q[a:b], k[a:b], v[a:b], softmax_scale, causal) for a, b in pairwise(edges)])


@pytest.fixture
def flash_llama(monkeypatch):
    """Give a model that runs all of transformers' flash attention code, down to the two kernels."""
    module = transformers.modeling_flash_attention_utils
    functions = kernel, varlen_kernel, None, module._pad_input, module._unpad_input
    monkeypatch.setattr(module, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(module, "_loaded_implementation", None)
    model = llama()
    model.config._attn_implementation = "flash_attention_2"
    return model


@pytest.fixture
def packs(tmp_path):
    view = PackedDataset(token_storage(tmp_path / "data", [DOCUMENTS]), 13, shift_labels=False)
    assert len(view) == 3
    return view


def assert_documents_are_apart(folder, packs, model=None, **options):
    """Compare the losses on one batch of all the packs with that of each document alone."""
    reference, targets = llama(), [len(tokens) - 1 for tokens in DOCUMENTS]
    losses = [reference(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.item() for tokens in DOCUMENTS]
    expected = pytest.approx(np.average(losses, weights=targets), rel=1e-5)
    trainer = Trainer(model, arguments(folder, max_steps=1, learning_rate=0), train_dataset=packs, **options)
    assert trainer.train().training_loss == expected
    assert trainer.evaluate(packs)["eval_loss"] == expected
    assert trainer.predict(packs).metrics["test_loss"] == expected


def with_mask(samples):
    batch = transformers.default_data_collator(samples)
    return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}


@pytest.mark.parametrize("collator", [None, with_mask])
def test_flash_attention_keeps_documents_apart_in_several_rows(tmp_path, packs, flash_llama, collator):
    assert_documents_are_apart(tmp_path, packs, flash_llama, data_collator=collator)


def test_a_model_from_model_init_has_no_cache_to_join_its_documents(tmp_path, packs):
    assert_documents_are_apart(tmp_path, packs, model_init=llama)


def test_flash_attention_is_refused_where_data_parallel_would_cut_up_the_lengths(tmp_path, packs, flash_llama):
    trainer = Trainer(flash_llama, arguments(tmp_path))
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match="torchrun"):
        trainer.evaluate(packs)


def test_a_mask_that_joins_documents_is_refused(tmp_path, packs):
    with pytest.raises(ValueError, match="attend to each other"):
        Trainer(llama(), arguments(tmp_path, max_steps=1), with_mask, packs).train()


def test_a_mask_over_padding_is_not_refused(tmp_path):
    ids, masks = [0, 0, 7, 8, 9, 0], [0, 0, 1, 1, 1, 0]
    sample = {"input_ids": ids, "labels": ids, "attention_mask": masks, "position_ids": [0, 0, 0, 1, 2, 0]}
    assert Trainer(llama(), arguments(tmp_path)).evaluate([sample] * 2)["eval_loss"] > 0


# Preemption


class Preempt(transformers.TrainerCallback):
    """Sends SIGTERM at the given call of an event, and waits until the trainer has taken note of it."""

    def __init__(self, trainer, event, call):
        (jit,) = (each for each in trainer.callback_handler.callbacks if isinstance(each, JITCheckpointCallback))
        self.manager, self.left = jit.jit_manager, call
        self.manager.kill_wait = 0
        setattr(self, event, self.count)

    def count(self, *_, **__):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGTERM)
            while not self.manager.is_checkpoint_requested:
                time.sleep(0.01)


@pytest.mark.parametrize(
    ("event", "call", "updates"),
    [
        ("on_step_begin", 1, 0),  # These are saved before the optimizer's step,
        ("on_step_begin", 2, 1),
        ("on_step_begin", 3, 2),  # this one after the loader has turned to the next epoch,
        ("on_optimizer_step", 2, 2),  # this one at the end of an update,
        ("on_step_end", 1, 1),  # this one at the beginning of the next,
        ("on_step_end", 3, 3),  # and this one at the end of the epoch.
    ],
)
def test_a_checkpoint_on_sigterm_resumes_after_the_last_finished_update(tmp_path, event, call, updates):
    view = numbered_view(tmp_path / "data", 10)

    def trainer(**options):
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        made = Trainer(llama(), arguments(tmp_path, learning_rate=0.01, **options), train_dataset=view)
        return made, watch(made.model)

    unbroken, expected = trainer()
    unbroken.train()
    preempted, _ = trainer(enable_jit_checkpoint=True)
    preempted.add_callback(Preempt(preempted, event, call))
    preempted.train()
    checkpoint = tmp_path / f"run/checkpoint-{updates}"
    stored = json.loads((checkpoint / "trainer_state.json").read_text())["stateful_callbacks"]["GuideLoomPosition"]
    assert stored["attributes"]["position"]["observation_offset"] == 4 * updates % 12

    resumed, seen = trainer()
    resumed.train(str(checkpoint))
    assert numbers(seen) == numbers(expected)[min(2 * updates, 5) :]
    assert torch.equal(resumed.model.lm_head.weight, unbroken.model.lm_head.weight)


# Arguments and collators


def test_an_order_that_the_loader_cannot_give_is_refused(tmp_path, packs):
    with pytest.raises(ValueError, match=r"train_sampling_strategy.*batch_rebalance"):
        Trainer(llama(), arguments(tmp_path, train_sampling_strategy="batch_rebalance"), train_dataset=packs).train()


def test_grouping_by_length(tmp_path):
    view = PaddedDataset(token_storage(tmp_path / "data", [DOCUMENTS[1:]]), 13, shift_labels=False)
    calls, options = watch(model := llama()), {"per_device_train_batch_size": 2, "num_train_epochs": 1}
    Trainer(model, arguments(tmp_path, train_sampling_strategy="group_by_length", **options), None, view).train()
    assert sorted(call["attention_mask"].sum(1).tolist() for call in calls) == [[2, 3], [4, 5], [6, 7]]


def from_tokens(samples):
    ids = torch.tensor(np.array([sample["tokens"] for sample in samples], np.int64))
    return {"input_ids": ids, "labels": ids}


def test_a_collator_gets_the_same_fields_in_evaluation_as_in_training(tmp_path):
    storage = token_storage(tmp_path / "data", [DOCUMENTS])
    windows = StreamDataset(storage, 6)
    plain = Trainer(llama(), arguments(tmp_path)).evaluate(CausalLMDataset(storage, 6, shift_labels=False))
    trainer = Trainer(llama(), arguments(tmp_path), from_tokens, windows, {"held_out": windows})
    assert trainer.evaluate()["eval_held_out_loss"] == trainer.evaluate(windows)["eval_loss"] == plain["eval_loss"]
    assert trainer.predict(windows).metrics["test_loss"] == plain["eval_loss"]
    assert trainer.args.remove_unused_columns


def test_predicting_with_shifted_labels_is_refused(tmp_path):
    shifted = CausalLMDataset(token_storage(tmp_path / "data", [DOCUMENTS]), 6, shift_labels=True)
    with pytest.raises(ValueError, match="shift_labels=False"):
        Trainer(llama(), arguments(tmp_path)).predict(shifted)


@pytest.fixture
def masked_run(tmp_path):
    """Give a function that trains BERT, with dropout, and returns the masked inputs and the final weights."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, 50))]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    view = CausalLMDataset(token_storage(tmp_path / "data", [[list(range(5, 37))] * 8]), 32, shift_labels=False)

    def run(workers, resume=None, collator_seed=None, **options):
        torch.manual_seed(0)
        model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
        calls = watch(model)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=collator_seed)
        options |= {"per_device_train_batch_size": 2, "num_train_epochs": 2, "dataloader_num_workers": workers}
        Trainer(model, arguments(tmp_path, **options), collator, view).train(resume)
        return [str(inputs["input_ids"].tolist()) for inputs in calls], model.cls.predictions.decoder.weight.tolist()

    return run


def test_masked_language_modelling_with_workers_follows_the_seed(tmp_path, masked_run):
    batches, weights = masked_run(2, save_strategy="steps", save_steps=3)
    assert len(set(batches)) == 8  # All samples are alike, so only the masks tell the batches apart.
    assert masked_run(2) == masked_run(1) == (batches, weights)
    assert masked_run(2, str(tmp_path / "run/checkpoint-3")) == (batches[3:], weights)
    assert masked_run(0) == (batches, weights)
    assert masked_run(0, str(tmp_path / "run/checkpoint-3")) == (batches[3:], weights)
    assert not set(masked_run(2, seed=1)[0]) & set(batches)


def test_a_collator_with_its_own_seed_gives_the_same_run_with_workers(masked_run):
    assert masked_run(3, collator_seed=7, dataloader_prefetch_factor=2) == masked_run(0, collator_seed=7)


def test_a_finished_run_goes_on_under_an_amended_mix(tmp_path):
    view = CausalLMDataset(token_storage(tmp_path / "data", [[np.arange(49)]]), 2, shift_labels=False)
    mix = MixedDataset({"all": view}, {"all": 1}, num_samples=8)
    later, seen = mix.amend(8, num_samples=20, skip=2), []
    for data, resume in ((mix, None), (later, True)):
        calls = watch(model := llama())
        args = arguments(tmp_path, per_device_train_batch_size=4, num_train_epochs=1, save_strategy="epoch")
        Trainer(model, args, train_dataset=data).train(resume_from_checkpoint=resume)
        seen += [row for call in calls for row in call["input_ids"].tolist()]
    assert seen == [sample["input_ids"].tolist() for sample in later]


def test_a_refused_checkpoint_names_a_way_out_that_a_trainer_has(tmp_path, packs):
    Trainer(llama(), arguments(tmp_path, max_steps=1, save_strategy="steps", save_steps=1), train_dataset=packs).train()
    other = PackedDataset(packs.storage, 14, shift_labels=False)
    with pytest.raises(ValueError, match=r"(?s)sequence_length was 13.*ignore_data_skip=True"):
        Trainer(llama(), arguments(tmp_path, max_steps=2), train_dataset=other).train(True)
    trainer = Trainer(llama(), arguments(tmp_path, max_steps=2, ignore_data_skip=True), train_dataset=other)
    assert trainer.train(True).global_step == 2


def test_a_run_whose_last_step_was_short_can_be_extended(tmp_path):
    mix = MixedDataset({"all": numbered_view(tmp_path / "data", 30)}, {"all": 1}, num_samples=10)
    later, calls = mix.amend(10, num_samples=21), watch(model := llama())
    for data, resume in ((mix, None), (later, True)):
        args = arguments(tmp_path, per_device_train_batch_size=4, num_train_epochs=1, save_strategy="epoch")
        (trainer := Trainer(model, args, train_dataset=data)).train(resume_from_checkpoint=resume)
    assert list(map(len, numbers(calls))) == [4, 4, 2, 4, 4, 3] and trainer.state.epoch == 1
    assert [number for batch in numbers(calls) for number in batch] == [sample["input_ids"][0] for sample in later]


@pytest.mark.parametrize(("size", "accumulated"), [(1, 1), (2, 2), (5, 1), (4, 3), (20, 1)])
def test_a_run_resumes_with_another_batch(tmp_path, size, accumulated):
    view = numbered_view(tmp_path / "data", 11)

    def run(resume=None, **options):
        calls = watch(model := llama())
        trainer = Trainer(model, arguments(tmp_path, **{"num_train_epochs": 2, **options}), train_dataset=view)
        trainer.train(resume and str(tmp_path / f"run/checkpoint-{resume}"))
        return [number for batch in numbers(calls) for number in batch], trainer

    expected, _ = run(per_device_train_batch_size=3, save_strategy="steps", save_steps=1)
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulated}
    for step, done in (1, 3), (4, 11), (6, 17):
        seen, trainer = run(step, **options)
        assert seen == expected[done:] and trainer.state.epoch == 2
        assert trainer.state.global_step == trainer.state.max_steps and not any(trainer.lr_scheduler.get_last_lr())
    seen, trainer = run(1, max_steps=5, **options)
    assert trainer.state.global_step == 5 and seen[:19] == expected[3 : 3 + len(seen)]


# Padded rows, columns and fields, and other trainers


def test_padded_rows_have_the_loss_of_each_document_alone(tmp_path):
    view = PaddedDataset(token_storage(tmp_path / "data", [DOCUMENTS]), 13, shift_labels=False)
    assert_documents_are_apart(tmp_path, view, llama())
    assert_documents_are_apart(tmp_path, view.map(dict), llama())


@pytest.mark.filterwarnings("error:The view's")
@pytest.mark.parametrize("columns", [["label"], {"labels": "label"}])
@pytest.mark.parametrize("labels", [[0, 1, 1, 0, 1, 0, 0], [True, False] * 3 + [True], [0.5] * 4 + [2.0] * 3])
def test_a_column_is_a_classifiers_labels(tmp_path, columns, labels):
    (storage := token_storage(tmp_path / "data", [DOCUMENTS])).add_column("label", labels)
    view, scores = PaddedDataset(storage, 13, shift_labels=True, columns=columns), isinstance(labels[0], float)
    config = transformers.BertConfig(
        **SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0, num_labels=2 - scores
    )
    model, targets = transformers.BertForSequenceClassification(config), torch.tensor(labels) * 1
    losses = [model(torch.tensor([ids]), labels=targets[[at]]).loss.item() for at, ids in enumerate(DOCUMENTS)]
    trainer = Trainer(model, arguments(tmp_path, max_steps=1, learning_rate=0), train_dataset=view)
    assert trainer.train().training_loss == pytest.approx(np.mean(losses), rel=1e-5)
    assert trainer.evaluate(view)["eval_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert trainer.predict(view).label_ids.tolist() == labels


def test_classes_that_are_text_are_refused(tmp_path):
    (storage := token_storage(tmp_path / "data", [DOCUMENTS])).add_column("label", list("abababa"))
    with pytest.raises(TypeError, match="add_column"):
        Trainer(
            llama(), arguments(tmp_path), train_dataset=PaddedDataset(storage, 13, shift_labels=True, columns=["label"])
        ).train()


class Weighing(transformers.Trainer):
    def __init__(self, seen, **options):
        super().__init__(**options)
        self.seen = seen

    def compute_loss(self, model, inputs, *more, **options):
        self.seen.append(torch.equal(inputs.pop("tokens"), inputs["input_ids"]))
        return super().compute_loss(model, inputs, *more, **options)


def test_a_subclass_that_hands_shifted_labels_on_is_refused(tmp_path):
    view = PackedDataset(
        token_storage(tmp_path / "data", [DOCUMENTS]), 13, shift_labels=True, fields={"tokens": "input"}
    )
    trainer = resumable(Weighing)([], model=llama(), args=arguments(tmp_path, max_steps=1), train_dataset=view)
    for run in trainer.train, lambda: trainer.evaluate(view):
        with pytest.raises(ValueError, match=r"gives the model its labels.*shift_labels=False"):
            run()


def test_a_collator_that_drops_the_positions_is_refused(tmp_path):
    def collator(samples):
        return {key: torch.tensor(np.stack([each[key] for each in samples])) for key in ("input_ids", "labels")}

    view = PackedDataset(token_storage(tmp_path / "data", [DOCUMENTS]), 13, shift_labels=False)
    with pytest.raises(ValueError, match="drops position_ids"):
        Trainer(llama(), arguments(tmp_path, max_steps=1), collator, train_dataset=view).train()


def test_a_decoder_that_classifies_needs_a_class_and_its_own_padding(tmp_path):
    (storage := token_storage(tmp_path / "data", [DOCUMENTS])).add_column("label", [0, 1, 0, 1, 0, 1, 0])
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**SIZES, pad_token_id=3))

    def loss(batch_size=8, **options):
        trainer = Trainer(model, arguments(tmp_path, per_device_eval_batch_size=batch_size))
        return trainer.evaluate(PaddedDataset(storage, 13, shift_labels=False, **options))["eval_loss"]

    with pytest.raises(ValueError, match="needs a class for each row"):
        loss(pad_id=3)
    with pytest.raises(ValueError, match="pad_id=3"):
        loss(columns="label")
    assert loss(columns="label", pad_id=3) == pytest.approx(loss(1, columns="label", pad_id=3), rel=1e-5)


def test_fields_reach_a_subclasss_loss_and_are_otherwise_warned_of(tmp_path):
    storage, seen = token_storage(tmp_path / "data", [DOCUMENTS]), []
    view = PackedDataset(storage, 13, shift_labels=False, fields={"tokens": "input"})
    trainer = resumable(Weighing)(seen, model=llama(), args=arguments(tmp_path, max_steps=2), train_dataset=view)
    trainer.train()
    trainer.evaluate(view)
    assert seen == [True] * 3 and isinstance(trainer, Weighing)
    with pytest.warns(UserWarning, match=r"\['tokens'\] have no effect"):
        Trainer(llama(), arguments(tmp_path, max_steps=1), train_dataset=view).train()


def test_what_resumable_takes(tmp_path, packs):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset)

    assert resumable(transformers.Trainer) is resumable(Trainer) is Trainer
    seq2seq = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True)
    loss = resumable(transformers.Seq2SeqTrainer)(llama(), seq2seq).evaluate(packs)["eval_loss"]
    assert loss == Trainer(llama(), arguments(tmp_path)).evaluate(packs)["eval_loss"]
    with pytest.raises(TypeError, match=r"subclass of transformers\.Trainer"):
        resumable(dict)
    with pytest.raises(TypeError, match="position cannot be saved"):
        resumable(OwnLoader)(llama(), arguments(tmp_path), train_dataset=packs).train()


def test_layers_that_carry_a_state_across_documents_are_refused(tmp_path, packs):
    config = transformers.Lfm2Config(
        **{**SIZES, "num_hidden_layers": 2}, num_key_value_heads=2, layer_types=["conv", "full_attention"]
    )
    with pytest.raises(ValueError, match="carry their state"):
        Trainer(transformers.Lfm2ForCausalLM(config), arguments(tmp_path)).evaluate(packs)
