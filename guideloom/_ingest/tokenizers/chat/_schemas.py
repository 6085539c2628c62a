"""The shapes in which fine-tuning data is published, each read as messages or as a prompt and its completion."""

import re
import unicodedata
from collections.abc import Collection
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeAlias

from guideloom._ingest.tokenizers.chat._messages import Message, Unsupported, as_list, checked, from_json
from guideloom.errors import RecordError

SchemaName: TypeAlias = Literal["messages", "sharegpt", "alpaca", "prompt-completion", "preference"]

_PROMPT_KEYS = ("prompt", "messages", "conversations", "question", "instruction", "input")  # Of a preference pair.
_ANSWER_KEYS = ("output", "completion", "chosen", "rejected")
_SHARED_KEYS = ("system", "tools", "chat_template_kwargs")

# The keys that each schema reads. Every record has the first key, or a key that the user names in its place.
# "chosen" and "rejected" also tell pairs apart from two schemas whose first key they share.
KEYS: dict[SchemaName, tuple[str, ...]] = {
    "messages": ("messages", *_SHARED_KEYS),
    "sharegpt": ("conversations", *_SHARED_KEYS),
    "alpaca": ("instruction", "input", "output", "history", "chosen", "rejected", *_SHARED_KEYS),
    "prompt-completion": ("prompt", "completion", "label", "chosen", "rejected", *_SHARED_KEYS),
    "preference": ("chosen", "rejected", *_PROMPT_KEYS, "history", *_SHARED_KEYS),
}

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}

# Each of these matches a text up to the last place where it can be cut.
_UP_TO_UNSPACED = re.compile(  # Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese have no spaces between words.
    r".*[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]",
    re.DOTALL,
)
_UP_TO_PUNCTUATION = re.compile(r".*\W", re.DOTALL)


class Conversation(NamedTuple):
    messages: list[Message]
    prompt_length: int = 0  # Answers among this many messages are not learned.


class Completion(NamedTuple):
    """Two texts that are joined without a template."""

    prompt: str
    completion: str


def schema_hint(keys: Collection[Any], given: str | None = None) -> str:
    """Return, for an error, the option for the schema that these keys suggest. It is "" if that is `given`."""
    needs = {
        "preference": ("chosen", "rejected"),
        "messages": ("messages",),
        "sharegpt": ("conversations",),
        "alpaca": ("instruction", "output"),
        "prompt-completion": ("prompt", "completion"),
    }
    schema = next((name for name, needed in needs.items() if all(key in keys for key in needed)), given)
    if schema == given:
        return ""
    return "--chat, or --schema messages" if schema == "messages" else f"--schema {schema}"


def read_sequences(
    schema: SchemaName, key: str, value: Any, record: dict[str, Any], templated: bool
) -> list[Conversation | Completion]:
    """Return a record's one sequence or, for a preference pair, its chosen and its rejected sequence.

    `key` is the record's name for the schema's first key, and `value` is what it holds. With `templated`, two plain
    texts become messages.
    """
    if schema == "messages":
        return [_conversation(record, as_list(value, "the messages"))]
    if schema == "sharegpt":
        turns = as_list(value, "the conversations")
        if turns and isinstance(turns[0], dict) and "role" in turns[0] and "from" not in turns[0]:
            raise RecordError(f"its messages have a 'role' and no 'from' (give --schema messages --text-field {key})")
        return [_conversation(record, list(map(_from_sharegpt, turns)))]
    if schema == "alpaca":
        prompt = _instruction(value, record)
        return [_conversation(record, [*prompt, *_answer(_text(record, "output", schema))])]
    if schema == "prompt-completion":
        return [_completed(record, value, _needed(record, "completion", schema), templated)]
    answers = [_needed(record, side, schema) for side in ("chosen", "rejected")]
    if key == "chosen":
        key, value = next(((name, record[name]) for name in _PROMPT_KEYS if record.get(name)), (key, None))
    if key == "instruction":
        value = _instruction(value, record)
    elif from_json(record.get("history")):
        raise RecordError("its 'history' is read only beside an 'instruction' (put it into the prompt, as messages)")
    prompt, answers = _pair(value, answers, templated)
    return [_completed(record, prompt, answer, templated) for answer in answers]


