"""One text file as blocks of token ids, from any position in it."""

import io
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import xxhash

from guideloom._core import Ints
from guideloom._ingest.files import RECORDS, find_files, is_named_like, open_bytes, open_text, why_not_text
from guideloom._ingest.tokenizers import UserTokenizer
from guideloom._io import Url
from guideloom.config._text_tokens import blocks_of, encoded_pieces, pieces_of
from guideloom.errors import CheckpointError, RecordError
from guideloom.loader.engine import CursorState

_PART = 2**16  # Characters that are read at a time.
_UNDECODED = re.compile("[\udc80-\udcff]")
_UNREADABLE_PACKING = re.compile(r"\.(zip|lzma|lz4)$", re.IGNORECASE)
_BUILD = "make shards with `guideloom build`"


class TextSource:
    """What a `TextFileTokenDataset` reads from. A position is a character of the file, and the ids to skip there."""

    def __init__(self, path: str | os.PathLike[str], encoding: str | None, tokenizer: Any) -> None:
        files = find_files([path], None, {})
        if len(files) != 1:
            shown = Url(os.fspath(path)).path
            raise FileNotFoundError(f"{shown} is not one text file. For many, use `guideloom build`.")
        self.file = files[0]
        if _UNREADABLE_PACKING.search(self.file.name):
            raise RecordError(
                f"{self.file.name} is packed in a form that text_path does not read. Unpack it. A run that began on "
                "the packed file goes on with load_state_dict(state, strict=False)."
            )
        self._encoding = encoding
        self._user_tokenizer = UserTokenizer(tokenizer, prefer_encode=True)

    def blocks(self, size: int, start: CursorState) -> Iterator[tuple[Ints, CursorState]]:
        """Yield `size + 1` ids at every `size`-th id from a position on, each with the position after it."""
        character, skip = start
        is_empty = True
        with closing(self._text_parts(character)) as parts:
            for block in blocks_of(encoded_pieces(parts, self._user_tokenizer.encode, character), size, skip):
                is_empty = False
                yield block
        if is_empty and any(start):
            raise CheckpointError(
                f"The saved position lies beyond the end of {self.file.name}. To begin an epoch of it, call set_epoch."
            )

    @cached_property
    def state_entries(self) -> dict[str, Any]:
        """A state knows the file by its size and beginning, and the tokenizer by the ids of that beginning."""
        with closing(self._text_parts()) as parts:
            text = next(pieces_of(parts), "")
        return {
            "text_bytes": self.file.size or 0,
            "text_fingerprint": xxhash.xxh3_64_hexdigest(text.encode()),
            "tokenizer_fingerprint": xxhash.xxh3_64_hexdigest(
                self._user_tokenizer.encode(text).astype("<i8").tobytes()
            ),
        }

    @cached_property
    def flaws(self) -> tuple[str, ...]:
        """Why a new run must not read this file. A restored run goes on with the text that it began with."""
        name = self.file.name
        with open_bytes(self.file) as file:
            stream, _ = open_text(file, name, self._encoding)
            mistake = why_not_text(name, stream.peek())
        if mistake:
            return (f"{mistake} To read it just as it is, {_BUILD} and --format text.",)
        if is_named_like(RECORDS, name):
            return (f"{name} holds records, whose keys and quotes would be learned. Name it .txt, or {_BUILD}.",)
        return ()

    def _text_parts(self, start: int = 0) -> Generator[str, None, None]:
        """Yield the text from character `start` on. Every kind of line end becomes one newline."""
        name = self.file.name
        line = 1
        with open_bytes(self.file) as file:
            stream, encoding = open_text(file, name, self._encoding)
            text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
            while part := text.read(_PART):
                if self._encoding is None and "\0" in part:
                    raise RecordError(
                        f"{name} has NUL bytes, as UTF-16 and binary files do. Set `encoding`: to utf-16-le, say, or "
                        "to utf-8 to keep them."
                    )
                if not part.isascii() and (invalid := _UNDECODED.search(part)):
                    line += part.count("\n", 0, invalid.start())
                    what = f"byte {ord(invalid[0]) - 0xDC00:#x}" if encoding == "utf-8" else "a damaged character"
                    raise RecordError(
                        f"{name}, line {line:,}: {what} is not {encoding.upper()}. Correct it, or set `encoding`."
                    )
                line += part.count("\n")
                if start < len(part):
                    yield part[start:]
                start = max(0, start - len(part))
