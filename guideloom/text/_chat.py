"""Conversations into ids and a loss mask, through a chat template.

The ids are those of the whole rendered text, as a model sees it in use. The assistant's part is found in characters,
by rendering variations of the conversation, and then in tokens, by encoding parts of the text: not every library
reports offsets.
"""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from guideloom._support import require, running_total
from guideloom.errors import RecordError
from guideloom.text._tokenizer_base import Ids, Tokenizer

MAX_MESSAGES = 4096  # A conversation is rendered once for each answer in it.
_TODAY = datetime(2025, 1, 1)  # For templates that print the date. The real one would change the ids from day to day.

PLAIN_TEMPLATE = (
    "{% if tools %}tools:\n{{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role }}:\n"
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content or '' }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endgeneration %}"
    "{% else %}{{ message.content or '' }}{% endif %}"
    "{% if not loop.last %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)


class Rendered(NamedTuple):
    """A conversation as text. Special tokens that its messages spell stand as their id between two `escape`s."""

    text: str
    edges: list[int]  # Where each of the assistant's parts starts and ends.
    escape: str


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self.tokenizer, self.variables = tokenizer, tokenizer.chat_settings()
        own = self.variables.pop("chat_template", None)
        self.template = template or own or PLAIN_TEMPLATE
        eos_token = tokenizer.decode([tokenizer.eos_id or 0])
        self.variables = {"bos_token": tokenizer.decode(tokenizer.prefix), "eos_token": eos_token, **self.variables}
        if self.template == PLAIN_TEMPLATE:
            self.template = "{{ bos_token }}" * bool(tokenizer.prefix) + PLAIN_TEMPLATE
            self.variables["eos_token"] = eos_token
        self._spellings = {id: token for token, id in tokenizer.special_tokens.items()}
        longest_first = sorted(tokenizer.special_tokens, key=lambda token: (-len(token), token))
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._turn_end = re.compile(rf"\s*{self._special.pattern}|")
        _compile(self.template)

    def render(self, messages: Any, tools: Any = None) -> Rendered:
        """Check a conversation, and find the assistant's parts of its text."""
        messages = _checked(messages)
        try:
            tools = json.loads(tools) if isinstance(tools, str) and tools else tools or None
            spelled = json.dumps([messages, tools], ensure_ascii=False)
            spelled.encode()
            used = set() if spelled.isascii() else set(spelled)
            unused = (mark for mark in map(chr, range(0x10FFFD, 0xE000, -1)) if mark not in used)
            escape, mark = next(unused), next(unused)
            messages, tools = self._escaped([messages, tools], escape)
        except (TypeError, ValueError, RecursionError, StopIteration) as error:
            raise RecordError(f"the messages or tools are not JSON of valid Unicode ({error})") from None

        def text_of(turns: list[dict[str, Any]], prompt: bool = False) -> str:
            values = {"messages": turns, "tools": tools, "add_generation_prompt": prompt, "_mark": mark}
            try:
                return str(_compile(self.template).render(**self.variables, **values))
            except Exception as error:
                raise RecordError(f"the chat template refuses it ({type(error).__name__}: {error})") from None

        text = text_of(messages)
        if mark in text:
            parts = text.split(mark)
            return Rendered("".join(parts), running_total(list(map(len, parts)))[1:-1].tolist(), escape)
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        edges = list(chain.from_iterable(self._find(text, messages, turn, text_of, mark) for turn in answers))
        return Rendered(text, np.maximum.accumulate(edges).tolist(), escape)

    def _find(
        self, text: str, messages: list[dict[str, Any]], turn: int, text_of: Callable[..., str], mark: str
    ) -> tuple[int, int]:
        """Find one answer, with the special token that ends it: a model has to learn to stop."""
        message = messages[turn]
        if not any(message.get(key) for key in ("tool_calls", "function_call", "reasoning_content", "thinking")):
            variation = text_of([*messages[:turn], {**message, "content": mark}, *messages[turn + 1 :]])
            head, found, tail = variation.partition(mark)
            if found and text.startswith(head) and text[len(head) :].endswith(tail):
                ending = self._turn_end.match(tail)
                return len(head), len(text) - len(tail) + (ending.end() if ending else 0)
        before, through = text_of(messages[:turn], True), text_of(messages[: turn + 1]).rstrip()
        if through.startswith(before) and text.startswith(through):
            return len(before), len(through)
        raise RecordError(
            f"the chat template does not show where message {turn + 1} starts and ends. Give a template that puts "
            "{% generation %} and {% endgeneration %} around the assistant's part"
        )

    def _escaped(self, value: Any, escape: str) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda token: f"{escape}{self.tokenizer.special_tokens[token[0]]}{escape}", value)
        if isinstance(value, dict):
            return {self._escaped(key, escape): self._escaped(item, escape) for key, item in value.items()}
        return [self._escaped(item, escape) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, chat: Rendered) -> tuple[Ids, NDArray[np.uint8]]:
        """Return the ids, and a mask that is 1 on the assistant's."""
        text, edges, escape = chat
        ids, *parts = self._encode([text, *(text[a:b] for a, b in pairwise([0, *edges, len(text)]))], escape)
        if np.array_equal(ids, np.concatenate(parts)):
            cuts = running_total(list(map(len, parts)))[1:-1].tolist()
        else:  # Some token spans an edge. It goes to the later side.
            cuts = [_shared(ids, self._encode([text[:edge]], escape)[0]) for edge in edges]
        mask = np.zeros(len(ids), np.uint8)
        for start, end in zip(cuts[::2], cuts[1::2], strict=False):
            mask[start:end] = 1
        return ids, mask

    def _encode(self, texts: Sequence[str], escape: str) -> list[Ids]:
        if not any(escape in text for text in texts) and (found := self.tokenizer.encode_markup(texts)):
            return found
        return [self._encode_between_specials(text, escape) for text in texts]

    def _encode_between_specials(self, text: str, escape: str) -> Ids:
        parts = self._special.split(text)
        plain = [re.sub(f"{escape}([0-9]+){escape}", lambda id: self._spellings[int(id[1])], p) for p in parts[::2]]
        pieces: list[Any] = list(parts)
        pieces[::2] = self.tokenizer.encode(plain)
        pieces[1::2] = [[self.tokenizer.special_tokens[token]] for token in parts[1::2]]
        return np.concatenate(pieces, dtype=np.int64)


