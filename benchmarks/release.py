"""This code beside the last release, on the release's own benchmarks. It needs a git checkout.

Each case runs in three processes that take turns on the same files: the release, this code under the release's
manifests, which have no block checksums, and this code as it reads new data, checking every block.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from _harness import in_memory, scratch
from _release.cases import CASES
from _release.data import WRITERS
from _release.sides import as_released, check_out
from remote import server

HERE = Path(__file__).parent


@contextmanager
def side(case: str, code: Path, data: Path, host: str) -> Iterator[Callable[[], float]]:
    environment = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{HERE}", "SLOW_SERVER": host}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-P", "-m", "_release.cases", case, data]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def measure() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield measure


def compare(case: str, root: Path, host: str, rounds: int) -> None:
    """Print the release's figure, and the medians of each round's ratios to it. Above 1 is better."""
    sides = [(root / "release", root / "old"), (HERE.parent, root / "old"), (HERE.parent, root / "new")]
    with ExitStack() as running:
        measures = [running.enter_context(side(case, code, data, host)) for code, data in sides]
        for measure in measures:
            measure()
        figures: list[list[float]] = [[], [], []]
        for first in range(rounds):
            for turn in range(first, first + 3):
                figures[turn % 3].append(measures[turn % 3]())
    unit, released = CASES[case].unit, figures[0]
    power = 1 if "/" in unit else -1
    ratios = [statistics.median(a / b for a, b in zip(own, released, strict=True)) ** power for own in figures[1:]]
    cells = "".join(f"{ratio:>11.2f}{'!' if ratio < 0.9 else ' '}" for ratio in ratios)
    print(f"{case:<40}{statistics.median(released):>14,.1f} {unit:<10}{cells}", flush=True)


def main(root: Path, pattern: str, rounds: int) -> None:
    if not (root / "old").exists():
        check_out(root / "release")
        for name, write in WRITERS.items():
            write(root / "new" / name)
        as_released(root / "new", root / "old")
    chosen = [case for case in CASES if re.search(pattern, case)]
    print(f"{'':<40}{'release':>14}{'':<11}{'unchecked':>11} {'checked':>11}")
    with server(root) as host:
        for case in chosen:
            if CASES[case].is_cold:
                compare(case, root, host, rounds)
        with ExitStack() as locked:
            for name in WRITERS.keys() - {"many"}:  # Those files would take more descriptors than there are.
                locked.enter_context(in_memory(root / "new" / name))
            for case in chosen:
                if not CASES[case].is_cold:
                    compare(case, root, host, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases that match this regular expression")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--data", type=Path, help="a folder in which to keep the data between runs")
    arguments = parser.parse_args()
    with scratch() as folder:
        main(arguments.data or folder, arguments.pattern, arguments.rounds)
