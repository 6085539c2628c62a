"""The two built-in datasets of next-token samples."""

import operator
import os
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any, SupportsIndex, TypeAlias

import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from guideloom._engine import State
from guideloom._tokenizers import Encoder
from guideloom._util import whole_number
from guideloom.config._text_file import TextFile
from guideloom.config._tokens import CharTokenizer, blocks_of, encoded_pieces, pieces_of
from guideloom.errors import CheckpointError

Sample: TypeAlias = dict[str, torch.Tensor]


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


class TextFileTokenDataset(IterableDataset[Sample]):
    """A text file's tokens in blocks: `block_size` `input_ids`, and as `labels` the token after each.

    The ids are those of the whole file, although it is read a part at a time. The last block may be shorter. Without a
    `tokenizer`, `CharTokenizer(vocab_size)` is used. In torch's own `DataLoader`, each worker takes a share.
    """

    def __init__(
        self, path: str | os.PathLike[str], block_size: int, tokenizer: Any = None, vocab_size: int = 256
    ) -> None:
        self.path, self._file = path, TextFile(path)
        self.block_size = whole_number("block_size", block_size, 1)
        self.tokenizer = CharTokenizer(vocab_size) if tokenizer is None else tokenizer
        self._encoder = Encoder(self.tokenizer, prefer_encode=True)

    def __iter__(self) -> Iterator[Sample]:
        worker = get_worker_info()
        first, step = (0, 1) if worker is None else (worker.id, worker.num_workers)
        return (sample for sample, _ in islice(self._items((0, 0)), first, None, step))

    def _items(self, start: State) -> Iterator[tuple[Sample, State]]:
        """Yield the samples from a state on: a character of the file, and how many ids to skip from there."""
        character, skip = start
        state = None
        with closing(self._file.parts(character)) as parts:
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
        with closing(self._file.parts()) as parts:
            text = next(pieces_of(parts), "")
        return {
            "text_bytes": self._file.size(),
            "text_fingerprint": xxhash.xxh3_64_hexdigest(text.encode()),
            "tokenizer_fingerprint": xxhash.xxh3_64_hexdigest(self._encoder.encode(text).astype("<i8").tobytes()),
            "block_size": self.block_size,
        }
