"""Choose each contender's best setting, and measure them all in interleaved rounds."""

import shutil
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from _harness import evict, in_memory, interleaved

from _peers.children import ChildFailed, child, in_child
from _peers.contenders import GuideLoom, RamGather
from _peers.contenders.base import Setting
from _peers.data import SHARD_BYTES, source_folders
from _peers.entries import Entry
from _peers.measure import fio_reads, warm_rounds
from _peers.memory import limited

FIO = "Limit: fio, random 4 KiB reads"
MASKED = "GuideLoom, masked windows"  # Runs beside packs and the mix, as their yardstick.


@dataclass
class Results:
    """Both go by column, then by contender."""

    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    settings: dict[str, dict[str, Setting]] = field(default_factory=dict)


def cold_memory(shards: int) -> int | None:
    """Return the bytes that a cold trial may use, or None if the system lets us set no limit. Say which."""
    size = max(shards * SHARD_BYTES // 4, 192 * 2**20)  # Peers with workers do not run in less.
    try:
        with limited(size) as join:
            in_child(join)
    except (OSError, ChildFailed) as error:
        print(f"Cold trials run WITHOUT a memory limit, so the data may become warm. No cgroup: {error}")
        return None
    note = "" if 2 * size <= shards * SHARD_BYTES else " The data is TOO SMALL to stay cold in that."
    print(f"Cold trials may use {size / 2**20:,.0f} MiB, page cache included.{note}")
    return size


def _loaders(entries: dict[str, Entry]) -> dict[str, Entry]:
    return {name: e for name, e in entries.items() if name not in (RamGather.name, MASKED)}


def _best(entry: Entry, trial: Callable[[Setting], tuple[float, ...]], count: int) -> list[Setting]:
    """Return the best setting for each of a trial's `count` speeds. Close rivals are tried a second time."""
    choices = entry.contender.settings
    if len(choices) == 1:
        return [choices[0]] * count
    rates = np.array([trial(setting) for setting in choices])
    rivals = np.flatnonzero((rates > 0.6 * rates.max(axis=0)).any(axis=1))
    if len(rivals) > 1:
        rates[rivals] = np.maximum(rates[rivals], [trial(choices[number]) for number in rivals])
    return [choices[number] for number in rates.argmax(axis=0)]


def measure_cold(entries: dict[str, Entry], memory: int | None, results: Results) -> None:
    loaders, settings = _loaders(entries), {}
    for name, entry in loaders.items():
        (settings[name],) = _best(entry, lambda setting, entry=entry: (entry.cold(setting, memory, 0.3),), 1)
    trials = {name: partial(entry.cold, settings[name], memory, 0.5) for name, entry in loaders.items()}
    if (ours := loaders.get(GuideLoom.name)) and ours.work.kind == "windows" and shutil.which("fio"):
        trials[FIO] = partial(fio_reads, source_folders(ours.folder({}), ours.work)[0])
    results.figures["cold"], results.settings["cold"] = interleaved(trials, 3), settings


def measure_warm(entries: dict[str, Entry], results: Results) -> None:
    with ExitStack() as locks:
        for folder in {folder for entry in entries.values() for folder in entry.writers()}:
            evict(folder)  # So that all files come into the cache in the same way.
            locks.enter_context(in_memory(folder))
        _choose(entries, results)
        _measure_starts(_loaders(entries), results)
        _measure_steady(entries, results)


def _choose(entries: dict[str, Entry], results: Results) -> None:
    fresh, warm = results.settings["first pass"], results.settings["warm"] = {}, {}
    for name, entry in entries.items():
        fresh[name], warm[name] = _best(entry, entry.audition, 2)


def _measure_starts(loaders: dict[str, Entry], results: Results) -> None:
    settings = results.settings["first pass"]
    trials = {
        "first pass": {name: partial(entry.first_pass, settings[name]) for name, entry in loaders.items()},
        "first batch": {name: partial(entry.wait, resume=False) for name, entry in loaders.items()},
        "resume": {
            name: partial(entry.wait, resume=True)
            for name, entry in loaders.items()
            if entry.contender.resumes and entry.work.kind != "mix"
        },
    }
    results.figures |= {column: interleaved(each, 3) for column, each in trials.items()}


def _measure_steady(entries: dict[str, Entry], results: Results) -> None:
    settings = results.settings["warm"]
    with ExitStack() as children:
        rounds = {
            name: children.enter_context(child(partial(warm_rounds, partial(entry.open, settings[name]), entry.work)))
            for name, entry in entries.items()
        }
        measured = [{name: advance() for name, advance in rounds.items()} for _ in range(7)]
    results.figures["warm"] = {name: statistics.median(one[name][0] for one in measured) for name in entries}
    results.figures["memory"] = {name: measured[-1][name][1] for name in entries}
