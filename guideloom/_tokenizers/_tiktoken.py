"""tiktoken's encodings."""

from collections.abc import Sequence
from typing import Any

from guideloom._tokenizers._base import Ids, Tokenizer, digest
from guideloom._util import require


class Tiktoken(Tokenizer):
    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.name, self.vocab_size = f"tiktoken:{encoding.name}", encoding.n_vocab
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
