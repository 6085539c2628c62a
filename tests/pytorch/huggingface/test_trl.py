"""`resumable` on TRL's trainers, against TRL's own way with the same records."""

from functools import partial
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")

import datasets  # noqa: E402
from support import token_storage, torchrun  # noqa: E402
from trainer_support import END_OF_TURN, EOS, QUIET, arguments, built, letter_tokenizer, tiny  # noqa: E402
from trainer_support import TEMPLATE as TURNS  # noqa: E402

import guideloom as gl  # noqa: E402
from guideloom.pytorch import resumable  # noqa: E402

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    {"prompt": "A loom holds", "chosen": " the warp under tension.", "rejected": " water."},
    {"prompt": "The weft is carried across the cloth by", "chosen": " a shuttle.", "rejected": " a train of camels."},
    {"prompt": "Linen is", "chosen": " made of flax.", "rejected": " a metal."},
    {"prompt": "A heddle", "chosen": " lifts one thread of the warp, to open the shed.", "rejected": " sings."},
]
COMPLETIONS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
CHATS = [
    {"messages": [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["chosen"]}]}
    for pair in PAIRS
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
ONE_STEP = {**QUIET, "max_steps": 1, "learning_rate": 0, "optim": "sgd", "gradient_checkpointing": False}


def real_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    model.model.norm.requires_grad_(True)  # The backward pass then ends at once.
    return model


def small_model(vocabulary=258):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocabulary, **sizes, initializer_range=0.5)
    )


@pytest.fixture(scope="module")
def tokenizer():
    return letter_tokenizer()


def losses(trainer):
    return trainer.train().training_loss, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("schema", ["prompt-completion", "messages"])
def test_sft_has_trls_own_loss_both_packed_and_padded(tmp_path, schema):
    is_chat = schema == "messages"
    records, tokenizer = CHATS if is_chat else COMPLETIONS, transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    storage = built(
        tmp_path / "data", records, tokenizer=MODEL, schema=schema, chat_template=TEMPLATE if is_chat else None
    )

    def run(trainer, data, **options):
        args = trl.SFTConfig(tmp_path / "run", **ONE_STEP, **options)
        return losses(trainer(real_model(), args, train_dataset=data, eval_dataset=data, processing_class=tokenizer))

    expected = run(trl.SFTTrainer, datasets.Dataset.from_list(records), assistant_only_loss=is_chat)
    packed = gl.PackedDataset(storage, 48 if is_chat else 32, shift_labels=False)
    assert len(packed) < len(records) and expected[0] > 1
    for view in packed, gl.PaddedDataset(storage, 48, shift_labels=False):
        assert run(resumable(trl.SFTTrainer), view) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("max_length", [32, 10])
def test_dpo_has_trls_own_loss(tmp_path, max_length):
    pairs = built(tmp_path / "data", PAIRS, tokenizer=MODEL, schema="preference")
    view = gl.PreferenceDataset(pairs, max_length, overflow="truncate_all")

    def run(trainer, data):
        model = real_model()
        model.model.norm.weight.data *= 1.5  # A model that equals its reference has the loss log(2) on any data.
        args = trl.DPOConfig(tmp_path / "run", **ONE_STEP, max_length=max_length)
        return losses(trainer(model, args=args, train_dataset=data, eval_dataset=data))

    expected = run(trl.DPOTrainer, datasets.Dataset.from_list(PAIRS))
    assert abs(expected[0] - 0.693) > 0.02
    assert run(resumable(trl.DPOTrainer), view) == pytest.approx(expected, rel=1e-5)


def test_changing_one_document_of_a_pack_leaves_the_others_logits(tmp_path):
    model, states = real_model(), []
    model.model.register_forward_hook(lambda module, args, output: states.append(output.last_hidden_state.detach()))
    for name, first in ("one", [11, 12, 13, 14, 15]), ("other", [21, 22, 23, 24, 25]):
        storage = token_storage(tmp_path / name, [[first, [31, 32, 33, 34], [41, 42]]])
        view, args = gl.PackedDataset(storage, 12, shift_labels=False), trl.SFTConfig(tmp_path / "run", **ONE_STEP)
        losses(resumable(trl.SFTTrainer)(model, args, train_dataset=view, eval_dataset=view))
    trained, evaluated, *changed = (model.lm_head(state)[0] for state in states)
    for before, after in zip((trained, evaluated), changed, strict=True):
        assert torch.equal(before[5:], after[5:]) and not torch.allclose(before[:5], after[:5])


