"""`guideloom inspect RECIPE`: what a run takes from each source, stage by stage."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from guideloom.cli._recipe import Recipe
from guideloom.views.mix import MixedDataset

_WIDTH = 24
_SHADES = " .:-=+*#"


def run_facts(recipe: Recipe, until: int) -> dict[str, Any]:
    facts = {"path": recipe.path, "view": recipe.opened.info.description.text, "samples": until}
    facts |= {"datasets": list(recipe.datasets()), "stages": [], "sources": {}, "later_amendments": []}
    if (mix := recipe.mix) is None:
        rows = recipe.rows_at(0) if recipe.opened.info.length else None
        return facts | {"tokens": rows and rows * until}
    facts["later_amendments"] = [era.start for era in mix._eras[1:] if era.start >= until]
    edges = _edges(mix, until)
    reports, stages = [mix.report(edge) for edge in edges], list[dict[str, Any]]()
    for (start, stop), (before, after) in zip(pairwise(edges), pairwise(reports), strict=True):
        rows, sources = recipe.rows_at(start), {}
        for name, report in after.items():
            samples = report.samples - before[name].samples
            sources[name] = {"samples": samples, "tokens": rows and rows * samples, "passes": report.passes}
        changes = [key for era in mix._eras[1:] if era.start == start for key in era.change]
        stages.append({"start": start, "stop": stop, "sequence_length": rows, "amended": changes, "sources": sources})
    totals = {
        name: {
            "samples": report.samples,
            "tokens": _sum(stage["sources"][name] for stage in stages),
            "passes": report.passes,
        }
        for name, report in reports[-1].items()
    }
    return facts | {"stages": stages, "sources": totals, "tokens": _sum(totals.values())}


def _edges(mix: MixedDataset[Any], until: int) -> list[int]:
    """Cut a run at its stages. Later epochs that only repeat those stay in one piece, however many they are."""
    edges = {start for start, _ in mix.stages}
    for era, end in zip(mix._eras, [*(era.start for era in mix._eras[1:]), until], strict=True):
        if era.period and len(era.stages) > 1:
            edges.add(min(end, era.start + era.period - era.slots(era.start) % era.period))
    return [*sorted(edge for edge in edges if edge < until), until]


def _sum(entries: Any) -> int | None:
    tokens = [entry["tokens"] for entry in entries]
    return None if None in tokens else sum(tokens)


def run_lines(facts: dict[str, Any]) -> Iterator[str]:
    yield f"recipe      {facts['path']}"
    yield f"samples     {facts['samples']:,}"
    if facts["tokens"] is not None:
        yield f"tokens      {facts['tokens']:,}"
    if later := facts["later_amendments"]:
        yield f"not shown   the amendments at {', '.join(f'{at:,}' for at in later)}: see --until"
    if not facts["stages"]:
        yield f"view        {facts['view']}"
        yield from (f"dataset     {path}" for path in facts["datasets"])
        return
    width = max(map(len, [*facts["sources"], "source"]))
    yield ""
    yield f"  {'source':<{width}} {'samples':>15} {'tokens':>19} {'passes':>8}  share from start to end"
    for name, total in facts["sources"].items():
        yield f"  {name:<{width}} {_figures(total)}  |{_shares(facts, name)}|"
    for stage in facts["stages"]:
        amended = f", amended: {', '.join(stage['amended'])}" if stage["amended"] else ""
        yield ""
        yield f"positions {stage['start']:,} to {stage['stop']:,}{amended}"
        for name, own in stage["sources"].items():
            if own["samples"]:
                yield f"  {name:<{width}} {_figures(own)}  {own['samples'] / (stage['stop'] - stage['start']):6.1%}"


def _figures(entry: dict[str, Any]) -> str:
    tokens = "" if entry["tokens"] is None else f"{entry['tokens']:,}"
    return f"{entry['samples']:>15,} {tokens:>19} {entry['passes']:>8,.2f}"


def _shares(facts: dict[str, Any], name: str) -> str:
    """Draw a source's share through the run: the darker, the larger."""
    drawn = ""
    for column in range(_WIDTH):
        position = (2 * column + 1) * facts["samples"] // (2 * _WIDTH)
        stage = next(stage for stage in facts["stages"] if position < stage["stop"])
        drawn += _SHADES[-(-stage["sources"][name]["samples"] * (len(_SHADES) - 1) // (stage["stop"] - stage["start"]))]
    return drawn
