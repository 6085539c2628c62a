"""`ViewSummary`: what `view.describe()` returns, and how it is shown."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from guideloom.storage.looking import (
    Html,
    Result,
    Share,
    caption,
    card,
    counted,
    fact_table,
    indented,
    share_chart,
    table,
)

_TEXT_CHART_COLUMNS = 24  # From the start of a run to its end.
_HTML_CHART_COLUMNS = 48
_SHADES = " .:-=+*#"  # From no share to all.
_LONGEST_SETTING = 80


@dataclass(frozen=True)
class SourceSummary:
    """What a source gives in a stage, or in a whole run.

    `tokens` includes padding, and is None if the samples' lengths differ. `passes` counts from the start of the run,
    relative to the source's size at the end of the stage.
    """

    samples: int
    tokens: int | None
    passes: float


@dataclass(frozen=True)
class StageSummary:
    """The positions from `start` up to `stop`. `amended` names the arguments of any amendments at `start`."""

    start: int
    stop: int
    sequence_length: int | None
    amended: list[str]
    sources: dict[str, SourceSummary]

    def share(self, source: str) -> float:
        """Return the fraction of the stage's samples that come from a source."""
        return self.sources[source].samples / (self.stop - self.start)


@dataclass(frozen=True)
class ViewNode:
    """One view in a tree of views.

    Attributes:
        name: What the view above calls this one, such as the name of a mix's source. Empty for an only child.
        path: The dataset that the view reads, if it reads one itself.
        chosen_by: How the records were chosen, if the view reads a selection.
    """

    name: str
    kind: str
    settings: dict[str, Any]
    samples: int
    path: str | None
    chosen_by: str | None
    children: list["ViewNode"]


@dataclass(frozen=True, repr=False)
class ViewSummary(Result):
    """A view, and for a mix its run. Printed, it is what `guideloom inspect RECIPE` prints.

    Attributes:
        view: The view in one line, as checkpoints know it. Settings that give the same samples share a spelling there.
        samples: The view's length, or the position up to which a run is described.
        tokens: Those in all samples, padding included. None if the samples' lengths differ.
        datasets: The path of each dataset under the view.
        seed: The seed of a mix, which is its own order. None if a loader decides the order.
        sources: For a mix, each source's `samples`, `tokens` and `passes`, by its name.
        stages: For a mix, each stage's `start`, `stop`, `sequence_length`, the arguments that were `amended` at its
            start, and its own `sources`, whose `passes` count from the start of the run. `share(source)` gives a
            fraction. Later epochs that only repeat the stages are listed as one stage.
        later_amendments: The positions of the amendments that lie beyond `samples`.
        tree: The view's `name` in its parent, `kind`, `settings`, `samples`, the `path` of its dataset, what a
            selection was `chosen_by`, and its `children`, which have the same attributes.
        flaws: The reasons why no new run may start on the view.
        path: The recipe's path, when the command describes one.
    """

    view: str
    samples: int
    tokens: int | None
    datasets: list[str]
    seed: int | None
    sources: dict[str, SourceSummary]
    stages: list[StageSummary]
    later_amendments: list[int]
    tree: ViewNode
    flaws: list[str]
    path: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that `guideloom inspect RECIPE --json` prints."""
        return asdict(self)

    def _lines(self) -> Iterator[str]:
        yield from (f"{name:<12}{value}" for name, value in _facts(self).items())
        if self.stages:
            yield from _run_lines(self)
        yield ""
        for depth, node in _walk(self.tree):
            data = _data(node)
            yield f"{'  ' * depth}{_call(node)}, {counted(node.samples, 'sample')}{data and f' of {data}'}"
        for flaw in self.flaws:
            yield from ("", f"No new run can start on this view: {flaw}")

    def _repr_html_(self) -> str:
        blocks = [fact_table(_facts(self))]
        if self.stages:
            blocks += _run_tables(self)
        views = [(indented(_call(node), depth), node.samples, _data(node)) for depth, node in _walk(self.tree)]
        blocks.append(table(["view", "samples", "data"], views))
        blocks += [caption(f"No new run can start on this view: {flaw}") for flaw in self.flaws]
        return str(card(self.tree.kind, *blocks))


def _facts(summary: ViewSummary) -> dict[str, str]:
    facts = {} if summary.path is None else {"recipe": summary.path}
    facts["samples"] = f"{summary.samples:,}"
    if summary.tokens is not None:
        facts["tokens"] = f"{summary.tokens:,}"
    if later := summary.later_amendments:
        facts["not shown"] = f"the amendments at {', '.join(f'{at:,}' for at in later)}, which need a later until"
    return facts


def _walk(node: ViewNode, depth: int = 0) -> Iterator[tuple[int, ViewNode]]:
    yield depth, node
    for child in node.children:
        yield from _walk(child, depth + 1)


def _call(node: ViewNode) -> str:
    settings = ", ".join(f"{name}={repr(value)[:_LONGEST_SETTING]}" for name, value in node.settings.items())
    call = f"{node.kind}({settings})"
    return f"{node.name}: {call}" if node.name else call


def _data(node: ViewNode) -> str:
    return f"{node.path} ({node.chosen_by[:200]})" if node.chosen_by else node.path or ""


def _stage_heading(stage: StageSummary) -> str:
    amended = f", amended: {', '.join(stage.amended)}" if stage.amended else ""
    return f"positions {stage.start:,} to {stage.stop:,}{amended}"


def _evenly_spaced_stages(summary: ViewSummary, count: int) -> Iterator[StageSummary]:
    for column in range(count):
        position = (2 * column + 1) * summary.samples // (2 * count)
        yield next(stage for stage in summary.stages if position < stage.stop)


def _run_lines(summary: ViewSummary) -> Iterator[str]:
    width = max(map(len, [*summary.sources, "source"]))
    stages = list(_evenly_spaced_stages(summary, _TEXT_CHART_COLUMNS))
    yield ""
    yield f"  {'source':<{width}} {'samples':>15} {'tokens':>19} {'passes':>8}  share from start to end"
    for name, total in summary.sources.items():
        yield f"  {name:<{width}} {_figures(total)}  |{''.join(_shade(stage, name) for stage in stages)}|"
    for stage in summary.stages:
        yield ""
        yield _stage_heading(stage)
        for name, own in stage.sources.items():
            if own.samples:
                yield f"  {name:<{width}} {_figures(own)}  {stage.share(name):6.1%}"


def _figures(source: SourceSummary) -> str:
    tokens = "" if source.tokens is None else f"{source.tokens:,}"
    return f"{source.samples:>15,} {tokens:>19} {source.passes:>8,.2f}"


def _shade(stage: StageSummary, source: str) -> str:
    return _SHADES[-(-stage.sources[source].samples * (len(_SHADES) - 1) // (stage.stop - stage.start))]


def _run_tables(summary: ViewSummary) -> Iterator[Html]:
    header = ["source", "samples", "tokens", "passes"]
    stages = list(_evenly_spaced_stages(summary, _HTML_CHART_COLUMNS))
    totals = [
        (name, *asdict(total).values(), share_chart([stage.share(name) for stage in stages]))
        for name, total in summary.sources.items()
    ]
    yield table([*header, "share from start to end"], totals)
    for stage in summary.stages:
        drawn = {name: own for name, own in stage.sources.items() if own.samples}
        yield caption(_stage_heading(stage))
        rows = [(name, *asdict(own).values(), Share(stage.share(name))) for name, own in drawn.items()]
        yield table([*header, "share"], rows)
