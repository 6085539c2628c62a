"""Finding where each text of a conversation lies in the template's output.

The conversation is rendered a second time, with a numbered mark in each text. If the two outputs differ only by the
marks, the marks show where the texts went. A missing mark shows a text that the template left out.
"""

import json
import re
from typing import Any, Literal, NamedTuple, TypeAlias

from guideloom._ingest.tokenizers.chat._messages import Message, MessageForm, function_of, in_form, with_function
from guideloom._ingest.tokenizers.chat._template import render
from guideloom.errors import RecordError

TextKind: TypeAlias = Literal["content", "reasoning", "tool call", "arguments", "tools"]
Span: TypeAlias = tuple[int, int]

_UP_TO_LAST_WORD = re.compile(r".*\s", re.DOTALL)


class MarkedText(NamedTuple):
    """A text that was marked: what stands `before` and `after` its mark, without the whitespace around the text."""

    message: int  # -1 for the list of tools.
    kind: TextKind
    before: str
    after: str


class TextPlace(NamedTuple):
    """Where a text lies in the output. If the template changed the text, only `end` is known, and `start` equals it."""

    start: int
    end: int
    source: MarkedText


class LocatedTexts(NamedTuple):
    """A template's output, with the place of each text that went in."""

    text: str
    places: list[TextPlace]  # In the order of the text.
    missing: list[MarkedText]
    generated: list[Span]  # What the template itself puts between `generation` and `endgeneration`.


def locate(template: str, variables: dict[str, Any], messages: list[Message], form: MessageForm) -> LocatedTexts:
    """Render a conversation, and find its texts in the output."""
    text = render(template, {**variables, "messages": [in_form(message, form) for message in messages]})
    number = 90417
    while (tag := f"~{number}~") in text:  # Digits survive a change of case, and being written as JSON.
        number = number * 31 + 7
    for inside in (False, True):  # Some templates look at how a text ends.
        marker = _Marker(tag, inside)
        marked = {
            "messages": [in_form(marker.message(message, at), form) for at, message in enumerate(messages)],
            "tools": variables["tools"] and list(map(marker.tool, variables["tools"])),
        }
        parts = re.split(f"{tag}([0-9]*)~", render(template, variables | marked, f"{tag}~"))
        if "".join(parts[::2]) == text:
            return _located(text, parts, marker.sources)
    raise RecordError("the chat template does not show where its messages are: it writes them anew for any change")


def _located(text: str, parts: list[str], sources: list[MarkedText]) -> LocatedTexts:
    """Read the marks. `parts` has pieces of the output and the labels of marks by turns."""
    places = []
    edges = []  # Of the template's own `generation` blocks, whose marks have no label.
    seen = set()
    at = 0
    for part, label in zip(parts[::2], parts[1::2], strict=False):
        at += len(part)
        if not label:
            edges.append(at)
        elif (number := int(label)) not in seen:  # A call's name may come again, in the heading of its result.
            seen.add(number)
            places.append(_place(text, at, sources[number]))
    missing = [source for number, source in enumerate(sources) if number not in seen]
    return LocatedTexts(text, places, missing, list(zip(edges[::2], edges[1::2], strict=False)))


def _place(text: str, at: int, source: MarkedText) -> TextPlace:
    """Find the bounds of a text whose mark stood at `at`. The template may have written the text as JSON."""
    before, after = source.before, source.after
    if not (text.endswith(before, 0, at) and text.startswith(after, at)):
        as_json = [json.dumps(side, ensure_ascii=False)[1:-1] for side in (before, after)]
        before = before if text.endswith(before, 0, at) else as_json[0]
        after = after if text.startswith(after, at) else as_json[1]
    end = at + len(after) if text.startswith(after, at) else at
    return TextPlace(at - len(before) if text.endswith(before, 0, at) else end, end, source)


class _Marker:
    """Copies messages, with a mark at the end of each text or, with `inside`, before its last word."""

    def __init__(self, tag: str, inside: bool) -> None:
        self._tag, self._inside = tag, inside
        self.sources: list[MarkedText] = []

    def message(self, message: Message, at: int) -> Message:
        marked = dict(message)
        if "content" in message:
            marked["content"] = self._text(message["content"], at, "content")
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._text(message["reasoning_content"], at, "reasoning")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, at) for call in message["tool_calls"]]
        return marked

    def tool(self, tool: Any) -> Any:
        function = function_of(tool)
        if not isinstance(function, dict):
            return tool
        # Templates compare names, but only print descriptions.
        key = "description" if function.get("description") else "name"
        if not isinstance(function.get(key), str):
            return tool
        return with_function(tool, {**function, key: self._text(function[key], -1, "tools")})

    def _call(self, call: dict[str, Any], at: int) -> dict[str, Any]:
        function = dict(function_of(call))
        function["name"] = self._text(function["name"], at, "tool call")
        if "arguments" in function:
            function["arguments"] = self._arguments(function["arguments"], at)
        return with_function(call, function)

    def _arguments(self, value: Any, at: int) -> Any:
        if isinstance(value, dict):
            return {key: self._arguments(item, at) for key, item in value.items()}
        if isinstance(value, list):
            return [self._arguments(item, at) for item in value]
        return self._text(value, at, "arguments") if isinstance(value, str) else value

    def _text(self, text: str, message: int, kind: TextKind) -> str:
        if not (body := text.rstrip()):
            return text
        at = len(body)
        if self._inside:
            head = _UP_TO_LAST_WORD.match(body)
            at = head.end() if head and head[0].strip() else (at + 1) // 2
        self.sources.append(MarkedText(message, kind, body[:at].lstrip(), body[at:]))
        return f"{text[:at]}{self._tag}{len(self.sources) - 1}~{text[at:]}"
