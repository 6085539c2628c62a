"""A record into rendered text with its learned spans, and that into ids with a loss mask."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._tokenizers._base import Ids, Tokenizer, digest
from guideloom._tokenizers._chat._encoding import MaskEncoder, Rendered, Specials
from guideloom._tokenizers._chat._marks import locate
from guideloom._tokenizers._chat._messages import Form, Message, as_list, from_json, in_form, is_learned
from guideloom._tokenizers._chat._outline import Outline, blanks, is_plain
from guideloom._tokenizers._chat._schemas import Completion, Conversation, SchemaName, read
from guideloom._tokenizers._chat._template import PLAIN_REASONING, PLAIN_TEMPLATE, choose_templates, compiled, render
from guideloom._tokenizers._chat._turns import Turns
from guideloom.errors import RecordError

TrainOn: TypeAlias = Literal["all", "last"]

MASKS_VERSION = 1  # Raise it when the same record and settings give other ids or another mask.

_OUTLINES = 1024
_RESERVED = ("messages", "add_generation_prompt")


class Chat:
    """`templated` says that a prompt and a completion go through the template even if they are two texts."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        schema: SchemaName,
        template: str | os.PathLike[str] | None,
        template_kwargs: Mapping[str, Any] | None,
        train_on: TrainOn,
        templated: bool,
    ) -> None:
        self._tokenizer, self._schema, self._train_on, self._templated = tokenizer, schema, train_on, templated
        self._prefix, eos_token = tokenizer.decode(tokenizer.prefix), tokenizer.decode([tokenizer.eos_id or 0])
        self._tokens = {"bos_token": self._prefix, "eos_token": eos_token, **tokenizer.named_tokens()}
        self._templates = choose_templates(tokenizer.chat_templates(), template)
        if not self._templates:
            self._templates = {"default": ("{{ bos_token }}" if tokenizer.prefix else "") + PLAIN_TEMPLATE}
            self._tokens["eos_token"] = eos_token
        self._kwargs = _checked_kwargs(template_kwargs)
        self._specials = Specials(tokenizer)
        spellings = (json.dumps(token, ensure_ascii=False)[1:-1] for token in tokenizer.special_tokens)
        self._special_in_json = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._encoder = MaskEncoder(tokenizer, self._specials)
        self._outlines: dict[tuple[tuple[str, ...], frozenset[int]], tuple[Outline | None, Form]] = {}
        for source in self._templates.values():
            compiled(source)
        self._warn_of_template()

    def settings(self) -> dict[str, Any]:
        """Return what decides the result besides the tokenizer. Builds store this, so defaults add nothing."""
        default, *for_tools = self._templates.values()
        optional = {
            "the tool template's hash": for_tools and digest(for_tools),
            "template_kwargs": self._kwargs and json.dumps(self._kwargs),
            "train_on": self._train_on != "all" and self._train_on,
            "a template for texts": self._schema in ("prompt-completion", "preference") and self._templated,
        }
        required = {"the chat template's hash": digest([default.replace(PLAIN_REASONING, ""), self._tokens])}
        return required | {name: value for name, value in optional.items() if value}

    def render(self, key: str, value: Any, record: dict[str, Any]) -> list[Rendered]:
        """Check a record, which has `value` under `key`. Return its text, or both texts of a pair."""
        sequences = read(self._schema, key, value, record, self._templated)
        kwargs = from_json(record.get("chat_template_kwargs") or {})
        if not isinstance(kwargs, dict) or any(name in kwargs for name in _RESERVED):
            raise RecordError(f"its 'chat_template_kwargs' must be an object, without {' or '.join(_RESERVED)}")
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        tools = from_json(record.get("tools") or kwargs.pop("tools", None) or self._kwargs.get("tools") or [])
        tools = tools if isinstance(tools, dict) else as_list(tools, "its 'tools'")
        return [self._render(sequence, tools or None, kwargs) for sequence in sequences]

    def encode(self, chats: Sequence[Rendered]) -> Iterator[tuple[Ids, NDArray[np.uint8]]]:
        return self._encoder.encode(chats)

    def _render(self, sequence: Conversation | Completion, tools: Any, kwargs: dict[str, Any]) -> Rendered:
        try:
            spelled = json.dumps([sequence, tools, kwargs], ensure_ascii=False)
            spelled.encode()
            # The text that decides a conversation's side of the validation split holds this character.
            escape = next(mark for mark in map(chr, range(0x10FFFD, 0xE000, -1)) if mark not in spelled)
            if self._special_in_json.search(spelled):
                fields, tools, kwargs = self._specials.escaped([sequence, tools, kwargs], escape)
                sequence = type(sequence)(*fields)
        except (TypeError, ValueError, RecursionError, StopIteration) as error:
            raise RecordError(f"the messages or tools are not JSON of valid Unicode ({error})") from None
        if isinstance(sequence, Conversation):
            messages, learned = sequence.messages, self._learned(sequence)
            quick = not tools and not kwargs and is_plain(messages) and self._by_outline(messages, learned, escape)
            return quick or self._conversation(messages, learned, tools, kwargs, escape)
        if not sequence.completion:
            raise RecordError("its completion is empty, so nothing would be learned")
        text = self._prefix + sequence.prompt + sequence.completion
        return Rendered(text, [(len(text) - len(sequence.completion), len(text))], escape, learn_eos=True)

    def _by_outline(self, messages: list[Message], learned: frozenset[int], escape: str) -> Rendered | None:
        """Render a plain conversation just once, if it turns out like a blank one with the same roles."""
        roles = tuple(message["role"] for message in messages)
        try:
            outline, form = self._outlines[roles, learned]
        except KeyError:
            outline, form = None, self._turns(self._templates["default"], self._tokens | self._kwargs, False).form
            with suppress(RecordError):
                outline = Outline.of(self._conversation(blanks(roles), learned, None, {}, escape), len(roles))
            if len(self._outlines) >= _OUTLINES:
                self._outlines.clear()
            self._outlines[roles, learned] = outline, form
        if outline is None:
            return None
        own = {"messages": [in_form(message, form) for message in messages], "add_generation_prompt": False}
        text = render(self._templates["default"], self._tokens | self._kwargs | own | {"tools": None})
        return outline.fit(text, messages, escape)

    def _conversation(
        self, messages: list[Message], learned: frozenset[int], tools: Any, kwargs: dict[str, Any], escape: str
    ) -> Rendered:
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        variables = self._tokens | self._kwargs | kwargs
        turns = self._turns(template, variables, bool(tools))
        located = locate(template, variables | {"tools": tools, "add_generation_prompt": False}, messages, turns.form)
        dropped = turns.dropped_reasoning(located, messages)
        text, places = located.text, located.places
        spans = [span for at, span in turns.answers(located, messages) if at in learned]
        if not any(place.source.message in learned for place in places) or all(a >= b for a, b in spans):
            raise RecordError("its answers are empty, so nothing would be learned")
        # Generation stops at a special token. If none ends the last answer, the end-of-text has to.
        start, end = spans[-1]
        learn_eos = (
            len(messages) - 1 in learned
            and not located.generated
            and not self._specials.pattern.search(text, max(start, places[-1].end), end)
        )
        if learn_eos and not text[end:].strip():
            spans[-1] = (start, len(text))
        return Rendered(text, spans, escape, learn_eos, dropped)

    def _learned(self, conversation: Conversation) -> frozenset[int]:
        messages, first = conversation
        if "assistant" not in (roles := {message["role"] for message in messages[first:]}):
            raise RecordError(
                f"no message {'after the prompt ' if first > 1 else ''}has the role 'assistant', so nothing would be "
                f"learned. The roles are {sorted(roles)}"
            )
        if misspelled := [role for role in roles - {"assistant"} if role.strip().lower() in ("assistant", "gpt")]:
            raise RecordError(f"a message with the role {min(misspelled)!r} would not be learned. Name it 'assistant'")
        if self._train_on == "last":
            first = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
        learned = frozenset(at for at in range(first, len(messages)) if is_learned(messages[at], at + 1))
        if not learned:
            raise RecordError("'weight', 'train' or 'loss' turns its answers off, so nothing would be learned")
        return learned

    def _turns(self, template: str, variables: dict[str, Any], with_tools: bool) -> Turns:
        return _turns(template, json.dumps(variables), with_tools, self._specials.pattern.pattern)

    def _warn_of_template(self) -> None:
        sources = " ".join(self._templates.values())
        if unused := [name for name in self._kwargs if name not in sources]:
            warnings.warn(f"The chat template has no variable {unused[0]!r}, so that has no effect.", stacklevel=5)
        if self._turns(self._templates["default"], self._tokens | self._kwargs, False).marks_leave_out_the_ending():
            warnings.warn(
                "The chat template's {% endgeneration %} comes before anything that ends an answer, so a model will "
                "not learn to stop. Move it, or remove both tags.",
                stacklevel=5,
            )


@lru_cache(maxsize=64)
def _turns(template: str, variables: str, with_tools: bool, special: str) -> Turns:
    return Turns(template, json.loads(variables), with_tools, special)


def _checked_kwargs(given: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        kwargs: dict[str, Any] = json.loads(json.dumps({**({} if given is None else given)}))
    except (TypeError, ValueError):
        example = '{"enable_thinking": false}'
        raise TypeError(f"template_kwargs must be a JSON object, such as {example}, not {given!r:.200}.") from None
    if reserved := [name for name in _RESERVED if name in kwargs]:
        raise ValueError(f"template_kwargs cannot set {reserved[0]!r}: the build does.")
    return dict(sorted(kwargs.items()))
