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
    """Say whether these are a few bare texts, of which no answer begins as the end of a generation prompt might."""
    return len(messages) <= _MAX_MESSAGES and all(
        len(message) == 2
        and message.get("content", "").strip()
        and (message["role"] != "assistant" or message["content"][0] not in "<[ \n")
        for message in messages
    )


def blanks(roles: tuple[str, ...]) -> list[Message]:
    return [{"role": role, "content": f"Blank{at}x"} for at, role in enumerate(roles)]


class Outline(NamedTuple):
    """What a template puts around the messages of one sequence of roles, and what of it is learned."""

    between: list[str]
    edges: list[tuple[int, int]]  # For each edge of a span: the messages before it, and the other characters.
    learn_eos: bool

    @classmethod
    def of(cls, rendered: Rendered, count: int) -> Self | None:
        """Outline what became of `count` blanks, if each came out once and in its place."""
        found = list(_BLANK.finditer(rendered.text))
        if [int(blank[1]) for blank in found] != list(range(count)):
            return None
        ends, lengths = [blank.end() for blank in found], [0, *accumulate(len(blank[0]) for blank in found)]
        edges = [(before := bisect_right(ends, edge), edge - lengths[before]) for edge in chain(*rendered.spans)]
        return cls(_BLANK.split(rendered.text)[::2], edges, rendered.learn_eos)

    def fit(self, text: str, messages: list[Message], escape: str) -> Rendered | None:
        """Find the spans of a rendered conversation, if its text is just this outline filled in."""
        contents = [message["content"] for message in messages]
        if text != "".join(chain.from_iterable(zip(self.between, [*contents, ""], strict=True))):
            return None
        lengths = [0, *accumulate(map(len, contents))]
        edges = [lengths[before] + others for before, others in self.edges]
        return Rendered(text, list(zip(edges[::2], edges[1::2], strict=True)), escape, self.learn_eos)
