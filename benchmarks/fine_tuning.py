"""Padded batches against Hugging Face datasets with TRL's collators, and padding against transformers' sampler.

    python benchmarks/fine_tuning.py [--tokens N] [--rounds N]

Records have log-normal lengths and a vocabulary of 128,000, and their first third is a prompt. Both sides read them
tokenized, from the page cache, in one process without workers, and give shuffled batches of int64 tensors. datasets
runs in each of its formats, and the fastest counts. The first batches of both sides are compared before any timing.
"""

import argparse
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from _harness import in_memory, interleaved, scratch, seconds, table, target
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import guideloom as gl

MAX_LENGTH = 4096
FORMATS = {"lists": None, "NumPy": "numpy", "torch": "torch"}
MASKED = [("tokens", "u4"), ("loss_mask", "u1")]
PAIRED = [*MASKED, ("rejected", "u1"), ("rejected_mask", "u1")]


def lengths_of(median: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(np.log(median), 0.8, count).clip(6, MAX_LENGTH).astype(int)


def random_ids(rng: np.random.Generator, length: int) -> np.ndarray:
    return rng.integers(1, 128_000, length, np.int32)


def conversations(lengths: Iterable[int]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each record as we store it, and as TRL does."""
    rng = np.random.default_rng(1)
    for length in lengths:
        ids, learned = random_ids(rng, length), np.arange(length) >= length // 3
        yield {"tokens": ids, "loss_mask": learned}, {"input_ids": ids, "labels": np.where(learned, ids, -100)}


def pairs(lengths: Iterable[int]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    rng = np.random.default_rng(1)
    for length in lengths:
        prompt, chosen, rejected = (random_ids(rng, size) for size in (length // 3, length * 2 // 3, length // 2))
        parts = [prompt, chosen, prompt, rejected]
        part = np.arange(4).repeat([len(each) for each in parts])
        masks = {"loss_mask": part == 1, "rejected": part >= 2, "rejected_mask": part == 3}
        theirs = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        yield {"tokens": np.concatenate(parts), **masks}, theirs


def stored(path: Path, dtype: Any, records: Iterable[dict[str, Any]]) -> Any:
    storage = gl.StreamStorage(path, gl.StreamNumpyFormat(dtype))
    with storage.sync_writer() as writer:
        for record in records:
            writer.append(0, record)
    return storage


def check_equal(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    if "chosen_input_ids" not in ours:
        assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
        return
    for half, side in enumerate(("chosen", "rejected")):
        ids, learned = ours[f"{side}_input_ids"], ours[f"{side}_labels"] != -100
        rows = slice(half * len(ids), (half + 1) * len(ids)), slice(ids.shape[1])
        assert torch.equal(ids, theirs["input_ids"][rows]) and torch.equal(learned, theirs["completion_mask"][rows] > 0)


def samples_per_second(loader: Any, batch_size: int, steps: int) -> float:
    count = 0

    def read() -> None:
        nonlocal count
        count = sum(batch_size for _ in islice(loader, steps))

    time = seconds(read)
    return count / time


def speed(median: int, batch_size: int, are_pairs: bool, tokens: int, rounds: int) -> None:
    lengths = lengths_of(median, tokens // median // (1 + are_pairs))
    our_records, their_records = zip(*(pairs if are_pairs else conversations)(lengths), strict=True)
    with scratch() as folder:
        storage = stored(folder / "ours", PAIRED if are_pairs else MASKED, our_records)
        datasets.Dataset.from_list(list(their_records)).save_to_disk(folder / "theirs")
        theirs = datasets.load_from_disk(folder / "theirs")
        if are_pairs:
            view, collator = (
                gl.PreferenceDataset(storage, MAX_LENGTH, overflow="truncate"),
                DataCollatorForPreference(0),
            )
        else:
            view, collator = (
                gl.PaddedDataset(storage, MAX_LENGTH, shift_labels=False, overflow="truncate"),
                DataCollatorForLanguageModeling(0),
            )
        ours = partial(gl.StatefulDataLoader, view, local_batch_size=batch_size, device="cpu")
        peer = partial(DataLoader, batch_size=batch_size, collate_fn=collator, drop_last=True)

        steps = len(lengths) // batch_size
        contenders = {"GuideLoom": partial(samples_per_second, ours(shuffle=True), batch_size, steps)}
        for name, form in FORMATS.items():
            if are_pairs and form:  # TRL's collator joins a prompt and an answer with `+`, which needs lists.
                continue
            check_equal(next(iter(ours())), next(iter(peer(theirs.with_format(form)))))
            loader = peer(theirs.with_format(form), shuffle=True)
            contenders[f"datasets as {name}"] = partial(samples_per_second, loader, batch_size, max(1, steps // 8))
        with in_memory(folder):
            rates = interleaved(contenders, rounds)
    title = f"{'Pairs' if are_pairs else 'Conversations'} of a median {median:,} tokens, {batch_size} a batch"
    table(title, rates, "samples/s")
    target("GuideLoom over the fastest", rates.pop("GuideLoom") / max(rates.values()), at_least=5)


def padding_share(lengths: np.ndarray, order: Iterable[int], batch_size: int) -> float:
    """Return the percentage of padding in the batches of an epoch."""
    ordered = lengths[list(order)]
    starts = np.arange(0, len(ordered), batch_size)
    slots = np.maximum.reduceat(ordered, starts) * np.diff(starts, append=len(ordered))
    assert len(ordered) == len(lengths)
    return 100 * (1 - ordered.sum() / slots.sum())


def padding(count: int, batch_size: int, seeds: int) -> None:
    lengths = lengths_of(300, count)
    with scratch() as folder:
        storage = stored(folder / "ours", [("tokens", "u1")], ({"tokens": np.ones(size, "u1")} for size in lengths))
        view = gl.PaddedDataset(storage, MAX_LENGTH, shift_labels=True)

        def ours(order: Any, seed: int) -> list[int]:
            loader = gl.BatchLoader(
                view, local_batch_size=batch_size, shuffle=order, shuffle_seed=seed, drop_last=False
            )
            return [index for _ in loader for index in loader.last_sample_ids]

        def theirs(seed: int) -> Iterable[int]:
            return LengthGroupedSampler(batch_size, lengths=lengths.tolist(), generator=torch.manual_seed(seed))

        orders = {
            "Shuffled": partial(ours, True),
            "LengthGrouped": partial(ours, gl.LengthGrouped()),
            "transformers' LengthGroupedSampler": theirs,
        }
        shares = {
            name: np.mean([padding_share(lengths, order(seed), batch_size) for seed in range(seeds)])
            for name, order in orders.items()
        }
    table(f"Padding in {count:,} records, {batch_size} a batch", shares, "%")
    _, grouped, peer = shares.values()
    target("LengthGrouped over transformers", grouped / peer, at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    for median, batch_size, are_pairs in (60, 32, False), (300, 8, False), (1500, 2, False), (300, 8, True):
        speed(median, batch_size, are_pairs, arguments.tokens, arguments.rounds)
    for count, batch_size in (1000, 8), (50_000, 8), (50_000, 64):
        padding(count, batch_size, arguments.rounds)


if __name__ == "__main__":
    main()
