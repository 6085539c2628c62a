"""GuideLoom beside other loaders, on the same tokens, each at the best of its settings.

Warm: the files are in the page cache, and the process has been reading them. First pass: they are in the page cache,
but the process has just opened them. Cold: they are evicted, and the process may use a quarter of their size in memory.
The last four workloads run cold only with `--only cold`.
"""

import argparse
import gc
import signal
import time
from pathlib import Path

from _harness import scratch
from _peers.chart import draw
from _peers.contenders import CONTENDERS, GuideLoom
from _peers.data import SHARD_BYTES
from _peers.entries import Entry, remove_unused, write_missing
from _peers.report import print_table, print_targets, save
from _peers.rounds import MASKED, Results, cold_memory, measure_cold, measure_warm
from _peers.workloads import WORKLOADS, Workload


def entries_for(work: Workload, root: Path, arguments: argparse.Namespace) -> dict[str, Entry]:
    chosen = [each for key, each in CONTENDERS.items() if key in arguments.contenders and work.kind in each.kinds]
    entries = {contender.name: Entry(contender, work, root, arguments.shards) for contender in chosen}
    if work.kind in ("packed", "mix") and GuideLoom.name in entries and arguments.only != "cold":
        ours = {GuideLoom.name: entries[GuideLoom.name]}
        return ours | {MASKED: Entry(GuideLoom(), WORKLOADS["masked"], root, arguments.shards)} | entries
    return entries


def compare(root: Path, arguments: argparse.Namespace) -> None:
    mebibytes = arguments.shards * SHARD_BYTES // 2**20
    memory = None if arguments.only == "warm" else cold_memory(arguments.shards)
    waiting = {name: entries_for(WORKLOADS[name], root, arguments) for name in arguments.workloads}
    for name in list(waiting):
        work, entries, results, start = WORKLOADS[name], waiting.pop(name), Results(), time.monotonic()
        print(f"\n{work.title}, {mebibytes:,} MiB of {work.dtype}", flush=True)
        write_missing(list(entries.values()))
        written = time.monotonic()
        if arguments.only == "cold" or (work.cold and not arguments.only):
            measure_cold(entries, memory, results)
        if arguments.only != "cold":
            measure_warm(entries, results)
        print_table(results)
        print_targets(work, results)
        print(f"  Written in {written - start:.0f} s, measured in {time.monotonic() - written:.0f} s.", flush=True)
        if arguments.results:
            save(arguments.results, name, mebibytes, memory, results)
        remove_unused(root, [entry for later in waiting.values() for entry in later.values()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--shards", type=int, default=40, help="the size of the data, in shards of 24 MiB")
    parser.add_argument("--only", choices=["warm", "cold", "chart"], help="warm includes the first pass")
    parser.add_argument("--results", type=Path, help="a JSON file to save to; a run replaces only what it measures")
    parser.add_argument("--chart", type=Path, help="where to draw the file of results, as a PNG")
    arguments = parser.parse_args()
    if arguments.chart and not arguments.results:
        parser.error("--chart needs --results")
    if arguments.only == "chart" and not arguments.chart:
        parser.error("--only chart needs --chart")
    if arguments.only != "chart":
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # End the children, and remove what they used.
        gc.collect()
        gc.freeze()  # Or a child's first full collection copies the pages of every imported library.
        with scratch() as root:
            compare(root, arguments)
    if arguments.chart:
        draw(arguments.results, arguments.chart)
