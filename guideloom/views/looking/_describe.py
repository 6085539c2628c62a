"""`view.describe()`: a tree of open views and, for a mix, what its run takes from each source. It reads no sample."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from guideloom.views._descriptions import Description
from guideloom.views._open_view import Milestone, OpenView
from guideloom.views.looking._routes import leaves, named_children, outermost_mix, route
from guideloom.views.looking._summary import SourceSummary, StageSummary, ViewNode, ViewSummary
from guideloom.views.looking._until import Until, position_until

_SHOWN_AS_STAGES = ("weights", "stages")  # Settings of a mix, which describe it by a hash and a table.


def describe_view(view: OpenView, until: Until) -> ViewSummary:
    stop = position_until(until, view.info)
    mix = outermost_mix(view) if view.info.endless else None
    stages: list[StageSummary] = []
    sources: dict[str, SourceSummary] = {}
    if mix is None:
        rows = _common_length(leaves(view))
        tokens = rows and rows * stop
    else:
        milestones = mix.milestones(stop)
        stages = list(_stages(mix, milestones))
        for name, samples in milestones[-1].samples.items():
            own_tokens = _sum_of_tokens(stage.sources[name] for stage in stages)
            sources[name] = SourceSummary(samples, own_tokens, milestones[-1].passes[name])
        tokens = _sum_of_tokens(sources.values())
    return ViewSummary(
        view=view.info.description.text,
        samples=stop,
        tokens=tokens,
        datasets=list(dict.fromkeys(leaf.decoder.path for leaf in leaves(view) if leaf.decoder)),
        seed=_own_description(mix).settings["seed"] if mix else None,
        sources=sources,
        stages=stages,
        later_amendments=[at for at, _ in mix.amendments if at >= stop] if mix else [],
        tree=_node("", view),
        flaws=list(dict.fromkeys(view.info.flaws)),
    )


def _stages(mix: OpenView, milestones: list[Milestone]) -> Iterator[StageSummary]:
    leaves_by_source: dict[str, list[OpenView]] = {}
    for source, child in named_children(mix):
        leaves_by_source.setdefault(source, []).extend(leaves(child))
    lengths = {source: _common_length(own) for source, own in leaves_by_source.items()}
    amended: dict[int, list[str]] = {}
    for position, arguments in mix.amendments:
        amended.setdefault(position, []).extend(arguments)
    for before, after in pairwise(milestones):
        first_leaf, _ = route(mix, before.position)[-1]
        stage_length = first_leaf.info.samples.rows
        sources = {}
        for name, total in after.samples.items():
            samples = total - before.samples[name]
            # A source that the mix resizes has several lengths, and a stage has only one of them.
            rows = lengths[name] or (stage_length if mix.info.resized_at else None)
            sources[name] = SourceSummary(samples, rows and rows * samples, after.passes[name])
        yield StageSummary(before.position, after.position, stage_length, amended.get(before.position, []), sources)


def _common_length(views: Iterable[OpenView]) -> int | None:
    """Return the length of the samples of some views, or None if they have no single length."""
    lengths = {view.info.samples.rows for view in views}
    return lengths.pop() if len(lengths) == 1 else None


def _sum_of_tokens(sources: Iterable[SourceSummary]) -> int | None:
    counts = [source.tokens for source in sources]
    return None if None in counts else sum(filter(None, counts))


def _own_description(view: OpenView) -> Description:
    """Return a view's description. That of an amended mix wraps the one that has the mix's settings."""
    description = view.info.description
    return description.sources[""] if view.amendments else description


def _node(name: str, view: OpenView) -> ViewNode:
    while "" in view.children and view.children[""].info.description is view.info.description:
        view = view.children[""]  # The wrapper is a mix's own, and no view that the user made.
    description = _own_description(view)
    settings = dict(description.settings)
    if "overflow" in settings and hasattr(view, "view"):
        settings["overflow"] = view.view.overflow  # A description may name another choice that gives these samples.
    settings = {key: value for key, value in settings.items() if value not in (None, [], {})}
    if view.child_sources:
        settings = {key: value for key, value in settings.items() if key not in _SHOWN_AS_STAGES}
    children: dict[tuple[str, str, str], ViewNode] = {}  # A mix opens a source again for each exclusion.
    for child_name, child in named_children(view):
        key = child_name, child.info.description.text, child.info.description.fingerprint
        if key not in children:
            children[key] = _node(child_name, child)
    return ViewNode(
        name=name,
        kind=description.kind,
        settings=settings,
        samples=view.info.length,
        path=view.decoder.path if view.decoder else None,
        chosen_by=view.decoder.made_by if view.decoder else None,
        children=list(children.values()),
    )
