"""The trainer refuses a run that would learn the wrong thing, and takes one that only looks unusual."""

import multiprocessing
import shutil
from functools import partial
from itertools import islice

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from trainer_support import TEMPLATE, arguments, built, flat_weights, letter_tokenizer, tiny, watch  # noqa: E402

import guideloom as gl  # noqa: E402
from guideloom.pytorch import Trainer, resumable  # noqa: E402

pytestmark = pytest.mark.slow

TEXTS = ["warp", "weft", "a reed", "a shed", "flax", "wool"]
ANSWERS = [{"prompt": "QQQQ", "completion": text} for text in ("warp", "weft", "flax", "wool")]
CHATS = [{"messages": [{"role": "user", "content": "Linen?"}, {"role": "assistant", "content": "Flax."}]}] * 2


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return built(tmp_path_factory.mktemp("texts") / "data", TEXTS)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return built(tmp_path_factory.mktemp("answers") / "data", ANSWERS, schema="prompt-completion")


@pytest.fixture
def packs(texts):
    return gl.PackedDataset(texts, 16, shift_labels=False)


# Packs


def vision_model():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
    text = {"vocab_size": 258, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    return transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(tiny, "bloom"),
        partial(tiny, "mpt"),
        partial(tiny, "mamba"),
        partial(tiny, "rwkv", num_hidden_layers=2),
        partial(tiny, "modernbert", transformers.AutoModelForMaskedLM),
        vision_model,
    ],
    ids=["bloom", "mpt", "mamba", "rwkv", "modernbert", "qwen2.5-vl"],
)
def test_packs_are_refused_for_a_model_that_joins_their_documents(tmp_path, packs, make, bf16):
    for method in "train", "evaluate":
        trainer = Trainer(make(), arguments(tmp_path, bf16=bf16), train_dataset=packs, eval_dataset=packs)
        with pytest.raises(ValueError, match=r"packed document.*PaddedDataset"):
            getattr(trainer, method)()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "mixtral"])
def test_packs_are_taken_for_a_model_that_keeps_them_apart(tmp_path, packs, kind, bf16):
    model = tiny(kind, num_key_value_heads=2, num_hidden_layers=2)
    assert Trainer(model, arguments(tmp_path, bf16=bf16), train_dataset=packs).train().training_loss > 0


def with_block_mask(samples):
    batch = transformers.default_data_collator(samples)
    return {**batch, "attention_mask": gl.block_causal_mask(batch, torch.float32)}


def test_a_model_that_joins_documents_takes_padded_rows_or_a_mask_that_it_follows(tmp_path, texts, packs):
    rows = gl.PaddedDataset(texts, 16, shift_labels=False)
    assert Trainer(tiny("bloom"), arguments(tmp_path), train_dataset=rows).train().training_loss > 0
    model = vision_model()
    expected = Trainer(model, arguments(tmp_path)).evaluate(rows)["eval_loss"]
    assert Trainer(model, arguments(tmp_path), with_block_mask).evaluate(packs)["eval_loss"] == pytest.approx(expected)


def test_trying_the_model_leaves_no_trace(tmp_path, packs):
    def train(trainer_class):
        model, modes = tiny(attention_dropout=0.5), []
        model.model.embed_tokens.register_forward_hook(lambda module, *_: modes.append(module.training))
        args = arguments(tmp_path, gradient_accumulation_steps=2, per_device_train_batch_size=1)
        trainer_class(model, args, train_dataset=packs).train()
        return modes, flat_weights(model).tolist()

    class OnOurBatches(transformers.Trainer):
        def get_train_dataloader(self):
            loader = gl.BatchLoader(packs, local_batch_size=1, shuffle=True, shuffle_seed=self.args.seed)
            return [{key: torch.from_numpy(values) for key, values in batch.items()} for batch in loader]

    assert train(Trainer) == train(OnOurBatches)


