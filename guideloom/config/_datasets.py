"""The two built-in datasets of next-token samples."""

import io
import lzma
import operator
import os
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, SupportsIndex, TypeAlias

import torch
import xxhash
from fsspec.compression import compr
from fsspec.utils import infer_compression
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from guideloom._core import whole_number
from guideloom._ingest.files import (
    COMPRESSED,
    RECORDS,
    InputFile,
    checked_encoding,
    chunks_of,
    find_files,
    first_few,
    is_clutter,
    is_named_like,
    open_bytes,
    open_text,
    stream_of,
    why_not_text,
)
from guideloom._ingest.tokenizers import Encoder
from guideloom._io import Url
from guideloom.config._text_file import TextFile
from guideloom.config._tokens import CharTokenizer, blocks_of, encoded_pieces, pieces_of
from guideloom.errors import CheckpointError, RecordError
from guideloom.loader.engine import State
from guideloom.views import refuse_flaws

Sample: TypeAlias = dict[str, torch.Tensor]

_PART = 2**16  # Characters that are read at a time.
_UNDECODED = re.compile("[\udc80-\udcff]")
_BUILD = "make shards with `guideloom build`"


def _sample(tokens: torch.Tensor) -> Sample:
    return {"input_ids": tokens[:-1].clone(), "labels": tokens[1:].clone()}


class SyntheticTokenDataset(Dataset[Sample]):
    """Samples of `block_size` random `input_ids`, and as `labels` the token after each. Both are int64."""

    def __init__(
        self, num_samples: int = 10_000, block_size: int = 128, vocab_size: int = 512, seed: int = 1234
    ) -> None:
        self.num_samples = whole_number("num_samples", num_samples, 1)
        self.block_size = whole_number("block_size", block_size, 1)
        self.vocab_size = whole_number("vocab_size", vocab_size, 1)
        self.seed = whole_number("seed", seed)

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, index: SupportsIndex) -> Sample:
        number = operator.index(index)
        if not -self.num_samples <= number < self.num_samples:
            raise IndexError(f"Index {number:,} is out of range for {self.num_samples:,} samples.")
        generator = torch.Generator().manual_seed(self.seed + number % self.num_samples)
        return _sample(torch.randint(self.vocab_size, (self.block_size + 1,), generator=generator))

    def _guideloom_fingerprint(self) -> str:
        return f"synthetic, block_size {self.block_size}, vocab_size {self.vocab_size}, seed {self.seed}"


def _one_file(path: str | os.PathLike[str]) -> InputFile:
    files = find_files([path], None, {})
    if len(files) != 1:
        raise FileNotFoundError(f"{Url(os.fspath(path)).path} is not one text file. For many, use `guideloom build`.")
    return files[0]


class TextFileTokenDataset(IterableDataset[Sample]):
    """A text file's tokens in blocks: `block_size` `input_ids`, and as `labels` the token after each.

    The ids are those of the whole file, although it is read a part at a time. The last block may be shorter. Without a
    `tokenizer`, `CharTokenizer(vocab_size)` is used. In torch's own `DataLoader`, each worker takes a share.
    `encoding` is for a file that has no byte-order mark and is not UTF-8.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        block_size: int,
        tokenizer: Any = None,
        vocab_size: int = 256,
        *,
        encoding: str | None = None,
    ) -> None:
        self.path, self._file = path, _one_file(path)
        self.encoding = checked_encoding(encoding)
        self.block_size = whole_number("block_size", block_size, 1)
        self.tokenizer = CharTokenizer(vocab_size) if tokenizer is None else tokenizer
        self._encoder = Encoder(self.tokenizer, prefer_encode=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_file"], TextFile):
            self._file = _one_file(state["_file"].local_path() or self.path)
            self.encoding = None

    def __iter__(self) -> Iterator[Sample]:
        refuse_flaws(self._flaws)
        worker = get_worker_info()
        first, step = (0, 1) if worker is None else (worker.id, worker.num_workers)
        return (sample for sample, _ in islice(self._items((0, 0)), first, None, step))

    def _items(self, start: State) -> Iterator[tuple[Sample, State]]:
        """Yield the samples from a state on: a character of the file, and how many ids to skip from there."""
        character, skip = start
        state = None
        with closing(self._parts(character)) as parts:
            pieces = encoded_pieces(parts, self._encoder.encode, character)
            for block, state in blocks_of(pieces, self.block_size, skip):
                yield _sample(torch.from_numpy(block)), state
        if state is None and any(start):
            raise CheckpointError(
                f"The saved position lies beyond the end of {self._file.name}. To begin an epoch of it, call set_epoch."
            )

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """Know the file by its size and beginning, and the tokenizer by what it makes of that."""
        with closing(self._parts()) as parts:
            text = next(pieces_of(parts), "")
        return {
            "text_bytes": self._file.size or 0,
            "text_fingerprint": xxhash.xxh3_64_hexdigest(text.encode()),
            "tokenizer_fingerprint": xxhash.xxh3_64_hexdigest(self._encoder.encode(text).astype("<i8").tobytes()),
            "block_size": self.block_size,
        }

    @cached_property
    def _flaws(self) -> tuple[str, ...]:
        """Say why a new run must not read this file. A restored run goes on with the text that it began with."""
        name = self._file.name
        with self._unpacked() as (file, members):
            mistake = why_not_text(name, open_text(file, name, self.encoding)[0].peek())
        if len(members) > 1:
            return (f"text_path reads one file, but {name} holds {first_few(members)}. Unpack it, and {_BUILD}.",)
        if not mistake and is_named_like(RECORDS, name):
            return (f"{name} holds records, whose keys and quotes would be learned. Name it .txt, or {_BUILD}.",)
        return (f"{mistake} To read it just as it is, {_BUILD} and --format text.",) if mistake else ()

    @contextmanager
    def _unpacked(self) -> Iterator[tuple[io.BufferedReader, list[str]]]:
        """Undo a packing that only the name tells, such as .zip or .lz4. Give the names of a zip's files too."""
        name, members = self._file.name, []
        packing = None if COMPRESSED.search(name) else infer_compression(name)
        try:
            with ExitStack() as stack:
                file: Any = stack.enter_context(open_bytes(self._file, seekable=packing == "zip"))
                if packing == "zip":
                    archive = stack.enter_context(zipfile.ZipFile(file))
                    members = [each for each in archive.namelist() if not each.endswith("/") and not is_clutter(each)]
                    file = stack.enter_context(archive.open(members[0])) if members else io.BytesIO()
                elif packing:
                    file = stack.enter_context(compr[packing](file, mode="rb"))
                yield stream_of(chunks_of(file)), members
        except (EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
            raise RecordError(f"{name} is damaged or cut short ({error}). Copy it again.") from None

    def _parts(self, start: int = 0) -> Generator[str, None, None]:
        """Yield the text from character `start` on. Every kind of line end becomes one newline."""
        name, line = self._file.name, 1
        with self._unpacked() as (file, _):
            stream, encoding = open_text(file, name, self.encoding)
            text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
            while part := text.read(_PART):
                if self.encoding is None and "\0" in part:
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
