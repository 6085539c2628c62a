"""A short cut for plain conversations, which most templates treat alike whatever their messages say."""

import re
from bisect import bisect_right
from itertools import accumulate, chain
from typing import NamedTuple, Self

from guideloom._ingest.tokenizers.chat._encoding import Rendered
from guideloom._ingest.tokenizers.chat._messages import Message

_MAX_MESSAGES = 64
_BLANK = re.compile("Blank([0-9]+)x")


def is_plain(messages: list[Message]) -> bool:
    """Say whether a conversation is short and has only bare texts.

    An answer must not begin with a tag or whitespace, which could be the end of a generation prompt.
    """
    return len(messages) <= _MAX_MESSAGES and all(
        len(message) == 2
        and message.get("content", "").strip()
        and (message["role"] != "assistant" or message["content"][0] not in "<[ \n")
        for message in messages
    )


def blanks(roles: tuple[str, ...]) -> list[Message]:
    """Return a conversation with these roles, whose texts are numbered placeholders."""
    return [{"role": role, "content": f"Blank{at}x"} for at, role in enumerate(roles)]


class Outline(NamedTuple):
    """What a template puts around the messages of one sequence of roles, and which spans are learned."""

    between: list[str]
    edges: list[tuple[int, int]]  # For each edge of a span: how many messages, and template characters, precede it.
    learn_eos: bool

    @classmethod
    def of(cls, rendered: Rendered, count: int) -> Self | None:
        """Make the outline of `count` rendered blanks. Return None unless each blank came out once, and in order."""
        found = list(_BLANK.finditer(rendered.text))
        if [int(blank[1]) for blank in found] != list(range(count)):
            return None
        ends = [blank.end() for blank in found]
        lengths = [0, *accumulate(len(blank[0]) for blank in found)]
        edges = []
        for edge in chain(*rendered.spans):
            before = bisect_right(ends, edge)
            edges.append((before, edge - lengths[before]))
        return cls(_BLANK.split(rendered.text)[::2], edges, rendered.learn_eos)

    def fit(self, text: str, messages: list[Message], escape: str) -> Rendered | None:
        """Find the spans of a rendered conversation. Return None unless its text is this outline filled in."""
        contents = [message["content"] for message in messages]
        if text != "".join(chain.from_iterable(zip(self.between, [*contents, ""], strict=True))):
            return None
        lengths = [0, *accumulate(map(len, contents))]
        edges = [lengths[before] + others for before, others in self.edges]
        return Rendered(text, list(zip(edges[::2], edges[1::2], strict=True)), escape, self.learn_eos)
