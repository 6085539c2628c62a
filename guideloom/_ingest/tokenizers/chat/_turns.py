"""Finding where each answer starts and stops: after the generation prompt, and with the marker that ends a turn.

A template is probed once, with a few tiny conversations. They show what form of messages it reads, what its generation
prompt is, and how it ends a turn. In a real conversation, the prompt and the ending are then looked for between the
texts of the messages. So no prefix of a conversation is ever rendered, and earlier turns may look different from the
last turn.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any

from guideloom._ingest.tokenizers.chat._marks import LocatedTexts, MarkedText, Span, TextPlace, locate
from guideloom._ingest.tokenizers.chat._messages import Message, MessageForm
from guideloom.errors import RecordError

_TAG = r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]"

_SYSTEM = {"role": "system", "content": "Rules"}
_USER = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_FUNCTION = {"name": "look", "arguments": {"word": "Value"}}
_CALL = {"role": "assistant", "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "name": "look", "tool_call_id": "call00001", "content": "Result"}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look", "parameters": _PARAMETERS}}]


class Turns:
    """What one template, with one set of variables, puts around answers. `special` matches the special tokens."""

    def __init__(self, template: str, variables: dict[str, Any], with_tools: bool, special: str) -> None:
        self._template = template
        self._variables = {**variables, "tools": _TOOLS if with_tools else None, "add_generation_prompt": False}
        self._marker = re.compile(f"{special}|{_TAG}")
        self._unit = re.compile(rf"{self._marker.pattern}|\w+|.", re.DOTALL)
        self._lead: list[Message] = []
        if not any(self._try([_USER, _ANSWER], MessageForm(parts)) for parts in (False, True)):
            self._lead = [_SYSTEM]  # It may insist on one.
        self.form = self._find_form()
        self._shows_reasoning = self._shows({"reasoning_content": "Thought"}, self.form)
        self._shows_text_beside_calls = bool(self._try([_USER, _CALL | {"content": "Remark"}], self.form))
        prompts, closings = self._cues([_USER])
        after_result = self._cues([_USER, _CALL, _RESULT], ask_for_heading=False)
        self._starts = {
            "user": prompts + closings,
            "tool": after_result[0] + after_result[1] + prompts + closings,
            "assistant": prompts,
        }
        endings = self._endings()
        self._ending = _any_of(endings)
        after_call = _any_of(self._call_endings(endings)).pattern
        # Some templates close the turn only after a second call, and then close the list of calls first.
        self._call_ending = re.compile(
            f"{self._ending.pattern}|(?:{after_call})(?:(?:{self._marker.pattern})?(?:{self._ending.pattern}))?"
        )

    # Real conversations

    def dropped_reasoning(self, located: LocatedTexts, messages: list[Message], ignored: frozenset[str]) -> set[int]:
        """Return the positions of the answers whose reasoning the template left out. Raise if it left out more."""
        answers = set()
        for source in sorted(located.missing, key=lambda source: messages[source.message]["role"] != "assistant"):
            is_ignored = source.kind in ("reasoning", "tools") and source.kind in ignored
            if not is_ignored and not self._is_dropped_on_purpose(source, messages):
                raise _left_out(source, messages)
            if source.kind != "tools":
                answers.add(source.message)
        previous = 0
        for start, end, source in located.places:
            if start == end and source.kind == "content" and messages[source.message]["role"] == "assistant":
                # Templates cut reasoning out of an answer's content, or only change the whitespace around it.
                shown = located.text[previous:end]
                if not all(piece.strip() in shown for piece in re.split(_TAG, source.before)):
                    answers.add(source.message)
            previous = end
        return answers

    def _is_dropped_on_purpose(self, source: MarkedText, messages: list[Message]) -> bool:
        if source.kind == "content":
            return "tool_calls" in messages[source.message] and self._shows_text_beside_calls
        return source.kind == "reasoning" and self._shows_reasoning

    def answers(self, located: LocatedTexts, messages: list[Message]) -> Iterator[tuple[int, Span]]:
        """Yield the parts of the text that a model writes, each with the number of its message."""
        places = _with_empty_answers(located.places, messages)
        if located.generated:
            yield from _owners(located.generated, places, messages)
            return
        text = located.text
        done = 0  # Where the previous message ends.
        previous = -1  # Its position among the messages.
        groups = [(at, list(group)) for at, group in groupby(places, lambda place: place.source.message)]
        limits = [len(text)] * (len(groups) + 1)  # Where the next text begins. An empty answer has none.
        for index, (_, group) in reversed(list(enumerate(groups))):
            limits[index] = group[0].start if group[0].source.before else limits[index + 1]
        for index, (at, group) in enumerate(groups):
            if at < 0 or messages[at]["role"] != "assistant":
                done, previous = group[-1].end, at
                continue
            following = groups[index + 1][1][0] if index + 1 < len(groups) else None
            limit = limits[index + 1]
            role = messages[max(previous, at - 1)]["role"] if at or previous >= 0 else "user"
            first = group[0] if group[0].source.before else TextPlace(limit, limit, group[0].source)
            start = self._start(text, role, done, first)
            done = self._end(text, messages, at, max(start, group[-1].end), limit, following)
            previous = at
            yield at, (start, done)

    def _start(self, text: str, role: str, low: int, first: TextPlace) -> int:
        """Return where an answer starts: after its cue, between `low` and its first text. `role` spoke before it."""
        for cue in self._starts.get(role, self._starts["user"]):
            # The prompt may reach into the answer: both can hold the tag that opens reasoning.
            if 0 <= (found := text.find(cue, low, first.end)) < first.start:
                return found + len(cue)
        return low if role == "assistant" or not first.source.before else max(low, first.start)

    def _end(
        self, text: str, messages: list[Message], at: int, low: int, limit: int, following: TextPlace | None
    ) -> int:
        """Return where the answer `at` ends: after the marker that closes its turn, between `low` and `limit`."""
        ending = self._call_ending if "tool_calls" in messages[at] else self._ending
        if found := ending.search(text, low, limit):
            return found.end()
        if following is None:
            return len(text)
        if messages[following.source.message]["role"] == "assistant":  # The template joins them into one turn.
            return low
        if found := self._marker.search(text, low, limit):
            return found.end()
        if not text[low:limit].strip():
            return max(low, limit)
        raise RecordError(
            f"the chat template does not show where message {at + 1} ends. Give a template that puts "
            "{% generation %} and {% endgeneration %} around the assistant's part"
        )

    # Probing the template

    def marks_leave_out_the_ending(self) -> bool:
        """Say whether the template's own `generation` tags close before whatever ends an answer."""
        found = self._try([_USER, _ANSWER], self.form)
        if not found or not found.generated:
            return False
        closed = found.generated[-1][1]
        inside, outside = found.text[found.places[-1].end : closed], found.text[closed:]
        return not inside.strip() or (not self._marker.search(inside) and bool(self._marker.match(outside.lstrip())))

    def _try(self, messages: list[Message], form: MessageForm, prompt: bool = False) -> LocatedTexts | None:
        """Render a probe. Return None if the template refuses it, or leaves one of its messages out."""
        try:
            variables = self._variables | {"add_generation_prompt": prompt}
            found = locate(self._template, variables, self._lead + messages, form)
        except RecordError:
            return None
        return None if any(source.kind != "tools" for source in found.missing) else found

    def _shows(self, extra: Message, form: MessageForm) -> bool:
        """Say whether the template prints an answer that has these further keys."""
        return any(self._try([_USER, answer | extra], form) for answer in (_ANSWER, _CALL))

    def _find_form(self) -> MessageForm:
        """Try the forms of messages, and return the first that the template prints in full."""
        exchange = [_USER, _ANSWER]
        form = MessageForm(
            parts=not self._try(exchange, MessageForm()) and bool(self._try(exchange, MessageForm(parts=True)))
        )
        for_calls = (
            form._replace(arguments_as_text=as_text, no_content=no_content)
            for as_text in (False, True)
            for no_content in ("as given", "empty", "null")
        )
        calls = (_CALL, _CALL | {"content": ""})
        form = next((form for form in for_calls if all(self._try([_USER, call], form) for call in calls)), form)
        thought = {"reasoning_content": "Thought"}
        as_part = form._replace(reasoning_part=True)
        if not self._shows(thought, form) and (found := self._try([_USER, _ANSWER | thought], as_part)):
            prints_the_list = "'thinking'" in found.text or '"thinking"' in found.text
            return form if prints_the_list else as_part
        return form

    def _after(self, messages: list[Message], then: Message | None = None, prompt: bool = False) -> str | None:
        """Return what the template puts after these messages' last text: up to the text of `then`, or to the end."""
        found = self._try([*messages, then] if then else messages, self.form, prompt)
        if found is None:
            return None
        last = len(self._lead) + len(messages) - 1
        end = max(place.end for place in found.places if place.source.message == last)
        return found.text[end : min((place.start for place in found.places if place.start >= end), default=None)]

    def _common_units(self, first: str, second: str) -> list[str]:
        """Return the markers, words and other characters with which both texts begin."""
        pairs = zip(self._units(first), self._units(second), strict=False)
        return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def _units(self, text: str) -> list[str]:
        return [unit[0] for unit in self._unit.finditer(text)]

    def _cues(self, messages: list[Message], ask_for_heading: bool = True) -> tuple[list[str], list[str]]:
        """Return the texts that can stand just before an answer to these messages, as two lists with the best first.

        The first list has the generation prompt and its prefixes, since earlier turns often lack the prompt's last
        tags. The second has the closing of the last message and its suffixes, since a closing may hold the id of a tool
        call.
        """
        alone, prompted = self._after(messages), self._after(messages, prompt=True)
        answered = self._after(messages, _ANSWER) or ""
        if alone is None or prompted is None:
            alone = prompted = alone or prompted or answered
        if prompted == alone and ask_for_heading:  # It has no generation prompt, but an answer may have a heading.
            prompted = answered
        closing = self._common_units(alone, prompted)
        prompt = self._units(prompted)[len(closing) :]
        prompts = ["".join(prompt[:count]) for count in range(len(prompt), 0, -1)]
        closings = ["".join(closing[count:]) for count in range(len(closing))]
        return [cue for cue in prompts if cue.strip()], closings

    def _endings(self) -> list[str]:
        """Return the texts with which the template can end an answer that calls no tool."""
        exchange = [_USER, _ANSWER]
        last, earlier = self._after(exchange) or "", self._after(exchange, _USER)
        shared = self._common_units(last, last if earlier is None else earlier)
        rest = last[len("".join(shared)) :].strip()
        if rest not in ("", self._variables.get("eos_token")) and len(shared) > 1:
            shared.pop()  # The template always adds its generation prompt, which opens as the user's heading does.
        if ending := "".join(shared).strip():
            return [ending]
        # The last answer ends differently from the others, or the next message's heading is all that ends one.
        return [self._first(text) for text in (last, earlier, self._after(exchange, _SYSTEM)) if text]

    def _call_endings(self, endings: list[str]) -> list[str]:
        """Return the further texts with which the template can end an answer that calls tools."""
        last = self._after([_USER, _CALL]) or ""
        if _any_of(endings).search(last):
            return []
        if (self._after([_USER, _ANSWER]) or "").strip():
            return [unit for unit in self._units(last.rstrip())[-1:] if self._marker.fullmatch(unit)]
        return [self._first((self._after([_USER, _CALL], _RESULT) or "").removeprefix(last.rstrip()))]

    def _first(self, text: str) -> str:
        """Return the marker with which a text begins, or else its first word."""
        marker = self._marker.match(text.lstrip())
        return marker[0] if marker else "".join(text.split()[:1])


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(text) for text in texts if text) or "(?!)")


