"""Keys that a schema does not read, although a record means something else without them.

Such a record is refused, unless the user says to ignore the key.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from guideloom._ingest.tokenizers.chat._messages import Message, Unsupported, from_json
from guideloom._ingest.tokenizers.chat._schemas import Completion, Conversation, SchemaName
from guideloom.errors import RecordError

_MEDIA = tuple(
    medium + ending
    for medium in ("image", "img", "video", "audio")
    for ending in ("", "s", "_path", "_paths", "_url", "_urls")
)
_PLACEHOLDER = "<image>"

_LABELS = ("label", "kto_tag", "weight")
_NEGATIVE = ("false", "no", "0", "0.0", "-1", "-1.0", "bad", "rejected", "undesirable", "incorrect")

_SETTING = ("system_prompt", "system_message", "functions")
_BACKGROUND = ("context", "contexts", "passage", *_SETTING)
_PROMPT_PARTS: dict[SchemaName, tuple[str, ...]] = {
    "messages": _SETTING,
    "sharegpt": _SETTING,
    "alpaca": _BACKGROUND,
    "prompt-completion": ("instruction", "input", "history", *_BACKGROUND),
    "preference": ("input", "query", *_BACKGROUND),
}


class UnreadKeys:
    """Checks records for keys that their schema does not read. `keys` are the keys that it looks at."""

    def __init__(self, schema: SchemaName, ignored: frozenset[str]) -> None:
        self._media = frozenset(_MEDIA) - ignored
        self._labels = frozenset(() if schema == "preference" else _LABELS) - ignored
        self._prompt_parts = frozenset(_PROMPT_PARTS[schema]) - ignored
        self._checks_placeholder = ignored.isdisjoint((_PLACEHOLDER, *_MEDIA))
        self.keys = self._media | self._labels | self._prompt_parts

    def telling(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Return the record's `keys` whose values could make it a bad record. True stands in for media."""
        found: dict[str, Any] = {}
        for key in sorted(self.keys.intersection(record)):
            value = record[key]
            if key in self._labels:
                if _is_negative(value):
                    found[key] = False
            elif not _is_blank(value):
                found[key] = True if key in self._media else value
        return found

    def check(self, record: dict[str, Any], sequence: Conversation | Completion) -> None:
        """Refuse a record that holds more than `sequence`, which is what its schema has read of it."""
        if isinstance(sequence, Conversation):
            messages = sequence.messages
        else:
            messages = [{"role": "user", "content": sequence.prompt}]
        for key, value in self.telling(record).items():
            if key in self._media:
                raise _has_media(f"it has {key!r}", key)
            if key in self._labels:
                raise Unsupported(
                    f"its {key!r} marks an answer not to learn, and such negatives, as for KTO, are not supported (if "
                    f"it means something else, give --ignore {key})"
                )
            if not _is_included(value, messages, record.get("tools")):
                raise RecordError(
                    f"its {key!r} would be left out of the prompt (move it into a key that the schema reads, or give "
                    f"--ignore {key})"
                )
        for number, message in enumerate(messages, 1):
            self._check_message(message, number)

    def _check_message(self, message: Message, number: int) -> None:
        if len(message) > 2:
            for key in sorted(self._media.intersection(message)):
                if not _is_blank(message[key]):
                    raise _has_media(f"message {number} has {key!r}", key)
        content = message.get("content", "")
        if self._checks_placeholder and message["role"] == "user" and _has_placeholder(content):
            raise _has_media(f"message {number} has the placeholder {_PLACEHOLDER}", f"'{_PLACEHOLDER}'")


def _has_placeholder(text: str) -> bool:
    """Say whether <image> begins a text or has a line to itself. Within a sentence, it is more likely HTML."""
    return _PLACEHOLDER in text and (text.lstrip().startswith(_PLACEHOLDER) or _PLACEHOLDER in text.splitlines())


def _has_media(finding: str, name: str) -> Unsupported:
    return Unsupported(
        f"{finding}, and images, video and sound are not supported (to learn from the text alone, give --ignore {name})"
    )


def _is_negative(label: Any) -> bool:
    label = label.tolist() if hasattr(label, "tolist") else label
    return str(label).strip().lower() in _NEGATIVE


def _is_blank(value: Any) -> bool:
    """Say whether a value stands for "none", in any of the ways that tables and exports spell that."""
    value = from_json(value.tolist() if getattr(value, "size", None) == 0 else value)
    if isinstance(value, list | tuple):
        return all(map(_is_blank, value))
    if isinstance(value, dict):
        return all(map(_is_blank, value.values()))
    if isinstance(value, str):
        return not value.strip()
    return value is None or value is False or (isinstance(value, float) and value != value)


def _is_included(value: Any, messages: Sequence[Message], tools: Any) -> bool:
    """Say whether every text in a value also stands in the messages or tools, so that leaving it out loses nothing."""
    known = "\n".join(_texts_in([*messages, from_json(tools)]))
    return any(all(text.strip() in known for text in _texts_in(form)) for form in (value, from_json(value)))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts_in([item for key, item in value.items() if key not in ("role", "from", "type")])
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)