def prompt_alone(finding: str) -> Unsupported:
    """Make the error for a record that has no answer."""
    return Unsupported(f"{finding}, so nothing would be learned: a prompt without an answer is not supported")


def _needed(record: dict[str, Any], key: str, schema: SchemaName) -> Any:
    if record.get(key) is None:
        hint = schema_hint(record, schema)
        if not hint and not any(record.get(name) for name in _ANSWER_KEYS):
            raise prompt_alone(f"it has no {key!r} (if its answer is under another key, rename that)")
        raise RecordError(f"it has no {key!r}, which the schema {schema!r} needs" + (hint and f" (give {hint})"))
    return record[key]


def _text(record: dict[str, Any], key: str, schema: SchemaName) -> str:
    if not isinstance(text := _needed(record, key, schema), str):
        raise RecordError(f"its {key!r} must be text, not {type(text).__name__}")
    return text


def _conversation(record: dict[str, Any], messages: list[Any], prompt_length: int = 0) -> Conversation:
    """Check the messages, and put the record's `system` before them unless they already begin with it."""
    result = checked(messages)
    if system := record.get("system"):
        (first,) = checked([{"role": "system", "content": system}])
        if not result or (result[0]["role"], result[0].get("content")) != ("system", first["content"]):
            return Conversation([first, *result], prompt_length + 1)
    return Conversation(result, prompt_length)


def _from_sharegpt(turn: Any) -> Any:
    if not isinstance(turn, dict) or not isinstance(turn.get("from"), str) or "value" not in turn:
        found = f"the keys {list(turn)[:20]}" if isinstance(turn, dict) else f"the type {type(turn).__name__}"
        raise RecordError(f"each message needs a speaker under 'from' and a 'value', but one has {found}")
    speaker = turn["from"].lower()
    if speaker not in _SHAREGPT_ROLES:
        raise RecordError(f"a message is from {turn['from']!r:.40}, and the known speakers are {list(_SHAREGPT_ROLES)}")
    message = {key: value for key, value in turn.items() if key not in ("from", "value")}
    message["role"] = _SHAREGPT_ROLES[speaker]
    if speaker != "function_call":
        return message | {"content": turn["value"]}
    calls = from_json(turn["value"])
    calls = calls if isinstance(calls, list) else [calls]
    return message | {"tool_calls": [{"type": "function", "function": call} for call in calls]}