def _left_out(source: MarkedText, messages: list[Message]) -> RecordError:
    """Make the error for a text that the template did not print."""
    remedy = "Give another template with --chat-template"
    if source.kind == "tools":
        return RecordError(
            f"the chat template has no place for its 'tools'. {remedy} or, if its messages list them, --ignore tools"
        )
    message = f"message {source.message + 1}, of the role {messages[source.message]['role']!r:.40}"
    if source.kind == "content":
        beside = " beside tool calls" if "tool_calls" in messages[source.message] else ""
        return RecordError(
            f"the chat template does not show where {message}, has its content{beside}: it leaves that out. "
            f"Check the role. Or else: {remedy.lower()}"
        )
    if source.kind == "reasoning":
        remedy += ", turn its reasoning on with --template-kwargs, or give --ignore reasoning"
    return RecordError(f"the chat template has no place for the {source.kind} of {message}. {remedy}")


def _with_empty_answers(places: list[TextPlace], messages: list[Message]) -> list[TextPlace]:
    """Add a place of no width for each answer that has no text, after the places of the messages before it."""
    shown = {place.source.message for place in places}
    empty = [at for at, message in enumerate(messages) if message["role"] == "assistant" and at not in shown][::-1]
    if not empty:
        return places
    result: list[TextPlace] = []
    for place in [*places, None]:
        while empty and (place is None or empty[-1] < place.source.message):
            end = result[-1].end if result else 0
            result.append(TextPlace(end, end, MarkedText(empty.pop(), "content", "", "")))
        if place:
            result.append(place)
    return result


def _owners(spans: list[Span], places: list[TextPlace], messages: list[Message]) -> Iterator[tuple[int, Span]]:
    """Pair each span that a template marks with an answer: the answer in it, or else the previous, or else the next."""
    answers = [place for place in places if place.source.message >= 0]
    answers = [place for place in answers if messages[place.source.message]["role"] == "assistant"]
    ends = [place.end for place in answers]
    for start, end in spans:
        index = bisect_left(ends, start)
        if index == len(ends) or (index and ends[index] > end):
            index -= 1
        yield answers[index].source.message, (start, end)
