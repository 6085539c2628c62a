"""Checking messages into one standard form, and converting them to the form that a template reads."""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

from guideloom.errors import RecordError

# A checked message has a "role", and text as its "content" unless it calls tools. It may have text as its
# "reasoning_content", and "tool_calls". Other keys are the template's business.
Message: TypeAlias = dict[str, Any]

MAX_MESSAGES = 4096  # Some templates look through all messages for each message.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SWITCHES = ("weight", "train", "training", "loss")  # The keys by which a message can be left unlearned.
_MEDIA_PART = re.compile(r"(input_|output_)?(image|video|audio|file|document)(_url)?")


class Unsupported(RecordError):
    """A record that has no mistake in it, but is of a kind that cannot be built."""


class MessageForm(NamedTuple):
    """How a template wants its messages. The defaults suit most templates."""

    parts: bool = False  # Content is a list of typed parts.
    reasoning_part: bool = False  # Reasoning is such a part too.
    arguments_as_text: bool = False
    no_content: Literal["as given", "empty", "null"] = "as given"  # Beside tool calls.


def from_json(value: Any) -> Any:
    """Read a value that was stored as JSON text, as tables store nested data. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_list(value: Any, what: str) -> list[Any]:
    """Return a list that may be stored as JSON text, as may its items. `what` names it in the error."""
    items = from_json(value)
    if not isinstance(items, list):
        broken = isinstance(items, str) and items.lstrip().startswith("[")
        raise RecordError(
            f"{what} must be a list, not {'text that is no valid JSON' if broken else type(items).__name__}"
        )
    return [item if type(item) is dict else from_json(item) for item in items]


def checked(messages: list[Any]) -> list[Message]:
    """Return messages in the standard form of `Message`, or raise for the first message that does not fit it."""
    if len(messages) > MAX_MESSAGES:
        raise RecordError(f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    return [_checked(message, number) for number, message in enumerate(messages, 1)]


def _checked(given: Any, number: int) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        found = f"the keys {list(given)[:20]}" if isinstance(given, dict) else f"the type {type(given).__name__}"
        hint = " (give --schema sharegpt)" if isinstance(given, dict) and "from" in given else ""
        raise RecordError(f"message {number} needs a 'role' and a 'content', but has {found}{hint}")
    if len(given) == 2 and type(given.get("content")) is str:
        return given
    message = {key: value for key, value in given.items() if value is not None}
    older_call = message.pop("function_call", None)
    if calls := message.pop("tool_calls", None) or (older_call and [{"type": "function", "function": older_call}]):
        calls = as_list(calls, f"the tool calls of message {number}")
        message |= {"tool_calls": [_checked_call(call, number) for call in calls]} if calls else {}
    thoughts = [text for key in _REASONING_KEYS if (text := message.pop(key, ""))][:1]
    if isinstance(parts := message.get("content"), list):
        texts: list[Any] = []
        for part in map(from_json, parts):
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in _REASONING_KEYS:
                thoughts.append(part.get("text") or part.get(kind) or "")
            elif medium := _medium(part):
                raise Unsupported(
                    f"message {number} has a part of the type {medium!r}, and images, video, sound and files are not "
                    "supported"
                )
            else:
                texts.append(part.get("text") if isinstance(part, dict) else None)
        message["content"] = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(message.get("content", "" if "tool_calls" in message else None), str):
        raise RecordError(f"the content of message {number} is not text")
    if not all(isinstance(text, str) for text in thoughts):
        raise RecordError(f"the reasoning of message {number} is not text")
    if thoughts:
        message["reasoning_content"] = "".join(dict.fromkeys(thoughts))
    return message


def _medium(part: Any) -> str | None:
    """Name what a part of a message holds, if that is not text. Some parts have no "type", but a telling key."""
    if not isinstance(part, dict):
        return None
    names = [part["type"]] if part.get("type") else [key for key, value in part.items() if value]
    return next((name for name in map(str, names) if _MEDIA_PART.fullmatch(name)), None)


def _checked_call(call: Any, number: int) -> dict[str, Any]:
    function = from_json(function_of(call))
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise RecordError(f"a tool call in message {number} has no 'name'")
    if isinstance(arguments := function.get("arguments"), str):
        function = {**function, "arguments": from_json(arguments) if arguments.strip() else {}}
    return with_function(call, function)


def function_of(call: Any) -> Any:
    """Return the dict that has a tool call's name, or a tool's. It may be nested under "function", or not."""
    return call.get("function") or call if isinstance(call, dict) else call


def with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call, or a tool, with the dict that `function_of` finds replaced."""
    return {**call, "function": function} if call.get("function") else function


def is_learned(message: Message, number: int) -> bool:
    """Say whether a message is an answer that none of its keys turns off. `number` is for the error."""
    if message["role"] != "assistant":
        return False
    learned = True
    for key in _SWITCHES:
        if (switch := message.get(key, 1)) not in (0, 1):
            raise RecordError(f"the {key!r} of message {number} must be 0, 1, true or false, not {switch!r:.40}")
        learned &= bool(switch)
    return learned


def is_empty(messages: list[Message], at: int) -> bool:
    """Say whether an answer says nothing. Reasoning alone is no answer, unless the assistant goes on after it."""
    message = messages[at]
    if "tool_calls" in message or message["content"].strip():
        return False
    goes_on = at + 1 < len(messages) and messages[at + 1]["role"] == "assistant"
    return not (goes_on and "reasoning_content" in message)


def in_form(message: Message, form: MessageForm) -> Message:
    """Convert a checked message to the form that a template reads."""
    if len(message) == 2 and "content" in message and not form.parts:
        return message
    message = dict(message)
    if "tool_calls" in message:
        if form.arguments_as_text:
            message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        if not message.get("content") and form.no_content != "as given":
            message["content"] = "" if form.no_content == "empty" else None
    reasoning = message.get("reasoning_content")
    if (form.parts or (reasoning and form.reasoning_part)) and message.get("content") is not None:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if reasoning and form.reasoning_part:
        del message["reasoning_content"]
        message["content"] = [{"type": "thinking", "thinking": reasoning}, *(message.get("content") or ())]
    elif reasoning:
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)
    return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return with_function(call, {**function, "arguments": text})
