"""The chart in the README."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(panels: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(11, 2.6 * -(-len(panels) // 2)), layout="constrained", facecolor="white")
    for place, (title, rates) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(-(-len(panels) // 2), 2, place)
        names = sorted(rates, key=rates.__getitem__)
        colours = ["#1565c0" if n == "GuideLoom" else "#e0e0e0" if n.startswith("Limit") else "#90a4ae" for n in names]
        bars = axes.barh(names, [rates[name] / 1000 for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(title, loc="right", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.12 * max(rates.values()) / 1000))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.supxlabel(
        "Thousands of samples a second. LitData shuffles within chunks; the others shuffle globally.", size=9
    )
    figure.savefig(path, dpi=110)