def _shared(first: Ids, second: Ids) -> int:
    """Count the ids with which both begin."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _checked(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple):
        raise RecordError(f"the messages must be a list, not {type(messages).__name__}")
    if len(messages) > MAX_MESSAGES:
        raise RecordError(f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    checked = []
    for number, given in enumerate(messages, 1):
        if not isinstance(given, dict) or not isinstance(given.get("role"), str):
            found = f"the keys {list(given)[:20]}" if isinstance(given, dict) else f"the type {type(given).__name__}"
            raise RecordError(f"message {number} needs a 'role' and a 'content', but has {found}")
        message = {key: value for key, value in given.items() if value is not None}  # Parquet fills in nulls.
        content = message.get("content", "" if message.get("tool_calls") else None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise RecordError(f"the content of message {number} is not text")
        checked.append({**message, "content": content})
    if "assistant" not in (roles := sorted({message["role"] for message in checked})):
        raise RecordError(f"no message has the role 'assistant', so nothing would be learned. The roles are {roles}")
    return checked


@lru_cache(maxsize=4)
def _compile(template: str) -> Any:
    """Compile in the sandbox, with the settings and helpers that published templates are written for."""
    jinja2 = require("jinja2", "text")

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = require("jinja2.sandbox", "text").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=lambda pattern: _TODAY.strftime(pattern))
    environment.filters.update(tojson=to_json, marked=lambda text, mark: f"{mark}{text}{mark}")
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1filter marked(_mark)\2", template)
    try:
        return environment.from_string(re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endfilter\2", source))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
