"""The two steps of a conversation: a record becomes text with learned spans, and the text becomes ids with a mask."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._ingest.tokenizers._base import Ids, Tokenizer, digest
from guideloom._ingest.tokenizers.chat._encoding import MaskEncoder, Rendered, SpecialTokens
from guideloom._ingest.tokenizers.chat._marks import locate
from guideloom._ingest.tokenizers.chat._messages import (
    Message,
    MessageForm,
    as_list,
    from_json,
    in_form,
    is_empty,
    is_learned,
)
from guideloom._ingest.tokenizers.chat._outline import Outline, blanks, is_plain
from guideloom._ingest.tokenizers.chat._schemas import (
    Completion,
    Conversation,
    SchemaName,
    prompt_alone,
    read_sequences,
)
from guideloom._ingest.tokenizers.chat._template import (
    PLAIN_REASONING,
    PLAIN_TEMPLATE,
    choose_templates,
    compiled,
    render,
    standalone,
    variables_of,
)
from guideloom._ingest.tokenizers.chat._turns import Turns
from guideloom._ingest.tokenizers.chat._unread import UnreadKeys
from guideloom.errors import RecordError

TrainOn: TypeAlias = Literal["all", "last"]

_OUTLINES = 1024  # The most outlines that are kept.
_RESERVED = ("messages", "add_generation_prompt")
_PROMPT_ROLES = {"system", "developer", "user"}


class Choices(NamedTuple):
    """What a user has said about records that would otherwise be refused. The names are arguments of `build`."""

    as_token: frozenset[str]
    as_text: frozenset[str]
    ignore: frozenset[str]


class Chat:
    """Renders and encodes the records of one build.

    With `templated`, a prompt and a completion go through the template even if they are two plain texts.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        schema: SchemaName,
        template: str | os.PathLike[str] | None,
        template_kwargs: Mapping[str, Any] | None,
        train_on: TrainOn,
        templated: bool,
        choices: Choices,
    ) -> None:
        self._schema, self._train_on, self._templated, self._choices = schema, train_on, templated, choices
        self._prefix = tokenizer.decode(tokenizer.prefix)
        eos_token = tokenizer.decode([tokenizer.eos_id or 0])
        self._tokens = {"bos_token": self._prefix, "eos_token": eos_token, **tokenizer.named_tokens()}
        self._templates = choose_templates(tokenizer.chat_templates, template)
        self._is_plain = not self._templates
        if self._is_plain:
            self._templates = {"default": ("{{ bos_token }}" if tokenizer.prefix else "") + PLAIN_TEMPLATE}
            self._tokens["eos_token"] = eos_token
        for source in self._templates.values():
            compiled(source)
        self._kwargs = _checked_kwargs(template_kwargs)
        self._refuse_unread_kwargs()
        _check_tokens(tokenizer, choices)
        self._specials = SpecialTokens(tokenizer, choices.as_token)
        self._encoder = MaskEncoder(tokenizer, self._specials)
        self._outlines: dict[tuple[tuple[str, ...], frozenset[int]], tuple[Outline | None, MessageForm]] = {}
        self.unread = UnreadKeys(schema, choices.ignore)
        self.always_uses_template = templated or schema not in ("prompt-completion", "preference")

    def settings(self) -> dict[str, Any]:
        """Return what decides the result besides the tokenizer. Builds store this, so a default adds no key."""
        default, *for_tools = self._templates.values()
        optional = {
            "the tool template's hash": for_tools and digest(for_tools),
            "template_kwargs": self._kwargs and json.dumps(self._kwargs),
            "train_on": self._train_on != "all" and self._train_on,
            "as_token": sorted(self._choices.as_token),
            "a template for texts": self._schema in ("prompt-completion", "preference") and self._templated,
        }
        required = {"the chat template's hash": digest([default.replace(PLAIN_REASONING, ""), self._tokens])}
        return required | {name: value for name, value in optional.items() if value}

    def template(self) -> str | dict[str, str]:
        """Return the template that a dataset stores, in the form of `chat_template` on a tokenizer of transformers."""
        for name, source in self._templates.items():
            if self._turns(source, self._tokens | self._kwargs, name == "tool_use").marks_leave_out_the_ending():
                raise ValueError(
                    "The chat template's {% endgeneration %} comes before anything that ends an answer, so a model "
                    "would not learn to stop. Move it, or remove both tags, and give the result with --chat-template."
                )
        if self._is_plain:
            return standalone(self._templates["default"], self._tokens | self._kwargs)
        return self._templates if len(self._templates) > 1 else self._templates["default"]

    def uses_template(self, key: str, value: Any, record: dict[str, Any]) -> bool:
        """Say whether a record holds messages, and not two texts that are joined as they are."""
        return isinstance(read_sequences(self._schema, key, value, record, self._templated)[0], Conversation)

    def render(self, key: str, value: Any, record: dict[str, Any]) -> list[Rendered]:
        """Check and render a record, whose main field `key` holds `value`. Return its text, or both texts of a pair."""
        sequences = read_sequences(self._schema, key, value, record, self._templated)
        first = sequences[0]
        self.unread.check({name: item for name, item in record.items() if name != key}, first)
        if isinstance(first, Completion) and first.completion.isspace():
            raise RecordError("its completion is blank, so a model would learn to say nothing")
        kwargs = self._own_kwargs(record)
        tools = from_json(record.get("tools") or kwargs.pop("tools", None) or self._kwargs.get("tools") or [])
        tools = tools if isinstance(tools, dict) else as_list(tools, "its 'tools'")
        rendered = [self._render(sequence, tools or None, kwargs) for sequence in sequences]
        if len(rendered) == 2 and rendered[0].text == rendered[1].text:
            raise RecordError("its 'chosen' and its 'rejected' are the same, so it prefers a text to itself")
        return rendered

    def encode(self, chats: Sequence[Rendered]) -> Iterator[tuple[Ids, NDArray[np.uint8]]]:
        """Yield each rendered text's ids and loss mask."""
        return self._encoder.encode(chats)

    @cached_property
    def _variables(self) -> set[str]:
        return {"tools"}.union(*map(variables_of, self._templates.values()))

    def _refuse_unread_kwargs(self) -> None:
        for name in self._kwargs:
            if name not in self._variables:
                similar = get_close_matches(name, sorted(self._variables), 1)
                advice = f"Did you mean {similar[0]!r}?" if similar else "Leave it out, or give another template."
                raise ValueError(f"template_kwargs sets {name!r}, but the chat template has no such variable. {advice}")

    def _own_kwargs(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the template variables that a record sets for itself."""
        kwargs = from_json(record.get("chat_template_kwargs") or {})
        if not isinstance(kwargs, dict) or any(name in kwargs for name in _RESERVED):
            raise RecordError(f"its 'chat_template_kwargs' must be an object, without {' or '.join(_RESERVED)}")
        for name, value in kwargs.items():
            if name not in self._variables and name not in self._choices.ignore and value not in (None, "", []):
                raise RecordError(
                    f"its 'chat_template_kwargs' set {name!r}, but the chat template has no such variable (check the "
                    f"name, or give --ignore {name})"
                )
        return {name: value for name, value in kwargs.items() if value is not None}

    def _render(self, sequence: Conversation | Completion, tools: Any, kwargs: dict[str, Any]) -> Rendered:
        try:
            spelled = json.dumps([sequence, tools, kwargs], ensure_ascii=False)
            spelled.encode()
            # The text that decides a conversation's side of the validation split holds this character.
            escape = next(mark for mark in map(chr, range(0x10FFFD, 0xE000, -1)) if mark not in spelled)
        except (TypeError, ValueError, RecursionError, StopIteration) as error:
            raise RecordError(f"the messages or tools are not JSON of valid Unicode ({error})") from None
        if special_tokens := self._specials.spelled_in(spelled):
            self._refuse_undecided(special_tokens, sequence)
            fields, tools, kwargs = self._specials.escaped([sequence, tools, kwargs], escape)
            sequence = type(sequence)(*fields)
        if isinstance(sequence, Conversation):
            messages, learned = sequence.messages, self._learned(sequence)
            quick = not tools and not kwargs and is_plain(messages) and self._by_outline(messages, learned, escape)
            return quick or self._conversation(messages, learned, tools, kwargs, escape)
        if not sequence.completion:
            raise RecordError("its completion is empty, so nothing would be learned")
        prefix = "" if sequence.prompt.startswith(self._prefix) else self._prefix
        text = prefix + sequence.prompt + sequence.completion
        return Rendered(text, [(len(text) - len(sequence.completion), len(text))], escape, True, is_templated=False)

    def _refuse_undecided(self, spelled: set[str], sequence: Conversation | Completion) -> None:
        """Raise if a text spells a special token, and the user has not said whether it means the token or the text.

        This concerns answers, and prompts that no template marks up. In other messages, a spelling stays text.
        """
        as_token, as_text, _ = self._choices
        undecided = spelled - as_token - as_text
        if "all" in as_text or not undecided:
            return
        written: Any = sequence
        if isinstance(sequence, Conversation):
            written = [message for message in sequence.messages if message["role"] == "assistant"]
        if tokens := sorted(undecided & self._specials.spelled_in(json.dumps(written, ensure_ascii=False))):
            options = " ".join(f"--as-token {shlex.quote(token)}" for token in tokens)
            raise RecordError(
                f"it spells {' and '.join(tokens)}, which the tokenizer has as special tokens (to learn the tokens, "
                f"give {options}; to learn their spelling as ordinary text, give --as-text all)"
            )

    def _by_outline(self, messages: list[Message], learned: frozenset[int], escape: str) -> Rendered | None:
        """Render a plain conversation only once. Return None unless it comes out like a blank one with its roles."""
        roles = tuple(message["role"] for message in messages)
        try:
            outline, form = self._outlines[roles, learned]
        except KeyError:
            form = self._turns(self._templates["default"], self._tokens | self._kwargs, False).form
            outline = None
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
        """Render any conversation, and find the spans of its `learned` messages."""
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        variables = self._tokens | self._kwargs | kwargs
        turns = self._turns(template, variables, bool(tools))
        located = locate(template, variables | {"tools": tools, "add_generation_prompt": False}, messages, turns.form)
        dropped = turns.dropped_reasoning(located, messages, self._choices.ignore)
        if len(messages) - 1 in dropped & learned and "reasoning" not in self._choices.ignore:
            raise RecordError(
                "the chat template leaves out the reasoning of its last answer (give another template with "
                "--chat-template, or give --ignore reasoning)"
            )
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
        return Rendered(text, spans, escape, learn_eos, len(dropped))

    def _learned(self, conversation: Conversation) -> frozenset[int]:
        """Return the positions of the messages that are learned. Raise if there is none."""
        messages, first = conversation
        roles = {message["role"] for message in messages[first:]}
        if "assistant" not in roles:
            if roles <= _PROMPT_ROLES:
                raise prompt_alone("no message is an answer of the role 'assistant'")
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
        learned = frozenset(at for at in learned if not is_empty(messages, at))
        if not learned:
            raise RecordError("its answers are empty, so nothing would be learned")
        return learned

    def _turns(self, template: str, variables: dict[str, Any], with_tools: bool) -> Turns:
        return _turns(template, json.dumps(variables), with_tools, self._specials.pattern.pattern)


@lru_cache(maxsize=64)
def _turns(template: str, variables: str, with_tools: bool, special: str) -> Turns:
    return Turns(template, json.loads(variables), with_tools, special)


def _check_tokens(tokenizer: Tokenizer, choices: Choices) -> None:
    for token in sorted(choices.as_token):
        if tokenizer.token_id(token) is None:
            raise ValueError(
                f"--as-token names {token!r}, but the tokenizer {tokenizer.name!r} has no such token. Its special "
                f"tokens include {sorted(tokenizer.special_tokens)[:10]}."
            )
    if both := sorted(choices.as_token & choices.as_text):
        raise ValueError(f"--as-token and --as-text both name {both[0]!r}. Choose one.")


def _checked_kwargs(given: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        kwargs: dict[str, Any] = json.loads(json.dumps({**({} if given is None else given)}))
    except (TypeError, ValueError):
        example = '{"enable_thinking": false}'
        raise TypeError(f"template_kwargs must be a JSON object, such as {example}, not {given!r:.200}.") from None
    if reserved := [name for name in _RESERVED if name in kwargs]:
        raise ValueError(f"template_kwargs cannot set {reserved[0]!r}: the build does.")
    return dict(sorted(kwargs.items()))