def test_on_two_processes_each_record_comes_once_and_a_resumed_run_ends_with_the_same_weights(tmp_path):
    small_model().save_pretrained(tmp_path / "model")
    letter_tokenizer().save_pretrained(tmp_path / "model")
    pairs = [
        {"prompt": chr(1 + n) + "?", "chosen": "y" * (1 + n % 7), "rejected": "n" * (1 + n % 4)} for n in range(19)
    ]
    built(tmp_path / "pairs", pairs, schema="preference")
    built(
        tmp_path / "sft",
        [{"prompt": each["prompt"], "completion": each["chosen"]} for each in pairs],
        schema="prompt-completion",
    )
    program = Path(__file__).parents[1] / "programs" / "with_trl.py"
    torchrun(2, program, cwd=tmp_path)
    torchrun(1, program, 1, cwd=tmp_path)


class Counting(trl.SFTTrainer):
    def __init__(self, calls, **options):
        super().__init__(**options)
        self.calls = calls

    def compute_loss(self, model, inputs, **options):
        self.calls.append(set(inputs))
        inputs.pop("tokens", None)
        return super().compute_loss(model, inputs, **options)


@pytest.mark.parametrize("skip", [False, True])
def test_a_subclass_gets_fields_and_can_still_evaluate_on_trls_datasets(tmp_path, tokenizer, skip):
    windows = gl.CausalLMDataset(
        token_storage(tmp_path / "data", [[range(9)]]), 4, shift_labels=False, fields={"tokens": "input"}
    )
    theirs, calls = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3], [4, 5]]}), []
    args = trl.SFTConfig(
        tmp_path / "run", **ONE_STEP, dataset_kwargs={"skip_prepare_dataset": skip}, pad_token="<|endoftext|>"
    )
    options = {"model": small_model(), "args": args, "processing_class": tokenizer}
    trainer = resumable(Counting)(calls, train_dataset=windows, eval_dataset={"a": windows, "b": theirs}, **options)
    trainer.train()
    trainer.evaluate()
    plain = {"input_ids", "labels", "attention_mask"}
    assert calls == [{*plain, "tokens"}, {*plain, "tokens"}, plain]


def test_padding_to_a_multiple_changes_only_the_width(tmp_path, tokenizer):
    pairs = built(tmp_path / "pairs", PAIRS, schema="preference")

    def run(are_pairs, multiple):
        model, widths = small_model(), []
        model.model.embed_tokens.register_forward_pre_hook(lambda module, args: widths.append(args[0].shape[1]))
        if are_pairs:
            (reference := small_model()).model.norm.weight.data *= 2
            trainer, config, view = (
                partial(resumable(trl.DPOTrainer), ref_model=reference),
                trl.DPOConfig,
                gl.PreferenceDataset(pairs, 200),
            )
        else:
            trainer, config, view = (
                resumable(trl.SFTTrainer),
                trl.SFTConfig,
                gl.PaddedDataset(pairs, 200, shift_labels=False),
            )
        args = config(tmp_path / "run", **ONE_STEP, pad_to_multiple_of=multiple)
        return losses(
            trainer(model, args=args, train_dataset=view, eval_dataset=view, processing_class=tokenizer)
        ), widths

    for are_pairs in False, True:
        (expected, narrow), (found, wide) = run(are_pairs, None), run(are_pairs, 128)
        assert found == pytest.approx(expected, rel=1e-5) and max(narrow) < 128 and set(wide) == {128}