def _instruction(instruction: Any, record: dict[str, Any]) -> list[Message]:
    """Return the messages up to the answer in a record of Alpaca's kind."""
    texts = [text for text in (instruction, record.get("input")) if text not in (None, "")]
    if not all(isinstance(text, str) for text in texts):
        raise RecordError("its 'instruction' and its 'input' must be text")
    messages = []
    for exchange in as_list(record.get("history") or [], "its 'history'"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RecordError("its 'history' must be a list of pairs, each a question and its answer")
        messages += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    return [*messages, {"role": "user", "content": "\n\n".join(texts)}]


def _messages(value: Any, role: str) -> list[Any]:
    """Return a text, a message or a list of messages as a list of messages. ShareGPT's turns are converted."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    items = [value] if isinstance(value, dict) else as_list(value, "a prompt or answer that is not text")
    return [_from_sharegpt(item) if isinstance(item, dict) and item.get("from") else item for item in items]


def _answer(value: Any) -> list[Any]:
    return _messages(value, "assistant")


def _completed(record: dict[str, Any], prompt: Any, answer: Any, templated: bool) -> Conversation | Completion:
    """Join a prompt and an answer: as two plain texts if they are that and not `templated`, and else as messages."""
    prompt, answer = _unpacked(prompt), _unpacked(answer)
    if isinstance(prompt, str) and isinstance(answer, str) and not templated:
        if unused := [key for key in _SHARED_KEYS if record.get(key)]:
            raise RecordError(
                f"its {unused[0]!r} needs a chat template, and two texts are joined without one (give --chat)"
            )
        return Completion(prompt, answer)
    before = _messages(prompt, "user")
    return _conversation(record, [*before, *_answer(answer)], len(before))


def _unpacked(value: Any) -> Any:
    """Read messages that a table stores as JSON. Text that is other JSON stays text."""
    parsed = from_json(value)
    items = parsed if isinstance(parsed, list) else [parsed]
    return parsed if items and all(map(_is_message, items)) else value


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if str(item.get("from")).lower() in _SHAREGPT_ROLES and "value" in item:
        return True
    return item.get("role") in _ROLES and ("content" in item or "tool_calls" in item)


def _whole_prompt(given: Any, shared: list[Message]) -> list[Message]:
    """Join a pair's prompt and the messages with which both answers begin, which usually repeat the prompt."""
    if isinstance(given, str) and not any(given.strip() in message.get("content", "") for message in shared):
        raise RecordError("its prompt is not among the messages with which 'chosen' and 'rejected' begin")
    before = checked(_messages(given, "user")) if given and not isinstance(given, str) else []
    if before in (shared[: len(before)], shared[-len(before) :]):
        return shared
    return before if before[-len(shared) :] == shared else before + shared


def _without_answer(prompt: Any, chosen: Any) -> Any:
    """Cut the chosen answer off a prompt that is the whole conversation, as a copy for supervised training is."""
    if not isinstance(prompt, list):
        return prompt
    messages, answer = checked(_messages(prompt, "user")), checked(_answer(chosen))
    return messages[: -len(answer)] if messages[-len(answer) :] == answer else prompt


def _shared_text(chosen: str, rejected: str) -> str:
    """Return the prompt with which two texts begin. No word is cut in two, and each text keeps an answer."""
    alike = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False)))
    end = max(0, alike.rfind(" "), alike.rfind("\n"))
    last_word = alike[end : min(len(chosen), len(rejected)) - 1]
    found = _UP_TO_UNSPACED.match(last_word) or (None if end else _UP_TO_PUNCTUATION.match(last_word))
    if found:
        end += found.end()
        while end and any(unicodedata.category(text[end]).startswith("M") for text in (chosen, rejected)):
            end -= 1  # A vowel sign or an accent stays with its letter.
    return alike[:end].rstrip()


def _pair(prompt: Any, answers: list[Any], templated: bool) -> tuple[Any, list[Any]]:
    """Return a pair's prompt and its two answers. A prompt that the answers begin with is cut off them."""
    answers = list(map(_unpacked, answers))
    prompt = _without_answer(_unpacked(prompt), answers[0])
    if all(isinstance(answer, str) for answer in answers):
        if prompt:
            return prompt, answers
        shared = _shared_text(*answers)
        if shared and templated:
            raise RecordError(
                "it has no prompt, and two texts do not show where the user's message ends (name the prompt with "
                "--text-field, or build without --chat, --chat-template and --template-kwargs)"
            )
        if shared:
            return shared, [answer[len(shared) :] for answer in answers]
    else:
        chosen, rejected = (checked(_answer(answer)) for answer in answers)
        if prompt and all(side and side[0]["role"] == "assistant" for side in (chosen, rejected)):
            return prompt, [chosen, rejected]
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        count = next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(chosen), len(rejected)) - 1)
        if count > 0:
            return _whole_prompt(prompt, chosen[:count]), [chosen[count:], rejected[count:]]
    raise RecordError(
        "it has no prompt, and 'chosen' and 'rejected' do not begin alike (name the prompt with --text-field)"
    )
