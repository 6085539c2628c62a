"""Map, filter, pack and batch over records in memory, against each way to do the same work in Grain.

The records are token arrays of log-normal length, with a mean of about 130. The packs hold 512 tokens and their
positions, split across records, and every contender must deliver the same tokens.
"""

from collections.abc import Callable, Iterable
from typing import Any

import grain
import numpy as np
from _harness import interleaved, seconds, table, target
from grain.python import Record, RecordMetadata

from guideloom.data import DataLoader, Filter, Map, Pack

RECORDS, LENGTH, BATCH = 10_000, 512, 32
Records = list[dict[str, np.ndarray]]
Batches = Iterable[dict[str, np.ndarray]]


def shift(record: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"tokens": record["tokens"] + 1}


def long_enough(record: dict[str, np.ndarray]) -> bool:
    return len(record["tokens"]) >= 32


def ours(records: Records) -> Batches:
    operations = [Map(shift), Filter(long_enough), Pack(LENGTH, keys="tokens", position_key="positions")]
    return DataLoader(records, operations=operations, batch_size=BATCH)


def grain_dataset(records: Records, threads: int, workers: int = 0) -> Batches:
    rows = grain.MapDataset.source(records).map(shift).filter(long_enough)
    stream = rows.to_iter_dataset(grain.ReadOptions(threads, 500 if threads else 0))
    batches = grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"tokens": LENGTH}).batch(BATCH)
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers)) if workers else batches


def grain_first_fit(records: Records) -> Batches:
    """Grain's other packer splits nothing and pads more, so its batches differ."""
    stream = grain.MapDataset.source(records).map(shift).filter(long_enough).to_iter_dataset(grain.ReadOptions(0, 0))
    packs = grain.experimental.FirstFitPackIterDataset(stream, length_struct={"tokens": LENGTH}, num_packing_bins=BATCH)
    return packs.batch(BATCH)


class Shift(grain.transforms.Map):
    map = staticmethod(shift)


class LongEnough(grain.transforms.Filter):
    filter = staticmethod(long_enough)


def grain_loader(records: Records) -> Batches:
    """Grain's loader takes none of its splitting packers, so it borrows ours, as an operation on iterators."""

    def pack(stream: Iterable[Any]) -> Iterable[Any]:
        packer = Pack(LENGTH, keys="tokens", position_key="positions")
        for number, data in enumerate(packer.pack(record.data for record in stream)):
            yield Record(RecordMetadata(number), data)

    return grain.DataLoader(
        data_source=records,
        sampler=grain.samplers.SequentialSampler(len(records)),
        operations=[Shift(), LongEnough(), pack, grain.transforms.Batch(BATCH)],
        read_options=grain.ReadOptions(0, 0),
    )


def main() -> None:
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(4.6, 0.7, RECORDS).astype(int), 1, LENGTH)
    records = [{"tokens": rng.integers(50_000, size=length, dtype=np.int32)} for length in lengths]
    expected = sum(int(shift(record)["tokens"].sum()) for record in records if long_enough(record))

    def rate(make: Callable[[], Batches]) -> Callable[[], float]:
        def measure() -> float:
            batches: list[dict[str, np.ndarray]] = []
            took = seconds(lambda: batches.extend(make()))
            assert sum(int(batch["tokens"].sum()) for batch in batches) == expected
            return RECORDS / took

        return measure

    contenders = {
        "GuideLoom": lambda: ours(records),
        "Grain Dataset, no threads": lambda: grain_dataset(records, 0),
        "Grain Dataset, first-fit packer, no threads": lambda: grain_first_fit(records),
        "Grain DataLoader with our packer, no threads": lambda: grain_loader(records),
        "Grain Dataset, 16 threads (its default)": lambda: grain_dataset(records, 16),
    }
    rates = interleaved({name: rate(make) for name, make in contenders.items()})
    rates["Grain Dataset, 2 processes, their start included"] = rate(lambda: grain_dataset(records, 0, 2))()
    table("Map, filter, pack and batch", rates, "records/s")
    target("against Grain's fastest setting", rates.pop("GuideLoom") / max(rates.values()), at_least=3)


if __name__ == "__main__":
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's worker processes read its flags.
    main()
