"""Hugging Face tokenizers, on `tokenizers` 0.x and 1.x. Only JSON and template files are read, never a model's code."""

import os
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain, groupby
from operator import add
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import msgspec
import numpy as np

from guideloom._core import require
from guideloom._ingest.tokenizers import _hub
from guideloom._ingest.tokenizers._base import Ids, Tokenizer, digest
from guideloom.errors import RecordError

_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}
_HIDDEN, _ALIAS = "\U0010fffe", "\U0010ffff"  # Unicode keeps these for a program's internal use.
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")

# Releases spell the same normalizer or splitting rule in different ways, so a fingerprint takes their effect on these
# texts instead. Stored fingerprints depend on them: they must never change.
_PROBES = (
    "The loom's 12345 threads WEREN'T cut; they'll hold 3.14 kg!",
    " two  spaces,\ta tab\n\nand lines \r\n    if (x_y[0] != camelCase) {",
    "Caf\u00e9 cafe\u0301 \ufb01n \uff21\u00b2 Stra\u00dfe \u0416\u0443\u043a \u7e54\u6a5f \ud55c\uae00 \U0001f9f5 ",
)


class _Aliased(NamedTuple):
    loaded: Any  # The library's tokenizer.
    aliases: dict[str, str]  # Of each special token.
    real_ids: Ids  # For each id of `loaded`, the real id. An alias has the bitwise inverse of its token's id.
    separable: bool  # Whether a text may be cut before an alias without changing its ids.


