"""Loading a `Tokenizer` from what a user gives: a name, a path or a library's object."""

import os
import re
from pathlib import Path
from typing import Any

from guideloom._core import whole_number
from guideloom._ingest.tokenizers._base import ByteTokenizer, IdsOnly, Tiktoken, Tokenizer
from guideloom._ingest.tokenizers._huggingface import HuggingFace


def load_tokenizer(given: Any, eos_token: str | int | None = None) -> Tokenizer:
    """Load a tokenizer by name, file or folder, or wrap an object of tokenizers, transformers or tiktoken.

    No name makes this run code, so a name may come from stored data. `eos_token`, as text or as an id, replaces the
    tokenizer's own end-of-text.
    """
    tokenizer = _named(os.fspath(given)) if isinstance(given, str | os.PathLike) else _wrapped(given)
    if isinstance(eos_token, str):
        tokenizer.eos_id = tokenizer.token_id(eos_token)
        if tokenizer.eos_id is None:
            raise ValueError(
                f"The tokenizer {tokenizer.name!r} has no token {eos_token!r}. "
                f"Its special tokens include {sorted(tokenizer.special_tokens)[:10]}."
            )
    elif eos_token is not None:
        tokenizer.eos_id = whole_number("eos_token", eos_token, 0, tokenizer.vocab_size - 1)
    return tokenizer


def _named(name: str) -> Tokenizer:
    if name == "bytes":
        return ByteTokenizer()
    if size := re.fullmatch(r"ids:([0-9]+)", name):
        return IdsOnly(whole_number("The size in ids:SIZE", int(size[1]), 1, 2**32))
    if name.startswith("tiktoken:"):
        return Tiktoken.named(name.removeprefix("tiktoken:"))
    path = Path(os.path.expanduser(name))
    if path.exists() or name.endswith(".json") or name.startswith(("/", ".", "~")):
        return HuggingFace.from_path(path)
    if re.fullmatch(r"[a-z]+[0-9]+k_(base|edit|harmony)", name):
        return Tiktoken.named(name)
    return HuggingFace.from_hub(name)


def _wrapped(given: Any) -> Tokenizer:
    if hasattr(given, "encode_ordinary"):
        return Tiktoken(given)
    if hasattr(getattr(given, "backend_tokenizer", given), "to_str"):
        return HuggingFace.from_object(given)
    raise TypeError(
        "tokenizer must be a name, a path, a tokenizers.Tokenizer, a fast tokenizer of transformers or a "
        f"tiktoken.Encoding, not {type(given).__name__}."
    )