def test_a_run_that_was_begun_with_a_flaw_goes_on(tmp_path, packs):
    class Unchecked(Trainer):
        _refuse_flaw = staticmethod(lambda flaw: None)

    args = arguments(tmp_path, max_steps=2, per_device_train_batch_size=1, save_strategy="steps", save_steps=1)
    expected = watch(model := tiny("bloom", vocab_size=1000))
    Unchecked(model, args, train_dataset=packs).train()
    seen = watch(model := tiny("bloom", vocab_size=1000))
    with pytest.warns(UserWarning, match="a new one would be refused"):
        Trainer(model, args, train_dataset=packs).train(str(tmp_path / "run/checkpoint-1"))
    assert [call["input_ids"].tolist() for call in seen] == [expected[1]["input_ids"].tolist()]


def test_packs_are_refused_under_context_parallelism(tmp_path, packs):
    class WithContextPeers(Trainer):
        def get_cp_size(self):
            return 2

    class OnTwo(transformers.TrainingArguments):
        world_size = 2

    def loader(data):
        return WithContextPeers(tiny(), arguments(tmp_path, OnTwo), train_dataset=data).get_train_dataloader()

    for data in packs, packs.map(dict), gl.StatefulDataLoader(packs):
        with pytest.raises(ValueError, match=r"Context parallelism.*PaddedDataset"):
            loader(data)
    assert len(loader(gl.CausalLMDataset(packs.storage, 8, shift_labels=False))) == 1


# Collators


def language_modelling(**options):
    return transformers.DataCollatorForLanguageModeling(letter_tokenizer(pad_token="<|done|>"), mlm=False, **options)


def test_a_collator_that_loses_the_loss_mask_is_refused(tmp_path, answers):
    rows, collator = gl.PaddedDataset(answers, 16, shift_labels=False), language_modelling()
    runs = [
        Trainer(tiny(), arguments(tmp_path), collator, rows).train,
        Trainer(tiny(), arguments(tmp_path, dataloader_num_workers=1), collator, rows).train,
        Trainer(tiny(), arguments(tmp_path), collator, eval_dataset=rows).evaluate,
        Trainer(tiny(), arguments(tmp_path), train_dataset=gl.StatefulDataLoader(rows, collator)).train,
    ]
    for run in runs:
        with pytest.raises(ValueError, match="collator makes labels of its own"):
            run()


def test_a_collator_may_make_labels_that_the_view_allows(tmp_path, answers, texts):
    rows = gl.PaddedDataset(answers, 16, shift_labels=False)
    unlabelled = rows.map(lambda sample: {"input_ids": sample["input_ids"].tolist()})
    for view, collator in (
        (gl.CausalLMDataset(texts, 8, shift_labels=False), language_modelling()),
        (unlabelled, language_modelling()),
        (rows, transformers.DataCollatorForSeq2Seq(letter_tokenizer(pad_token="<|done|>"), pad_to_multiple_of=32)),
    ):
        assert Trainer(tiny(), arguments(tmp_path), collator, view).train().training_loss > 0


def test_the_collator_for_language_modelling_takes_rows_of_any_length(tmp_path, texts):
    rows = gl.PaddedDataset(texts, 16, shift_labels=False)
    losses = [
        Trainer(tiny(), arguments(tmp_path), collator, rows).train().training_loss
        for collator in (language_modelling(), None)
    ]
    assert losses[0] == pytest.approx(losses[1])
    records = [{"prompt": "Q" * length, "completion": "A"} for length in (2, 3)]
    rows = gl.PaddedDataset(built(tmp_path / "data", records, schema="prompt-completion"), 16, shift_labels=False)
    with pytest.raises(ValueError, match="collator makes labels of its own"):
        Trainer(tiny(), arguments(tmp_path), language_modelling(), rows).train()


def test_a_collator_that_counts_positions_anew_is_refused(tmp_path, packs):
    def recounting(samples):
        batch = transformers.default_data_collator(samples)
        return {**batch, "position_ids": torch.arange(16).expand(len(samples), -1)}

    with pytest.raises(ValueError, match="counts them anew"):
        Trainer(tiny(), arguments(tmp_path), recounting).evaluate(packs)


