"""The two built-in datasets of next-token samples.

Users save them with `torch.save`, which stores the paths of classes. So both go by their public path, and are saved
without any private class. Files of 0.1.0 and 0.2.0 name this module, so `SyntheticTokenDataset` must stay here.
"""

import operator
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, SupportsIndex, TypeAlias

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from guideloom._core import whole_number
from guideloom._ingest.files import checked_encoding
from guideloom.config._text_source import TextSource
from guideloom.config._text_tokens import CharTokenizer
from guideloom.loader.engine import CursorState
from guideloom.views import fingerprint_of, refuse_flaws

Sample: TypeAlias = dict[str, torch.Tensor]


def _sample(tokens: torch.Tensor) -> Sample:
    return {"input_ids": tokens[:-1].clone(), "labels": tokens[1:].clone()}


class SyntheticTokenDataset(Dataset[Sample]):
    """Samples of `block_size` random `input_ids`, and as `labels` the token after each. Both are int64."""

    __module__ = "guideloom.config"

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


@fingerprint_of.register
def _synthetic_fingerprint(data: SyntheticTokenDataset) -> str:
    """Checkpoints store this."""
    return f"synthetic, block_size {data.block_size}, vocab_size {data.vocab_size}, seed {data.seed}"


class TextFileTokenDataset(IterableDataset[Sample]):
    """A text file's tokens in blocks: `block_size` `input_ids`, and as `labels` the token after each.

    The ids are those of the whole file, although it is read a part at a time. The last block may be shorter. Without a
    `tokenizer`, `CharTokenizer(vocab_size)` is used. In torch's own `DataLoader`, each worker takes a share.
    `encoding` is for a file that has no byte-order mark and is not UTF-8.
    """

    __module__ = "guideloom.config"

    def __init__(
        self,
        path: str | os.PathLike[str],
        block_size: int,
        tokenizer: Any = None,
        vocab_size: int = 256,
        *,
        encoding: str | None = None,
    ) -> None:
        self.path = path
        self.encoding = checked_encoding(encoding)
        self.block_size = whole_number("block_size", block_size, 1)
        self.tokenizer = CharTokenizer(vocab_size) if tokenizer is None else tokenizer
        self._text_source = TextSource(path, self.encoding, self.tokenizer)

    def __iter__(self) -> Iterator[Sample]:
        refuse_flaws(self._text_source.flaws)
        worker = get_worker_info()
        first, step = (0, 1) if worker is None else (worker.id, worker.num_workers)
        return (sample for sample, _ in islice(self._samples_from((0, 0)), first, None, step))

    def _samples_from(self, start: CursorState) -> Iterator[tuple[Sample, CursorState]]:
        """Yield the samples from a position on, each with the position after it."""
        for block, position in self._text_source.blocks(self.block_size, start):
            yield _sample(torch.from_numpy(block)), position

    def __getstate__(self) -> dict[str, Any]:
        """Save the file's address in the place of the source. A local address is an absolute path."""
        return vars(self) | {"_text_source": self._text_source.file.address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._text_source = TextSource(state["_text_source"], self.encoding, self.tokenizer)
