"""From a rendered conversation to ids, and from spans of characters to a mask of tokens.

The ids are those of the whole text, as a model sees it in use. Not every library reports where its tokens lie in the
text. But a special token has a known place in both the text and the ids, so each edge of a span is found by going on
from the previous special token.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._core import running_total
from guideloom._ingest.tokenizers._base import Ids, Tokenizer
from guideloom._ingest.tokenizers.chat._marks import Span

_CONTEXT = 32  # Characters before an edge that are taken to decide its tokens. That is checked each time.
_REMEMBERED = 4096

_Edge: TypeAlias = tuple[int, bool]  # An offset in a text, and whether a span ends there.


class Rendered(NamedTuple):
    """A conversation as text. Where a message only spells a special token, its id stands between two `escape`s."""

    text: str
    spans: list[Span]  # What is learned, in order.
    escape: str
    learn_eos: bool  # Whether the final end-of-text is learned too.
    dropped_reasoning: int = 0
    is_templated: bool = True


class SpecialTokens:
    """Keeps the special tokens of a template apart from text that only spells a special token.

    The tokens in `as_token` count as tokens wherever they stand.
    """

    def __init__(self, tokenizer: Tokenizer, as_token: frozenset[str]) -> None:
        self._ids, self._as_token = tokenizer.special_tokens, as_token
        self._spellings = {str(id): token for token, id in self._ids.items()}
        longest_first = sorted(self._ids, key=lambda token: (-len(token), token))
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._by_json = {json.dumps(token, ensure_ascii=False)[1:-1]: token for token in longest_first}
        self._in_json = re.compile("|".join(map(re.escape, self._by_json)) or "(?!)")

    def spelled_in(self, json_text: str) -> set[str]:
        """Return the special tokens that the strings in a JSON text spell."""
        return {self._by_json[found] for found in self._in_json.findall(json_text)}

    def escaped(self, value: Any, escape: str) -> Any:
        """Return a JSON value with each spelled special token replaced by its id between two `escape`s."""

        def replacement(token: re.Match[str]) -> str:
            return token[0] if token[0] in self._as_token else f"{escape}{self._ids[token[0]]}{escape}"

        if isinstance(value, str):
            return self.pattern.sub(replacement, value)
        if isinstance(value, dict):
            return {self.escaped(key, escape): self.escaped(item, escape) for key, item in value.items()}
        return [self.escaped(item, escape) for item in value] if isinstance(value, list | tuple) else value

    def split(self, chat: Rendered) -> tuple[list[str], list[int]]:
        """Split a text into plain parts and special tokens by turns, and undo its escapes.

        Return the parts, and the edges of the spans as offsets in the joined parts.
        """
        parts = self.pattern.split(chat.text)
        edges = [edge for span in chat.spans for edge in span]
        if chat.escape not in chat.text:
            return parts, edges
        escaped = re.compile(f"{chat.escape}([0-9]+){chat.escape}")
        found = list(escaped.finditer(chat.text))
        ends = [match.end() for match in found]
        growth = [0, *accumulate(len(self._spellings[match[1]]) - len(match[0]) for match in found)]
        parts[::2] = [escaped.sub(lambda match: self._spellings[match[1]], part) for part in parts[::2]]
        return parts, [edge + growth[bisect_right(ends, edge)] for edge in edges]


class MaskEncoder:
    """Turns rendered conversations into ids and loss masks."""

    def __init__(self, tokenizer: Tokenizer, specials: SpecialTokens) -> None:
        self._tokenizer, self._specials = tokenizer, specials
        self._known: dict[tuple[str, str], list[int]] = {}  # Headings recur.

    def encode(self, chats: Sequence[Rendered]) -> Iterator[tuple[Ids, NDArray[np.uint8]]]:
        """Yield each conversation's ids, which end in one end-of-text, and a mask that is 1 on the learned ids."""
        splits = list(map(self._specials.split, chats))
        encoded = self._tokenizer.encode_parts([parts for parts, _ in splits])
        for chat, (parts, edges), (ids, specials_at) in zip(chats, splits, encoded, strict=True):
            cuts = list(self._cuts(parts, edges, ids, specials_at))
            if not len(ids) or ids[-1] != self._tokenizer.eos_id:
                ids = np.append(ids, self._tokenizer.eos_id or 0)
            mask = np.zeros(len(ids), np.uint8)
            for start, end in zip(cuts[::2], cuts[1::2], strict=True):
                mask[start:end] = 1
            mask[-1] |= chat.learn_eos
            yield ids, mask

    def _cuts(self, parts: list[str], edges: list[int], ids: Ids, specials_at: list[int]) -> Iterator[int]:
        """Turn the edges of spans into positions among the ids. A token that lies across an edge is learned."""
        starts = [0, *accumulate(map(len, parts))]
        bounds = [-1, *specials_at, len(ids)]
        by_part: dict[int, list[_Edge]] = {}
        for number, edge in enumerate(edges):
            part = bisect_right(starts, edge, hi=len(parts)) - 1
            by_part.setdefault(part, []).append((edge - starts[part], number % 2 == 1))
        for part, inside in by_part.items():
            last = inside[-1][0]
            if part % 2 or not last:  # At a special token, in it, or right after it.
                at = bounds[part // 2 + 1] if part % 2 else bounds[part // 2] + 1
                yield from [at + (is_end and offset > 0) for offset, is_end in inside]
                continue
            first = bounds[part // 2] + 1
            part_ids = ids[first : bounds[part // 2 + 1]]
            cuts = self._by_lengths(parts[part], inside, part_ids) if last > 2 * _CONTEXT else None
            for cut in cuts or self._by_encoding(parts[part - 1] if part else "", parts[part], inside, part_ids):
                yield first + cut

    def _by_lengths(self, text: str, edges: list[_Edge], ids: Ids) -> list[int] | None:
        """Find the edges among the ids by adding up the tokens' lengths in bytes.

        Return None if the lengths are not known, or if the tokenizer has changed the text.
        """
        lengths = self._tokenizer.byte_lengths
        if lengths is None:
            return None
        starts = running_total(lengths[ids])
        if starts[-1] != len(text.encode()):
            return None
        offsets = accumulate(len(text[a:b].encode()) for a, b in pairwise([0, *(offset for offset, _ in edges)]))
        return [
            int(starts.searchsorted(offset) if is_end else starts.searchsorted(offset, "right") - 1)
            for (_, is_end), offset in zip(edges, offsets, strict=True)
        ]

    def _by_encoding(self, special: str, text: str, edges: list[_Edge], ids: Ids) -> Iterator[int]:
        """Find the edges among the ids by encoding the text up to each edge, and seeing how far the ids agree."""
        earlier = cut = 0
        for offset, is_end in edges:
            if offset in (0, len(text)):
                yield len(ids) if offset else 0
                continue
            found = self._onward(text, offset, ids, earlier, cut)
            cut, rest = found or _follow(self._ids_of(special, text[:offset]), ids, 0)
            earlier = offset
            yield self._past(rest, ids, cut) if is_end and rest else cut

    def _onward(self, text: str, offset: int, ids: Ids, earlier: int, cut: int) -> tuple[int, list[int]] | None:
        """Encode only from the previous edge on, so that a template without special tokens takes linear time.

        `earlier` is that edge's offset, and `cut` its position among the ids. Return what `_follow` does, or None if
        the short stretch does not give the same ids as the whole text.
        """
        if earlier <= _CONTEXT:
            return None
        context = self._ids_of("", text[earlier - _CONTEXT : earlier])
        stretch = self._ids_of("", text[earlier - _CONTEXT : offset])
        skipped = _common_length(context, stretch)
        if not skipped or not cut or stretch[skipped - 1] != ids[cut - 1]:
            return None
        cut, rest = _follow(stretch[skipped:], ids, cut)
        return (cut, rest) if len(rest) <= 2 else None

    def _past(self, rest: list[int], ids: Ids, cut: int) -> int:
        """Return the position after the ids from `cut` on that spell at least as much text as `rest` does."""
        decode = self._tokenizer.decode
        end = cut + 1
        length = len(decode(rest))
        while end < len(ids) and len(decode(ids[cut:end].tolist())) < length:
            end += 1
        return min(end, len(ids))

    def _ids_of(self, special: str, text: str) -> list[int]:
        """Encode a text as it is encoded after a special token or, without one, at the very start."""
        if (ids := self._known.get((special, text))) is None:
            ((found, _),) = self._tokenizer.encode_parts([["", special, text] if special else [text]])
            ids = found[bool(special) :].tolist()
            if len(text) <= 2 * _CONTEXT and len(self._known) < _REMEMBERED:
                self._known[special, text] = ids
        return ids


def _follow(stretch: list[int], ids: Ids, start: int) -> tuple[int, list[int]]:
    """Go through `ids` from `start` as long as they match. Return where that ends, and the rest of `stretch`."""
    count = _common_length(stretch, ids[start : start + len(stretch)].tolist())
    return start + count, stretch[count:]


def _common_length(first: list[int], second: list[int]) -> int:
    """Return the length of the common prefix of two lists."""
    if first == second:
        return len(first)
    differences = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