def test_a_collator_that_a_users_loader_would_ignore_is_refused(tmp_path, packs):
    with pytest.raises(ValueError, match="as its collate_fn"):
        Trainer(tiny(), arguments(tmp_path), with_block_mask, gl.StatefulDataLoader(packs)).train()


def test_workers_start_in_the_way_that_is_asked_for(tmp_path, packs, monkeypatch):
    asked, get_context = [], multiprocessing.get_context
    monkeypatch.setattr(multiprocessing, "get_context", lambda name=None: asked.append(name) or get_context("fork"))
    args = arguments(tmp_path, dataloader_num_workers=1, dataloader_multiprocessing_context="spawn")
    Trainer(tiny(), args, with_block_mask, packs).train()
    assert asked == ["spawn"]


# Tokenizers and templates


def test_data_of_another_tokenizer_is_refused(tmp_path, texts):
    backwards = letter_tokenizer(reversed(range(256)))
    for storage in texts, built(tmp_path / "data", TEXTS, tokenizer=letter_tokenizer()):
        view = gl.CausalLMDataset(storage, 8, shift_labels=False)
        trainer = Trainer(tiny(), arguments(tmp_path), train_dataset=view, processing_class=backwards)
        given = Trainer(tiny(), arguments(tmp_path), None, gl.StatefulDataLoader(view), processing_class=backwards)
        for run in trainer.train, given.train, partial(trainer.evaluate, view), partial(trainer.predict, view):
            with pytest.raises(ValueError, match="same ids another meaning"):
                run()
        trainer.check_tokenizer = False
        assert trainer.train().global_step == 1


def test_a_token_that_is_added_after_the_build_is_no_other_tokenizer(tmp_path):
    tokenizer = letter_tokenizer()
    view = gl.CausalLMDataset(built(tmp_path / "data", TEXTS, tokenizer=tokenizer), 8, shift_labels=False)
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    trainer = Trainer(tiny(vocab_size=1024), arguments(tmp_path), train_dataset=view, processing_class=tokenizer)
    assert trainer.train().global_step == 1


def test_a_token_that_is_added_after_the_build_is_refused_if_the_data_spells_it(tmp_path):
    tokenizer = letter_tokenizer()

    def train(name, built_with):
        storage = built(tmp_path / name, [*TEXTS, "<think>wool"], tokenizer=built_with)
        view = gl.PaddedDataset(storage, 16, shift_labels=False)
        return Trainer(tiny(vocab_size=260), arguments(tmp_path), None, view, processing_class=tokenizer).train()

    tokenizer.add_tokens(["<tool>", "<think>"])
    with pytest.raises(ValueError, match=r"spells '<think>'.*tokenizer=tokenizer"):
        train("before", letter_tokenizer())
    assert train("after", tokenizer).global_step == 1


def test_a_classifier_reads_its_class_where_its_tokenizer_ends_a_text(tmp_path):
    records = [{"text": text, "label": len(text) % 2} for text in TEXTS]
    storage = built(tmp_path / "data", records, keep="label", tokenizer=letter_tokenizer())

    def train(pad_token):
        tokenizer = letter_tokenizer(pad_token=pad_token)
        model = tiny(head=transformers.AutoModelForSequenceClassification)
        view = gl.PaddedDataset(
            storage, 16, shift_labels=False, columns={"labels": "label"}, pad_id=tokenizer.pad_token_id
        )
        trainer = Trainer(model, arguments(tmp_path), None, view, processing_class=tokenizer)
        trainer.train()
        return trainer.predict(view).predictions[0], model(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0]

    with pytest.raises(ValueError, match=r"tokenizer.pad_token = '<\|endoftext\|>', and pad_id=256"):
        train("<|done|>")
    learned, served = train("<|endoftext|>")
    assert learned == pytest.approx(served.tolist(), abs=1e-6)


def test_a_model_stops_at_the_end_of_the_turns_that_it_has_learned(tmp_path, packs):
    storage = built(tmp_path / "data", CHATS, chat=True, tokenizer=letter_tokenizer(chat_template=TEMPLATE))
    for view, stops in (gl.PaddedDataset(storage, 200, shift_labels=False), [256, 257]), (packs, 256):
        tokenizer = letter_tokenizer(chat_template=TEMPLATE)
        Trainer(model := tiny(), arguments(tmp_path), None, view, processing_class=tokenizer).train()
        assert model.generation_config.eos_token_id == stops


