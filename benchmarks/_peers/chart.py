"""The chart in the README."""

import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _peers.rounds import MASKED

PANELS = {
    ("masked", "warm"): "Masked batches, warm",
    ("packed", "warm"): "Packed batches, warm",
    ("mix", "warm"): "A mix of ten sources, warm",
    ("masked", "first pass"): "Masked batches, first pass",
    ("masked", "cold"): "Masked batches, cold",
}


def draw(results: Path, path: Path) -> None:
    """Draw the panels that the file of results has figures for."""
    saved = json.loads(results.read_text())
    panels = {
        title: rates
        for (name, column), title in PANELS.items()
        if (rates := saved.get(name, {}).get("figures", {}).get(column))
    }
    rows = len(panels) // 2 + 1
    figure = Figure(figsize=(10, 2.5 * rows), layout="constrained", facecolor="white")
    places = list(figure.subplots(rows, 2).flat)
    for axes, (title, rates) in zip(places, panels.items(), strict=False):
        _draw_bars(axes, title, {name: rate / 1000 for name, rate in rates.items() if name != MASKED})
    for axes in places[len(panels) :]:
        axes.set_axis_off()
    left = -0.45 if len(panels) % 2 else 0  # Beside the last panel, it starts where the names would.
    places[len(panels)].text(left, 0.5, _legend(saved.get("masked", {})), va="center", linespacing=2, in_layout=False)
    figure.savefig(path, dpi=110)


def _draw_bars(axes: Axes, title: str, rates: dict[str, float]) -> None:
    names = sorted(rates, key=rates.__getitem__)
    colours = ["#1565c0" if name == "GuideLoom" else "#90a4ae" for name in names]
    bars = axes.barh(names, [rates[name] for name in names], color=colours)
    axes.bar_label(bars, fmt=lambda rate: f"{rate:,.{int(rate < 9.95)}f}", padding=3)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.12 * max(rates.values())))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _legend(masked: dict[str, Any]) -> str:
    lines = [
        "Thousands of samples a second.",
        "Batches of 8 x 4096, from uint32 tokens.",
        "Peers read packs that were made when writing.",
        "LitData shuffles within chunks; the others shuffle globally.",
        "First pass: cached files that the process has just opened.",
    ]
    if memory := masked.get("cold_memory"):
        lines.append(f"Cold: {masked['mebibytes']:,} MiB of data in {memory / 2**20:,.0f} MiB of memory.")
    elif "cold_memory" in masked:
        lines.append("Cold: evicted files, with no limit on memory.")
    return "\n".join(lines)
