"""A model that is trained on a chat build ends its answers by itself."""

import pytest
from chat_support import TEMPLATE, answer, save_tokenizer, user

from guideloom import PackedDataset, open_storage
from guideloom.corpus import build

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROLES_END_TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
ANSWERS = {"a": "woad.", "b": "madder", "c": "weld!"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "specials", "stops", "ending"),
    [
        (TEMPLATE, ["<b>", "<e>"], ["<e>"], ""),
        (ROLES_END_TURNS, ["<user>", "<assistant>"], ["<user>", "<|endoftext|>"], ""),
        (TEMPLATE, [], ["<|endoftext|>"], "<e>"),
    ],
    ids=["an end of turn", "the next role", "no special tokens"],
)
def test_a_fine_tuned_model_stops(tmp_path, template, specials, stops, ending):
    folder = save_tokenizer(tmp_path / "tokenizer", specials, chat_template=template)
    conversations = [[user(question), answer(text)] for question, text in ANSWERS.items()]
    build(iter(conversations), tmp_path / "data", tokenizer=folder, chat=True)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    longest = max(len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in conversations)
    packs = PackedDataset(open_storage(tmp_path / "data"), longest + 1, shift_labels=False)
    batch = {
        key: torch.stack([torch.tensor(packs[n][key]).long() for n in range(3)]) for key in ("input_ids", "labels")
    }

    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 96, "bos_token_id": None, "eos_token_id": None}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)).eval()
    stop_ids = tokenizer.convert_tokens_to_ids(stops)

    def reply(question):
        prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=30, do_sample=False, eos_token_id=stop_ids, pad_token_id=0)
        *written, last = ids[0, prompt["input_ids"].shape[1] :].tolist()
        return tokenizer.decode(written), last in stop_ids

    assert not any(reply(question)[1] for question in ANSWERS)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    assert [reply(question) for question in ANSWERS] == [(text + ending, True) for text in ANSWERS.values()]
