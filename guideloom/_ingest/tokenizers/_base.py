"""The interface of a tokenizer, whichever library is behind it, and the simple tokenizers: bytes, ids and tiktoken."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._core import require
from guideloom.errors import RecordError

Ids: TypeAlias = NDArray[np.integer[Any]]


def digest(value: Any) -> str:
    """Hash a value that JSON can hold. Datasets and builds store these hashes, so the method must never change."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="deterministic"))


class Tokenizer(ABC):
    """Turns text into ids and back, and never truncates or pads. It is picklable, and safe to share between threads."""

    name: str
    fingerprint: str  # A hash of what decides a text's ids. Datasets store it, so its recipe must never change.
    vocab_size: int  # The highest id plus one, added tokens included.
    special_tokens: dict[str, int]
    eos_id: int | None = None
    prefix: tuple[int, ...] = ()  # What the tokenizer itself puts before a text, such as a BOS,
    suffix: tuple[int, ...] = ()  # and after it.
    definition: bytes | None = None  # A tokenizer.json, where there is one.

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Return each text's ids, without prefix or suffix. Text that spells a special token stays text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of ids, with special tokens spelled out. The ids must be below `vocab_size`."""

    def decode_within(self, ids: Sequence[int]) -> str:
        """Return the text that ids add in mid-text. At a text's start, some ids lose their leading space."""
        return self.decode(ids)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id and that loaders widen for an embedding."""
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    def identity(self) -> dict[str, Any]:
        """Return what a dataset stores as its "tokenizer" attribute."""
        return {name: getattr(self, name) for name in ("name", "fingerprint", "vocab_size", "eos_id")}

    def token_id(self, token: str) -> int | None:
        """Return the id of a token, or None if the tokenizer has no such token."""
        return self.special_tokens.get(token)

    def encode_markup(self, texts: Sequence[str]) -> list[Ids]:
        """Encode as the library does by default. With Hugging Face, text that spells a special token is that token."""
        return self.encode(texts)

    def encode_parts(self, texts: Sequence[Sequence[str]]) -> list[tuple[Ids, list[int]]]:
        """Encode texts that are each given as parts: plain text and a special token by turns, with text at both ends.

        Return each text's ids, and the positions of its special tokens among the ids.
        """
        plain = iter(self.encode([part for parts in texts for part in parts[::2]]))
        found: list[tuple[Ids, list[int]]] = []
        for parts in texts:
            pieces: list[Any] = [
                [self.special_tokens[part]] if at % 2 else next(plain) for at, part in enumerate(parts)
            ]
            ends = list(accumulate(map(len, pieces)))
            found.append((np.concatenate(pieces, dtype=np.int64), ends[:-1:2]))
        return found

    @cached_property
    def byte_lengths(self) -> Ids | None:
        """How many bytes of UTF-8 each id stands for, if that is known."""
        return None

    def named_tokens(self) -> dict[str, str]:
        """Return the tokens that templates know by a name, such as "bos_token"."""
        return {}

    def chat_templates(self) -> dict[str, str]:
        """Return the templates that came with the tokenizer, by name. A single template is named "default"."""
        return {}

    def use_threads(self, count: int) -> None:  # noqa: B027
        """Limit the library's threads. The limit holds for the whole process, so set it only in our own workers."""


class ByteTokenizer(Tokenizer):
    """The bytes of UTF-8 as ids 0 to 255, and 256 for the end of a text."""

    name = "bytes"
    fingerprint = digest("bytes")
    vocab_size = 257
    eos_id = 256

    def __init__(self) -> None:
        self.special_tokens = {"<|endoftext|>": 256}

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        characters = np.asarray(ids, "<u2").tobytes().decode("utf-16-le")  # One for each id.
        return characters.replace(chr(256), "<|endoftext|>").encode("latin-1").decode(errors="replace")


class IdsOnly(Tokenizer):
    """Stands for a tokenizer that is not at hand, of which only the size is known."""

    def __init__(self, vocab_size: int) -> None:
        self.name = f"ids:{vocab_size}"
        self.vocab_size = vocab_size
        self.special_tokens = {}
        self.fingerprint = digest(self.name)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        if texts:
            raise RecordError(f"the tokenizer {self.name} takes lists of ids, not text")
        return []

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


class Tiktoken(Tokenizer):
    """A `tiktoken.Encoding`."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.name = f"tiktoken:{encoding.name}"
        self.vocab_size = encoding.n_vocab
        self.special_tokens = {token: encoding.encode_single_token(token) for token in encoding.special_tokens_set}
        self.eos_id = self.special_tokens.get("<|endoftext|>")
        self.fingerprint = digest([encoding._pat_str, sorted(encoding._mergeable_ranks.items()), self.special_tokens])

    @classmethod
    def named(cls, name: str) -> "Tiktoken":
        tiktoken = require("tiktoken", "text")
        if name not in (known := tiktoken.list_encoding_names()):
            raise ValueError(f"tiktoken has no encoding {name!r}. It has {', '.join(known)}.")
        return cls(tiktoken.get_encoding(name))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [self._encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._spelling, ids)).decode(errors="replace")

    def _spelling(self, id: int) -> bytes:
        try:
            return bytes(self._encoding.decode_single_token_bytes(id))
        except KeyError:  # The ids have gaps.
            return b"<%d>" % id