class HuggingFace(Tokenizer):
    """A tokenizer of the `tokenizers` library.

    `definition` is its tokenizer.json. `companion` reads a file beside that by name, and gives None for a missing file.
    """

    def __init__(self, name: str, definition: bytes, companion: Callable[[str], bytes | None]) -> None:
        self.name, self.definition, self._companion = name, definition, companion
        self._library = require("tokenizers", "text")
        self._compiles = hasattr(self._library.Tokenizer, "compile")  # Only from 1.0 on.
        spec = self._spec()
        self._plain = self._load(spec, specials_as_text=True)
        added = self._plain.added_tokens if self._compiles else self._plain.get_added_tokens_decoder()
        self.special_tokens = {token.content: id for id, token in added.items() if token.special}
        self._added = {id: token.content for id, token in added.items()}
        self._is_byte_level = (spec.get("decoder") or {}).get("type") == "ByteLevel"
        vocabulary = self._plain.get_vocab()
        self.prefix, self.suffix = self._affixes(vocabulary)
        self.vocab_size = max([*vocabulary.values(), *self.prefix, *self.suffix], default=0) + 1
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"].get("merges", ())]
        self.fingerprint = digest([vocabulary, merges, list(map(self._probe, _PROBES))])
        hidden = _without_special_pieces(spec, self.special_tokens)
        self._text_spec = msgspec.json.encode(hidden or spec)  # As JSON, which is far smaller than its objects.
        self._for_text = self._load(hidden, specials_as_text=True) if hidden else self._plain

    @classmethod
    def from_path(cls, path: Path) -> Self:
        file = path / "tokenizer.json" if path.is_dir() else path
        if not file.is_file():
            raise FileNotFoundError(f"There is no tokenizer file at {file}. Give a tokenizer.json, or its folder.")

        def companion(name: str) -> bytes | None:
            beside = file.parent / name
            return beside.read_bytes() if file.name == "tokenizer.json" and beside.is_file() else None

        return cls(Path(os.path.abspath(path)).name, file.read_bytes(), companion)._configured()

    @classmethod
    def from_hub(cls, name: str) -> Self:
        require("tokenizers", "text")
        return cls(name, _hub.definition(name), partial(_hub.companion, name))._configured()

    @classmethod
    def from_object(cls, given: Any) -> Self:
        """Copy a `tokenizers.Tokenizer`, or a tokenizer of transformers, so that its settings stay as they are."""
        config = {key: getattr(given, key, None) for key in ("chat_template", *_NAMED_TOKENS)}
        files = {"tokenizer_config.json": msgspec.json.encode(config, enc_hook=str)}
        name = str(getattr(given, "name_or_path", "") or "tokenizer.json")
        definition = getattr(given, "backend_tokenizer", given).to_str().encode()
        return cls(Path(name).name if os.path.exists(name) else name, definition, files.get)._configured()

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        return self._encode(self._for_text, texts, specials_as_text=True)

    def encode_markup(self, texts: Sequence[str]) -> list[Ids]:
        return self._encode(self._markup, texts, specials_as_text=False)

    def encode_parts(self, texts: Sequence[Sequence[str]]) -> list[tuple[Ids, list[int]]]:
        loaded, aliases, real_ids, separable = self._aliased
        # Each special token starts a piece. Pieces that recur, such as system prompts, are encoded once.
        split = [[parts[0], *map(add, map(aliases.get, parts[1::2]), parts[2::2])] for parts in texts]
        if any(_ALIAS in plain for parts in texts for plain in parts[::2]):
            raise RecordError("it holds the noncharacter U+10FFFF")
        split = split if separable else [["".join(pieces)] for pieces in split]
        distinct = list(dict.fromkeys(chain.from_iterable(split)))
        ids_of = dict(zip(distinct, self._encode(loaded, distinct, specials_as_text=True), strict=True))
        found = [real_ids[np.concatenate([ids_of[piece] for piece in pieces])] for pieces in split]
        return [(np.where(ids < 0, ~ids, ids), (ids < 0).nonzero()[0].tolist()) for ids in found]

    @cached_property
    def byte_lengths(self) -> Ids | None:
        if not self._is_byte_level:
            return None
        vocabulary = self._plain.get_vocab()
        lengths = np.zeros(self.vocab_size, np.int64)
        lengths[list(vocabulary.values())] = list(map(len, vocabulary))  # It spells each byte as one character.
        lengths[list(self._added)] = [len(text.encode()) for text in self._added.values()]
        return lengths

    def decode(self, ids: Sequence[int]) -> str:
        text = str(self._plain.decode(list(ids), skip_special_tokens=False))
        if "\N{REPLACEMENT CHARACTER}" in text and self._byte_ids:
            return str(self._plain.decode(self._with_whole_characters(ids), skip_special_tokens=False))
        return text

    def decode_within(self, ids: Sequence[int]) -> str:
        lead, lead_text = self._lead
        return self.decode([*lead, *ids])[len(lead_text) :]

    @cached_property
    def _lead(self) -> tuple[list[int], str]:
        """A token to stand for the text before some ids, and its spelling."""
        ids = self._probe("a")[-1:]
        return ids, self.decode(ids)

    @cached_property
    def _byte_ids(self) -> list[int]:
        """The ids of the bytes from 128 on, if the tokenizer spells rare characters in such tokens, as Llama 2 does."""
        ids = [self.token_id(f"<0x{byte:02X}>") for byte in range(128, 256)]
        return [] if None in ids else cast(list[int], ids)

    def _with_whole_characters(self, ids: Sequence[int]) -> list[int]:
        """Replace the bytes of cut characters. For one such byte, the library would blot out its whole run of bytes."""
        byte_of = {id: byte for byte, id in enumerate(self._byte_ids, 128)}
        mended: list[int] = []
        for are_bytes, run in groupby(ids, byte_of.__contains__):
            if are_bytes:
                text = bytes(byte_of[id] for id in run).decode(errors="replace")
                mended += [self._byte_ids[byte - 128] for byte in text.encode()]
            else:
                mended += run
        return mended

    def token_id(self, token: str) -> int | None:
        id: int | None = self._plain.token_to_id(token)
        return id

    def named_tokens(self) -> dict[str, str]:
        return {key: token for key in _NAMED_TOKENS if (token := _spelling(self._config.get(key)))}

    def chat_templates(self) -> dict[str, str]:
        if default := self._companion("chat_template.jinja"):
            files = {"default": default, "tool_use": self._companion("additional_chat_templates/tool_use.jinja")}
            return {name: data.decode("utf-8-sig") for name, data in files.items() if data}
        templates = self._config.get("chat_template") or self._json("chat_template.json").get("chat_template")
        if isinstance(templates, list):
            return {entry["name"]: entry["template"] for entry in templates}
        if isinstance(templates, dict):
            return templates
        return {"default": templates} if templates else {}

    def use_threads(self, count: int) -> None:
        if self._compiles:
            self._library.set_max_threads(count)
        elif count > 1:
            os.environ["RAYON_NUM_THREADS"] = str(count)
            os.environ.pop("TOKENIZERS_PARALLELISM", None)  # If "true", a fork would wait for its parent's threads.
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def _spec(self) -> dict[str, Any]:
        """Parse the definition, with truncation, padding and dropout turned off."""
        try:
            spec = msgspec.json.decode((self.definition or b"").decode("utf-8-sig"), type=dict[str, Any])
            if spec["model"].get("dropout"):  # It would make the ids random.
                spec["model"]["dropout"] = None
        except (msgspec.DecodeError, UnicodeError, RecursionError, KeyError, AttributeError) as error:
            raise self._unreadable(error) from None
        return spec | {"truncation": None, "padding": None}

    def _load(self, spec: dict[str, Any], *, specials_as_text: bool) -> Any:
        try:
            loaded = self._library.Tokenizer.from_str(msgspec.json.encode(spec).decode())
            if self._compiles:
                return loaded.compile()
        except Exception as error:  # The library raises plain Exceptions.
            raise self._unreadable(error) from None
        loaded.encode_special_tokens = specials_as_text
        return loaded

    def _unreadable(self, error: Exception) -> ValueError:
        return ValueError(
            f"The tokenizer {self.name!r} is not a tokenizer.json that tokenizers {self._library.__version__} can "
            f"read ({type(error).__name__}: {str(error)[:200]}). transformers' save_pretrained writes one."
        )

    @cached_property
    def _markup(self) -> Any:
        """The library's tokenizer in its default mode, in which text that spells a special token is that token."""
        return self._plain if self._compiles else self._load(self._spec(), specials_as_text=False)

    @cached_property
    def _aliased(self) -> _Aliased:
        """A tokenizer that takes special tokens as text, but knows an alias for each special token.

        With it, a template's special tokens count as tokens, while the same spelling in a message stays text.
        """
        spec = msgspec.json.decode(self._text_spec, type=dict[str, msgspec.Raw])
        listed = msgspec.json.decode(spec.get("added_tokens", b"[]"))
        aliases = {token: f"{_ALIAS}{id}{_ALIAS}" for token, id in self.special_tokens.items()}
        tokens = [token for token in listed if token["content"].removeprefix(_HIDDEN) in aliases]
        added = [
            token
            | {"id": id, "content": aliases[token["content"].removeprefix(_HIDDEN)]}
            | {"special": False, "normalized": False}
            for id, token in enumerate(tokens, self.vocab_size)
        ]
        loaded = self._load({**spec, "added_tokens": [*listed, *added]}, specials_as_text=True)
        real_ids = np.arange(self.vocab_size + len(added))
        for token, alias in aliases.items():
            real_ids[loaded.token_to_id(alias)] = ~self.special_tokens[token]
        separable = not any(token["lstrip"] or token["single_word"] for token in tokens)
        return _Aliased(loaded, aliases, real_ids, separable)

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._json("tokenizer_config.json")

    def _json(self, file: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode((self._companion(file) or b"{}").decode("utf-8-sig"), type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ValueError(f"The {file} of {self.name!r} is damaged: {error}.") from None

    def _encode(self, loaded: Any, texts: Sequence[str], *, specials_as_text: bool) -> list[Ids]:
        if self._compiles:
            found = loaded.encode_batch(texts, add_special_tokens=False, encode_special_tokens=specials_as_text)
            return cast(list[Ids], [np.from_dlpack(encoding.ids_dlpack) for encoding in found])
        found = loaded.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in found]

    def _probe(self, text: str, *, affixes: bool = False) -> list[int]:
        """Encode one text without starting the library's threads, which a forked worker could not use."""
        try:
            return list(self._plain.encode(text, add_special_tokens=affixes).ids)
        except Exception:  # A vocabulary with no token for unknown words.
            return []

    def _affixes(self, vocabulary: dict[str, int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the ids that the post-processor puts before and after a text."""
        for text in chain("a", vocabulary):
            if text not in self.special_tokens and (bare := self._probe(text)):
                full = self._probe(text, affixes=True)
                start = next(at for at in range(len(full)) if full[at : at + len(bare)] == bare)
                return tuple(full[:start]), tuple(full[start + len(bare) :])
        return (), ()

    def _configured(self) -> Self:
        """Add the tokens that only tokenizer_config.json lists, as transformers does, and find the end-of-text."""
        listed = self._config.get("added_tokens_decoder") or {}
        added = [
            {"id": int(id), "content": text} | {flag: token.get(flag, off) for flag, off in _TOKEN_FLAGS.items()}
            for id, token in sorted(listed.items(), key=lambda entry: int(entry[0]))
            if isinstance(token, dict) and (text := _spelling(token)) and self.token_id(text) is None
        ]
        if not added:
            return self._with_eos()
        spec = self._spec()
        spec["added_tokens"] = [*spec.get("added_tokens", ()), *added]
        return type(self)(self.name, msgspec.json.encode(spec), self._companion)._with_eos()

    def _with_eos(self) -> Self:
        """Choose the end-of-text: the config's, or else the id that the tokenizer appends, or else a usual token."""
        stated = self.token_id(_spelling(self._config.get("eos_token")) or "")
        candidates = (stated, *self.suffix[-1:], *map(self.token_id, _USUAL_EOS))
        self.eos_id = next((id for id in candidates if id is not None), None)
        return self

    @cached_property
    def _packed(self) -> bytes:
        return zlib.compress(self.definition or b"", 1)

    def __reduce__(self) -> tuple[Any, ...]:
        # By content, since a worker may have neither the file nor a way to the Hub.
        return _unpack, (self.name, self._packed, self.eos_id)


@lru_cache(maxsize=2)  # A worker is sent the tokenizer with every task, and loading it can take seconds.
def _unpack(name: str, packed: bytes, eos_id: int | None) -> HuggingFace:
    tokenizer = HuggingFace(name, zlib.decompress(packed), lambda _: None)
    tokenizer.eos_id = eos_id
    return tokenizer


def _without_special_pieces(spec: dict[str, Any], specials: dict[str, int]) -> dict[str, Any] | None:
    """Rename the special tokens of a Unigram model. They are among its pieces, so it would find them in any text."""
    if not specials or not isinstance(pieces := spec["model"].get("vocab"), list):
        return None
    names = {token: _HIDDEN + token for token in specials}
    model = spec["model"] | {"vocab": [[names.get(piece, piece), score] for piece, score in pieces]}
    added = [token | {"content": names.get(token["content"], token["content"])} for token in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added}


def _spelling(token: Any) -> str | None:
    """Return the text of a token in a config, which gives it as a string or as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