def test_data_without_a_copy_of_its_tokenizer_is_known_by_the_fingerprint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    view = gl.CausalLMDataset(built(tmp_path / "data", TEXTS, tokenizer=letter_tokenizer()), 8, shift_labels=False)
    shutil.rmtree(tmp_path / "data/build")
    Trainer(tiny(), arguments(tmp_path), processing_class=letter_tokenizer()).evaluate(view)
    with pytest.raises(ValueError, match="same ids another meaning"):
        Trainer(tiny(), arguments(tmp_path), processing_class=letter_tokenizer(reversed(range(256)))).evaluate(view)


def test_without_a_tokenizer_the_models_vocabulary_is_compared(tmp_path, packs):
    for size in 200, 32_000:
        with pytest.raises(ValueError, match=f"257 tokens of 'bytes', and the model has {size:,}"):
            Trainer(tiny(vocab_size=size, eos_token_id=1), arguments(tmp_path), train_dataset=packs).train()
    with pytest.raises(ValueError, match="ends texts with id 383"):
        Trainer(tiny(vocab_size=384, eos_token_id=383), arguments(tmp_path), train_dataset=packs).train()
    assert Trainer(tiny(vocab_size=384), arguments(tmp_path), train_dataset=packs).train().global_step == 1


def test_the_model_is_saved_with_the_template_that_it_has_learned(tmp_path):
    storage = built(tmp_path / "data", CHATS, chat=True, tokenizer=letter_tokenizer())
    view = gl.PaddedDataset(storage, 200, shift_labels=False)
    for name, tokenizer in ("with", letter_tokenizer()), ("without", None):
        Trainer(tiny(), arguments(tmp_path), None, view, processing_class=tokenizer).save_model(tmp_path / name)
        if tokenizer is None:
            letter_tokenizer().save_pretrained(tmp_path / name)
        saved = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        assert saved.apply_chat_template(CHATS[0]["messages"])["input_ids"] == view[0]["input_ids"].tolist()


def test_a_tokenizer_with_another_template_is_refused(tmp_path):
    storage = built(tmp_path / "data", CHATS, chat=True, tokenizer=letter_tokenizer(chat_template=TEMPLATE))
    view = gl.PaddedDataset(storage, 200, shift_labels=False)

    def train(template):
        tokenizer = letter_tokenizer(chat_template=template)
        Trainer(tiny(), arguments(tmp_path), train_dataset=view, processing_class=tokenizer).train()
        return tokenizer.chat_template

    assert train("{# The same. #}" + TEMPLATE) == "{# The same. #}" + TEMPLATE and train(None) == TEMPLATE
    with pytest.raises(ValueError, match="chat_template = None"):
        train(TEMPLATE.replace(": ", "> "))


# Losses of the user's


def test_all_shifted_labels_are_counted(tmp_path, texts):
    counts = []

    def loss(outputs, labels, num_items_in_batch):
        counts.append((int(num_items_in_batch), labels.numel()))
        return outputs.logits.mean()

    view = gl.Subset(gl.CausalLMDataset(texts, 5, shift_labels=True), range(3))
    trainer = Trainer(tiny(), arguments(tmp_path), train_dataset=view, compute_loss_func=loss)
    trainer.train()
    trainer.evaluate(view)
    assert counts == [(15, 15)] * 2


class RewardTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        chosen, rejected = (
            model(inputs[f"{side}_input_ids"], inputs[f"{side}_attention_mask"]).logits
            for side in ("chosen", "rejected")
        )
        loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
        return (loss, {"margins": chosen - rejected}) if return_outputs else loss


