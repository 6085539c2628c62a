"""Other tools' files in place, against the same tokens in our format and against Megatron's own reader.

Usage: python benchmarks/foreign.py
"""

from contextlib import suppress
from itertools import islice

import numpy as np
from _harness import interleaved, scratch, seconds, table

from guideloom import BatchLoader, CausalLMDataset, DocumentDataset, convert, open_storage

DOCUMENTS, LENGTH, BATCH, STEPS = 2_000_000, 2048, 32, 200


def rate(view):
    def measure():
        with BatchLoader(view, local_batch_size=BATCH, shuffle=True) as loader:
            steps = iter(loader)
            next(steps)
            return STEPS * BATCH / seconds(lambda: sum(1 for _ in islice(steps, STEPS)))

    return measure


def megatron_rate(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset, order = IndexedDataset(str(prefix)), np.random.default_rng(0).permutation(DOCUMENTS)[: STEPS * BATCH]
    return lambda: len(order) / seconds(lambda: [dataset[index] for index in order.tolist()])


def main():
    with scratch() as folder:
        rng = np.random.default_rng(0)
        ends = np.cumsum(rng.lognormal(3.7, 1, DOCUMENTS).astype(np.int64) + 1)
        rng.integers(0, 50_000, ends[-1], "<u2").tofile(folder / "web.ds")
        ends.tofile(folder / "web.ds.index")
        megabytes = 2 * ends[-1] / 1e6
        speeds = {
            "datatrove to ours": megabytes / seconds(lambda: convert(folder / "web.ds", folder / "ours")),
            "ours to Megatron": megabytes / seconds(lambda: convert(folder / "ours", folder / "export", to="megatron")),
        }
        table(f"Converting {megabytes:,.0f} MB in {DOCUMENTS:,} documents", speeds, "MB/s")
        paths = {"ours": folder / "ours", "Megatron": folder / "export", "datatrove": folder / "web.ds"}
        opening = {name: lambda path=path: 1000 * seconds(lambda: open_storage(path)) for name, path in paths.items()}
        table("Opening", interleaved(opening), "ms")
        for title, view in {
            "Shuffled windows": lambda storage: CausalLMDataset(storage, LENGTH, shift_labels=True),
            "Shuffled windows with document masking": lambda s: CausalLMDataset(
                s, LENGTH, shift_labels=True, document_masking=True
            ),
            "Shuffled documents": DocumentDataset,
        }.items():
            contenders = {name: rate(view(open_storage(path))) for name, path in paths.items()}
            if view is DocumentDataset:
                with suppress(ImportError):
                    contenders["Megatron's IndexedDataset"] = megatron_rate(paths["Megatron"])
            table(f"{title}, page cache warm", interleaved(contenders), "samples/s")


if __name__ == "__main__":
    main()
