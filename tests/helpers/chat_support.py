"""What the tests of conversations share."""

import json
from itertools import groupby

from corpus_support import column
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from guideloom.corpus import build

END = "<|endoftext|>"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
PROMPT = "{{ '<b>assistant:' if add_generation_prompt }}"
TEMPLATE = "{% for m in messages %}<b>{{ m.role }}:{{ m.content }}" + CALLS + "<e>{% endfor %}" + PROMPT
WITH_TOOLS = "{{ tools | tojson if tools }}" + TEMPLATE


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, content=None):
    return answer(content, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def save_tokenizer(folder, specials=("<b>", "<e>"), **config):
    """Save one with a token for each byte, and these special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END, *specials])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, **config}))
    return folder


def marked(path, field="loss_mask"):
    """Spell each record out, with the parts where a field is 1 in brackets."""
    copy = (path.parent if path.name == "validation" else path) / "build" / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(copy)) if copy.exists() else None

    def spelled(ids):
        if tokenizer:
            return tokenizer.decode(ids, skip_special_tokens=False)
        return b"".join(END.encode() if id == 256 else bytes([id]) for id in ids).decode()

    found = []
    for ids, mask in zip(column(path), column(path, field), strict=True):
        runs = groupby(zip(ids, mask, strict=True), lambda row: row[1])
        found.append("".join(("«{}»" if on else "{}").format(spelled([id for id, _ in run])) for on, run in runs))
    return found


def built(folder, record, template=TEMPLATE, specials=("<b>", "<e>"), **options):
    """Build one record, or a file, and spell the first record out without the end-of-text that is not learned."""
    options = {"tokenizer": save_tokenizer(folder / "tokenizer", specials), "chat_template": template} | options
    inputs = iter([record]) if isinstance(record, dict | list) else record
    build(
        inputs, folder / "out", overwrite=True, workers=1, **({} if "schema" in options else {"chat": True}), **options
    )
    return marked(folder / "out")[0].removesuffix(END)
