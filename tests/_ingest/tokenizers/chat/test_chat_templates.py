"""Every template that TRL ships, with transformers' rendering and TRL's marked templates as the oracles."""

import json
import re
from collections import Counter
from datetime import datetime
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

import pytest
from corpus_support import column, origins
from support import ROOT

from guideloom.corpus import build

pytestmark = pytest.mark.slow

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
if (TRL := find_spec("trl")) is None:
    pytest.skip("trl is not installed", allow_module_level=True)

TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(TRL.origin).parent.rglob("*.jinja"))}
EOS = "<eos>"

# Where our mask differs from TRL's by more than whitespace: the templates, and the text on which they may differ.
DIFFERENCES = {
    "Its own tags cover the heading": (r"laguna|muse_spark", r"(?s)<assistant>.*think>\n?|<\|start\|>assistant"),
    "A tag that opens or closes reasoning": (r"deepseekv4|nemotron_3|gemma4", r"</?think>|<\|channel>thought"),
    "An end-of-text after the turn's end": (r"phi", EOS),
    "A heading after a tool's result": (r"diffusion_gemma", r"<\|turn>model"),
}
# These put reasoning outside their own tags, unless thinking is turned on.
UNLEARNED_REASONING = r"laguna(_v[0-9])?_training|qwen3_5_nothink_training"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*cities):
    functions = [{"name": "forecast", "arguments": {"city": city, "days": 3}} for city in cities]
    made = [{"id": f"request0{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return said("assistant", "", tool_calls=made)


def result(content, number=0):
    return said("tool", content, name="forecast", tool_call_id=f"request0{number}")


PARAMETERS = {"city": {"type": "string", "description": "Its name"}, "days": {"type": "integer", "description": "Span"}}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tells weather", "parameters": SCHEMA}}]
FIRST = [said("user", "Which dye is blue?"), said("assistant", "Woad gives that.")]
SECOND = [said("user", "And a red one?"), said("assistant", "Madder root, boiled.")]
ASK, TELL = said("user", "Can wool dry outside?"), said("assistant", "Hang it out today.")
CONVERSATIONS = {
    "plain": {"messages": FIRST},
    "multi-turn": {"messages": FIRST + SECOND},
    "system": {"messages": [said("system", "Speak as a dyer."), *FIRST, *SECOND]},
    "tool call": {"messages": [ASK, calls("Ghent"), result("Sunny spells"), TELL, *SECOND], "tools": TOOLS},
    "parallel calls": {
        "messages": [ASK, calls("Ghent", "Leeds"), result("Sunny spells"), result("Light wind", 1), TELL],
        "tools": TOOLS,
    },
    "calls without a list of tools": {
        "messages": [ASK, calls("Ghent", "Leeds"), result("Sunny spells"), result("Light wind", 1), TELL]
    },
    "reasoning": {
        "messages": [
            FIRST[0],
            FIRST[1] | {"reasoning_content": "Indigo or its kin."},
            SECOND[0],
            SECOND[1] | {"reasoning_content": "Insects cost more."},
        ]
    },
    "reasoning in the content": {
        "messages": [
            FIRST[0],
            said("assistant", "<think>\nIndigo or its kin.\n</think>\n\nWoad gives that."),
            SECOND[0],
            said("assistant", "<think>\nInsects cost more.\n</think>\n\nMadder root, boiled."),
        ]
    },
}


def texts_of(record, roles):
    """The texts that must come out. Reasoning need not, except that of the last answer when it has its own key."""
    messages = [message for message in record["messages"] if message["role"] in roles]
    texts = [message["content"].rpartition("\n")[2] for message in messages]
    texts += [call["function"]["arguments"]["city"] for m in messages for call in m.get("tool_calls", ())]
    return [text for text in (*texts, messages[-1].get("reasoning_content")) if text]


def tokenizer_for(template):
    """One token for each byte, and a special one for each marker in the template. Reasoning's tags stay text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    markers = re.findall(
        r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>|</assistant>", template
    )
    backend.add_special_tokens(sorted(set(markers)))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token=EOS)


def forms(messages):
    """Templates differ in how they want the same messages."""
    for parts, as_text, thinking_part in product((False, True), repeat=3):
        changed = json.loads(json.dumps(messages))
        for message in changed:
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
                if thinking_part and "reasoning_content" in message:
                    message["content"].insert(0, {"type": "thinking", "thinking": message.pop("reasoning_content")})
        yield changed
        yield [{key: value for key, value in message.items() if value != ""} for message in changed]


def by_transformers(tokenizer, template, record):
    """Return the text and TRL's mask of its tokens, if the template shows all of the record in some form."""
    needed = texts_of(record, ("system", "user", "assistant", "tool")) + ["Tells weather"] * ("tools" in record)
    for messages in {json.dumps(form): form for form in forms(record["messages"])}.values():  # Many are the same.
        options = {"tools": record.get("tools"), "chat_template": template}
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            continue
        if all(piece in text for piece in needed) and not re.search(r"""['"]type['"]: ['"](text|thinking)""", text):
            if "endgeneration" not in template:
                return text, None
            encoded = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
            return text, parts_of(tokenizer, encoded["input_ids"], encoded["assistant_masks"])
    return None, None


def parts_of(tokenizer, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), lambda row: row[1])
    return [(on, tokenizer.decode([id for id, _ in run])) for on, run in runs]


def differences(ours, theirs):
    """The stretches of text that only one of two masks covers."""
    text = "".join(part for _, part in theirs)
    masks = ([on for on, part in parts for _ in part] for parts in (ours, theirs))
    runs = groupby(zip(text, *masks, strict=False), lambda row: row[1] - row[2])
    return ["".join(row[0] for row in run) for differs, run in runs if differs]


def check(name, folder, counts):
    template, marked = TEMPLATES[name], TEMPLATES.get(f"{name}_training", TEMPLATES[name])
    tokenizer = tokenizer_for(template + marked)
    records = [record | {"id": kind} for kind, record in CONVERSATIONS.items()]
    options = {"chat_template": template, "ignore": "reasoning", "on_error": "skip", "workers": 1}
    summary = build(records, folder, tokenizer=tokenizer, chat=True, **options)
    stored = zip(origins(folder), column(folder), column(folder, "loss_mask"), strict=True)
    built = {origin[2]: parts_of(tokenizer, ids, mask) for origin, ids, mask in stored}
    assert all("the chat template" in bad.reason for bad in summary.bad_records)
    for kind, record in CONVERSATIONS.items():
        where = f"{name}, {kind}"
        text, theirs = by_transformers(tokenizer, template, record)
        if kind in built:
            learned = [part for on, part in built[kind] if on]
            answers = texts_of(record, ["assistant"])
            if kind == "reasoning" and (text is None or re.fullmatch(UNLEARNED_REASONING, name)):
                assert summary.dropped_reasoning or text, where
                answers.pop()
            assert all(any(answer in part for part in learned) for answer in answers), where
            assert not any(other in "".join(learned) for other in texts_of(record, ["system", "user", "tool"])), where
            endings = tuple(tokenizer.get_added_vocab())
            assert all(part.rstrip().endswith(endings) for part in learned), where
        if text is None:
            counts["Built all the same" if kind in built else "Refused"] += 1
            continue
        assert kind in built, f"{where}: {summary.bad_records}"
        assert "".join(part for _, part in built[kind]) in (text, text + EOS), where
        counts["Built, with the same text"] += 1
        same_text, theirs = (text, theirs) if marked == template else by_transformers(tokenizer, marked, record)
        if theirs and same_text == text:
            counts[kind_of_difference(name, differences(built[kind], theirs))] += 1


def kind_of_difference(name, stretches):
    if not (visible := [stretch.strip() for stretch in stretches if stretch.strip()]):
        return "Only whitespace" if stretches else "None"
    for reason, (names, pattern) in DIFFERENCES.items():
        if re.match(names, name) and all(re.fullmatch(pattern, stretch) for stretch in visible):
            return reason
    raise AssertionError(f"{name}: our mask and TRL's differ on {visible}")


def test_every_template_and_the_counts_in_the_manual(tmp_path, monkeypatch):
    class NewYear(datetime):
        @classmethod
        def now(cls):
            return cls(2025, 1, 1)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", NewYear)
    counts = Counter()
    for name in TEMPLATES:
        check(name, tmp_path / name, counts)
    manual = (ROOT / "docs" / "chat.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \| ([0-9,]+) \|", manual, re.MULTILINE)
    assert {label: int(count.replace(",", "")) for label, count in rows} == counts, str(counts)
    assert f"{len(TEMPLATES)} templates" in manual
