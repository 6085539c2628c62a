"""GuideLoom beside other loaders, on the same tokens, each at the best of its settings.

Every workload runs on 96 MiB in 4 shards, and on ten times that. Cold means the first 2% of an epoch after the files
were evicted, counted from the first batch on: read-around brings all of a small dataset into memory soon after.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from _harness import evict, in_memory, interleaved, scratch, target
from _peers.chart import draw
from _peers.contenders import CONTENDERS, Contender, RamGather
from _peers.measure import child, fio_reads, in_child, speed, warm_rounds
from _peers.workloads import SHARD_TOKENS, WORKLOADS, Shard, Workload

FIO = "Limit: fio, random 4 KiB reads"
COLUMNS = {"warm": "warm/s", "cold": "cold/s", "first": "first batch ms", "resume": "resume ms", "memory": "private MB"}


class Entry:
    """One contender with its own copy of the data."""

    def __init__(self, contender: Contender, work: Workload, root: Path, shards: int) -> None:
        self.contender, self.work, self.folder = contender, work, root / type(contender).__name__
        self.cold_steps = int(0.02 * shards * SHARD_TOKENS / (work.length or 500) / work.batch)
        self.folder.mkdir()
        self.write = lambda: iter([contender.write(self.folder, work, map(Shard.make, range(shards)))])

    def open(self, setting: Any, resume: bool = False) -> Any:
        return self.contender.batches(self.folder, self.work, setting, resume)

    def trial(self, setting: Any, *, cold: bool) -> float:
        def run() -> float:
            next(batches := self.open(setting))
            if not cold:
                speed(batches, self.work, 0.4)
            return speed(batches, self.work, 1 if cold else 0.3, self.cold_steps if cold else None)

        if cold:
            evict(self.folder)
        return in_child(run)

    def best(self, *, cold: bool) -> Any:
        return max(self.contender.settings, key=partial(self.trial, cold=cold))

    def wait(self, *, resume: bool) -> float:
        """Time the first batch without workers, which is every contender's quickest start."""

        def run() -> float:
            start = time.perf_counter()
            next(batches := self.open(self.contender.settings[0], resume))  # noqa: F841
            return 1000 * (time.perf_counter() - start)

        return in_child(run)


Results = dict[str, dict[str, float]]  # By column, then by contender.
Settings = dict[str, Any]


def write(work: Workload, shards: int, root: Path, contenders: list[Contender]) -> dict[str, Entry]:
    entries = {c.name: Entry(c, work, root, shards) for c in contenders if work.kind in c.kinds}
    with ExitStack() as children:
        writers = [children.enter_context(child(entry.write)) for entry in entries.values()]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda advance: advance(), writers))
    return entries


def measure_cold(loaders: dict[str, Entry], work: Workload) -> tuple[Results, Settings]:
    settings = {name: entry.best(cold=True) for name, entry in loaders.items()}
    trials = {name: partial(entry.trial, settings[name], cold=True) for name, entry in loaders.items()}
    if work.kind == "windows" and fio_reads(loaders["GuideLoom"].folder):
        trials[FIO] = partial(fio_reads, loaders["GuideLoom"].folder)
    return {"cold": interleaved(trials, 5)}, settings


def measure_warm(entries: dict[str, Entry], loaders: dict[str, Entry], work: Workload) -> tuple[Results, Settings]:
    results = {
        column: interleaved({name: partial(e.wait, resume=column == "resume") for name, e in loaders.items()}, 3)
        for column in ("first", "resume")
    }
    settings = {name: entry.best(cold=False) for name, entry in entries.items()}
    with ExitStack() as children:
        rounds = {
            name: children.enter_context(child(partial(warm_rounds, partial(entry.open, settings[name]), work)))
            for name, entry in entries.items()
        }
        measured = [{name: advance() for name, advance in rounds.items()} for _ in range(11)]
    results["warm"] = {name: statistics.median(one[name][0] for one in measured) for name in entries}
    results["memory"] = {name: measured[-1][name][1] for name in entries}
    return results, settings


def compare(work: Workload, shards: int, *, cold_only: bool) -> Results:
    with scratch() as root:
        on_disk = [contender for contender in CONTENDERS if not isinstance(contender, RamGather)]
        entries = write(work, shards, root, on_disk if cold_only else CONTENDERS)
        loaders = {name: entry for name, entry in entries.items() if entry.contender in on_disk}
        (results, cold_settings), settings = measure_cold(loaders, work), {}
        if not cold_only:
            evict(root)
            with in_memory(root):
                warm, settings = measure_warm(entries, loaders, work)
            results |= warm

    print(f"\n{work.title}, {shards * SHARD_TOKENS * 2 / 2**20:,.0f} MiB in {shards} shards")
    print(f"  {'':<32}{''.join(f'{title:>16}' for title in COLUMNS.values())}  settings: warm; cold")
    for name in {**entries, **results["cold"]}:
        cells = "".join(
            f"{results[key][name]:>16,.0f}" if name in results.get(key, ()) else " " * 16 for key in COLUMNS
        )
        print(f"  {name:<32}{cells}  {settings.get(name) or '-'}; {cold_settings.get(name) or '-'}")
    peers = [contender for contender in CONTENDERS if contender.is_peer and contender.name in entries]
    if not cold_only:
        judge_warm(work, peers, results["warm"])
    judge_cold(peers, results["cold"])
    return results


def judge_warm(work: Workload, peers: list[Contender], warm: dict[str, float]) -> None:
    fastest = max((peer.name for peer in peers), key=warm.__getitem__)
    goal = {"windows": 3, "documents": 1.5}.get(work.kind, 1)
    target(f"warm, against {fastest}", warm["GuideLoom"] / warm[fastest], at_least=goal)
    if work.kind == "documents":
        name = "Megatron IndexedDataset"
        target(f"warm, against {name}", warm["GuideLoom"] / warm[name], at_least=1.3)
    if RamGather.name in warm:
        target("warm, share of the RAM gather", warm["GuideLoom"] / warm[RamGather.name], at_least=0.7)


def judge_cold(peers: list[Contender], cold: dict[str, float]) -> None:
    fastest = max((peer.name for peer in peers if peer.is_global), key=cold.__getitem__)
    target(f"cold, against {fastest}", cold["GuideLoom"] / cold[fastest], at_least=3)
    if FIO in cold:
        target("cold, share of fio (one page a window)", cold["GuideLoom"] / cold[FIO], at_least=0.7)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--shards", nargs="+", type=int, default=[4, 40], help="sizes to run, in shards of 24 MiB")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--cold-only", action="store_true", help="for sizes whose copies do not all fit into memory")
    either.add_argument("--chart", type=Path, help="where to draw the figures of the last size, as a PNG")
    arguments = parser.parse_args()
    run = partial(compare, cold_only=arguments.cold_only)
    found = {name: [run(WORKLOADS[name], size) for size in arguments.shards][-1] for name in arguments.workloads}
    if arguments.chart:
        shown = [("windows", "warm"), ("windows", "cold"), ("documents", "warm"), ("masked", "warm")]
        draw({f"{WORKLOADS[n].title}, {state}": found[n][state] for n, state in shown if n in found}, arguments.chart)