def test_what_a_view_cannot_follow_is_said(tmp_path, tokenizer):
    pairs = built(tmp_path / "pairs", PAIRS, schema="preference")
    padded, model = gl.PaddedDataset(pairs, 200, shift_labels=False), small_model()

    def sft(view=padded, processing_class=tokenizer, **options):
        args = trl.SFTConfig(tmp_path / "run", **ONE_STEP, **options)
        return resumable(trl.SFTTrainer)(model, args, train_dataset=view, processing_class=processing_class)

    def dpo(view, **options):
        args = trl.DPOConfig(tmp_path / "run", **ONE_STEP, **options)
        return resumable(trl.DPOTrainer)(model, small_model(), args, train_dataset=view, processing_class=tokenizer)

    refused = dict.fromkeys(["packing", "padding_free", "assistant_only_loss"], True)
    for name, value in (refused | {"completion_only_loss": False, "truncation_mode": "keep_end"}).items():
        with pytest.raises(ValueError, match=f"{name} does not go with"):
            sft(**{name: value})
    with pytest.raises(ValueError, match="precompute_ref_log_probs does not go with"):
        dpo(gl.PreferenceDataset(pairs, 200), precompute_ref_log_probs=True)
    with pytest.warns(UserWarning, match="max_length=100 has no effect"):
        sft(max_length=100)
    with pytest.raises(ValueError, match="257 tokens of 'bytes'"):
        sft(processing_class=transformers.ByT5Tokenizer()).get_train_dataloader()
    with pytest.raises(ValueError, match="shift_labels=False"):
        sft(gl.PaddedDataset(pairs, 200, shift_labels=True)).train()
    with pytest.raises(ValueError, match="Use PaddedDataset"):
        sft(gl.PreferenceDataset(pairs, 200)).train()
    with pytest.raises(ValueError, match="Use PreferenceDataset"):
        dpo(padded).train()
    with pytest.raises(TypeError, match="must be a view"):
        sft(datasets.Dataset.from_list(COMPLETIONS))
    with pytest.raises(TypeError, match="is neither"):
        resumable(trl.RewardTrainer)


def sft_on(folder, view, template=TURNS, **options):
    args, tokenizer = arguments(folder, trl.SFTConfig, **options), letter_tokenizer(chat_template=template)
    return resumable(trl.SFTTrainer)(tiny(), args, train_dataset=view, processing_class=tokenizer)


def test_a_model_that_is_tuned_on_conversations_stops_at_the_end_of_a_turn(tmp_path):
    chats = built(tmp_path / "chats", CHATS, chat=True, tokenizer=letter_tokenizer(chat_template=TURNS))
    view = gl.PaddedDataset(chats, 200, shift_labels=False)
    without_template = token_storage(tmp_path / "tokens", [[view[0]["input_ids"]]])
    texts = built(tmp_path / "texts", COMPLETIONS, schema="prompt-completion")
    for trainer, stops in (
        (sft_on(tmp_path, view), [EOS, END_OF_TURN]),
        (sft_on(tmp_path, gl.StatefulDataLoader(view), template=None), [EOS, END_OF_TURN]),
        (sft_on(tmp_path, view, eos_token="<|done|>"), [END_OF_TURN, EOS]),
        (sft_on(tmp_path, gl.PaddedDataset(without_template, 200, shift_labels=False)), [EOS, END_OF_TURN]),
        (sft_on(tmp_path, gl.PaddedDataset(texts, 200, shift_labels=False)), EOS),
    ):
        assert trainer.model.generation_config.eos_token_id == stops


def test_an_end_or_a_length_that_the_view_does_not_have_is_named(tmp_path, recwarn):
    view = gl.PaddedDataset(built(tmp_path / "data", COMPLETIONS, schema="prompt-completion"), 2000, shift_labels=False)
    sft_on(tmp_path, view, eos_token="<|endoftext|>")
    assert not [each for each in recwarn if "max_length" in str(each.message)]
    with pytest.raises(ValueError, match=r"eos_token.*--eos-token"):
        sft_on(tmp_path, view, eos_token="<|done|>")
    with pytest.warns(UserWarning, match="max_length=1024 has no effect"):
        sft_on(tmp_path, view, max_length=1024)


def test_dpo_evaluates_when_it_is_grouped_by_length(tmp_path, tokenizer):
    view = gl.PreferenceDataset(built(tmp_path / "data", PAIRS, schema="preference"), 200)

    def loss(strategy):
        args = arguments(tmp_path, trl.DPOConfig, train_sampling_strategy=strategy)
        data = {"train_dataset": view, "eval_dataset": view, "processing_class": tokenizer}
        return resumable(trl.DPOTrainer)(tiny(), small_model(), args, **data).evaluate()["eval_loss"]

    assert loss("group_by_length") == loss("random")


def test_sft_refuses_packs_for_a_model_that_joins_their_documents(tmp_path, tokenizer):
    packs = gl.PackedDataset(built(tmp_path / "data", ["warp", "weft"]), 16, shift_labels=False)
    args = arguments(tmp_path, trl.SFTConfig, bf16=True, gradient_checkpointing=True)
    with pytest.raises(ValueError, match="does not keep packed documents apart"):
        resumable(trl.SFTTrainer)(tiny("bloom"), args, train_dataset=packs, processing_class=tokenizer).train()