def test_a_reward_model_trains_on_pairs(tmp_path):
    records = [{"prompt": f"{number}?", "chosen": "yes", "rejected": "no" * number} for number in range(1, 5)]
    storage = built(tmp_path / "data", records, schema="preference")
    pairs, model = (
        gl.PreferenceDataset(storage, 16),
        tiny(head=transformers.AutoModelForSequenceClassification, num_labels=1),
    )
    trainer = resumable(RewardTrainer)(model, arguments(tmp_path, max_steps=5, learning_rate=0.02), train_dataset=pairs)
    before = trainer.evaluate(pairs)["eval_loss"]
    trainer.train()
    assert trainer.evaluate(pairs)["eval_loss"] < before and (trainer.predict(pairs).predictions > 0).all()
    with pytest.raises(ValueError, match="pad_id=0"):
        trainer.evaluate(gl.PreferenceDataset(storage, 16, pad_id=1))
    with pytest.raises(ValueError, match=r"no loss for pairs.*compute_loss"):
        Trainer(model, arguments(tmp_path), train_dataset=pairs).train()


# Orders


def test_predictions_keep_their_order_under_grouping_by_length(tmp_path, texts):
    rows = gl.PaddedDataset(texts, 16, shift_labels=False)
    labels = Trainer(tiny(), arguments(tmp_path, train_sampling_strategy="group_by_length")).predict(rows).label_ids
    assert [row[row > 0].tolist() for row in labels] == [row["labels"][row["labels"] > 0].tolist() for row in rows]


def test_a_data_seed_that_a_mix_would_ignore_is_refused_in_a_new_run(tmp_path, packs):
    mix = gl.MixedDataset({"all": packs}, {"all": 1}, num_samples=4)
    options = {"max_steps": 2, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 1}
    Trainer(tiny(), arguments(tmp_path, seed=7, **options), train_dataset=mix).train()
    trainer = partial(Trainer, args=arguments(tmp_path, data_seed=7, **options), train_dataset=mix)
    with pytest.raises(ValueError, match="data_seed"):
        trainer(tiny()).train()
    assert trainer(tiny()).train(str(tmp_path / "run/checkpoint-1")).global_step == 2


@pytest.mark.parametrize(
    ("length", "fits"),
    [
        ({"max_steps": -1, "num_train_epochs": 3}, False),
        ({"max_steps": -1, "num_train_epochs": 1.5}, True),
        ({"max_steps": 3}, True),
        ({"max_steps": 4}, False),
    ],
)
def test_max_passes_holds_for_the_whole_run(tmp_path, texts, length, fits):
    rows = gl.PaddedDataset(texts, 16, shift_labels=False)
    mix = gl.MixedDataset({"all": rows}, {"all": 1}, num_samples=8, max_passes=2)
    calls = watch(model := tiny())
    trainer = Trainer(model, arguments(tmp_path, per_device_train_batch_size=4, **length), train_dataset=mix)
    if fits:
        assert trainer.train().global_step == 3
    else:
        with pytest.raises(ValueError, match="max_passes"):
            trainer.train()
        assert not calls


def test_each_run_on_a_users_loader_begins_at_its_start(tmp_path, texts):
    loader = gl.StatefulDataLoader(gl.PaddedDataset(texts, 16, shift_labels=False), shuffle=True)
    expected = [batch["input_ids"].tolist() for batch in islice(loader, 2)]
    calls = watch(model := tiny())
    trainer = Trainer(model, arguments(tmp_path, max_steps=2), train_dataset=loader)
    trainer.train()
    trainer.train()
    assert [call["input_ids"].tolist() for call in calls] == expected * 2


def test_a_run_goes_on_with_the_drop_last_that_it_had(tmp_path, texts):
    rows = gl.PaddedDataset(texts, 16, shift_labels=False)
    args = arguments(tmp_path, max_steps=-1, num_train_epochs=3, save_strategy="steps", save_steps=1)
    Trainer(tiny(), args, train_dataset=gl.StatefulDataLoader(rows, local_batch_size=4, drop_last=True)).train()
    calls = watch(model := tiny())
    trainer = Trainer(model, args, train_dataset=gl.StatefulDataLoader(rows, local_batch_size=4))
    assert trainer.train(str(tmp_path / "run/checkpoint-1")).global_step == trainer.state.max_steps == 3
    assert [len(call["input_ids"]) for call in calls] == [4, 4]
