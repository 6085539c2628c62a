"""The table, the targets, and the file of results."""

import json
from pathlib import Path

from _harness import target

from _peers.contenders import CONTENDERS, GuideLoom, RamGather, Unchecked
from _peers.rounds import FIO, MASKED, Results
from _peers.workloads import Workload

COLUMNS = {"warm": "/s", "first pass": "/s", "cold": "/s", "first batch": " ms", "resume": " ms", "memory": " MB"}


def print_table(results: Results) -> None:
    columns = {column: results.figures[column] for column in COLUMNS if results.figures.get(column)}
    print(f"  {'':<32}{''.join(f'{column + COLUMNS[column]:>16}' for column in columns)}")
    for name in dict.fromkeys(name for figures in columns.values() for name in figures):
        cells = "".join(f"{figures[name]:>16,.0f}" if name in figures else " " * 16 for figures in columns.values())
        print(f"  {name:<32}{cells}".rstrip())
    for column, settings in results.settings.items():
        chosen = (f"{name} {setting}" for name, setting in settings.items() if setting != _first_setting(name))
        print(f"  Best settings other than the first, {column}: {'; '.join(chosen) or 'none'}")


def _first_setting(name: str) -> object:
    return next((each for each in CONTENDERS.values() if each.name == name), GuideLoom).settings[0]


def print_targets(work: Workload, results: Results) -> None:
    """Print the ratios for which both sides ran."""

    def ratio(label: str, column: str, other: str | None, goal: float | None, ours: str = GuideLoom.name) -> None:
        rates = results.figures.get(column, {})
        if ours not in rates or not rates.get(other):
            return
        if goal is None:
            print(f"  {f'{column}, {label}':<52}{rates[ours] / rates[other]:>14,.3f}", flush=True)
        else:
            target(f"{column}, {label}", rates[ours] / rates[other], at_least=goal)

    for column in ("warm", "first pass", "cold"):
        rates = results.figures.get(column, {})
        peers = [each for each in CONTENDERS.values() if each.is_peer and each.name in rates]
        fastest = max((peer.name for peer in peers), key=rates.get, default=None)
        ratio(f"against {fastest}", column, fastest, work.lead if column == "warm" else None)
        if (shuffling := max((p.name for p in peers if p.is_global), key=rates.get, default=None)) != fastest:
            ratio(f"against {shuffling} (global)", column, shuffling, None)
    ratio("share of our masked speed", "warm", MASKED, 0.8)
    ratio("check=False, share of the RAM gather", "warm", RamGather.name, 1, Unchecked.name)
    ratio("share of fio", "cold", FIO, 0.75)


def save(path: Path, name: str, mebibytes: int, cold_memory: int | None, results: Results) -> None:
    """Put a workload's results into the file. What it has of other contenders and columns stays, at the same size."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    if saved.get(name, {}).get("mebibytes") != mebibytes:
        saved[name] = {"mebibytes": mebibytes, "figures": {}, "settings": {}}
    for part, columns in vars(results).items():
        for column, values in columns.items():
            saved[name][part].setdefault(column, {}).update(values)
    if "cold" in results.figures:
        saved[name]["cold_memory"] = cold_memory
    path.write_text(json.dumps(saved, indent=2) + "\n")
