"""`Hit` and `Hits`: what `find` returns, and how it is shown.

A hit belongs to one text, one document and one source. Text and JSON list a document once, with the positions of all
its sources in order.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

from guideloom.storage.looking._html import Html, caption, card, table
from guideloom.storage.looking._result import Result
from guideloom.storage.looking._text import counted

# What is shown of hits that the caller did not limit.
_DOCUMENTS_SHOWN, _POSITIONS_SHOWN = 20, 100
_POSITIONS_IN_HTML = 8

PositionNoun: TypeAlias = Literal["index", "sample", "position"]  # What `positions` count: in a storage, view or run.


@runtime_checkable
class _Locator(Protocol):
    def locate(self, sample_ids: list[int], /, *, epoch: int | None) -> list[Any]: ...


@dataclass(frozen=True, repr=False)
class Hit(Result):
    """A document that holds a text.

    Attributes:
        item: The text's place in the list of texts, or 0 for a single text.
        source: The mix's name for the source that reads the document. None if there is no mix.
        path: The dataset that holds the document.
        fingerprint: That dataset's fingerprint, so that the hit is refused once the dataset has changed.
        record: The document's number in that dataset, as traces and `exclude` count. It is not the document's index in
            a selection, so read the document with `selection.text(hit)`.
        start: The first of the document's rows that hold the text. If the text comes several times, this is the first
            of the places where the largest share of it is learned.
        stop: The row after the last of those rows.
        positions: Where the thing that was asked holds any token of the text, in order: indices of a storage or a
            selection, samples of a view, or positions of a run. Empty if it never does.
        whole: For each position, False if the sample's edge cuts the text.
        has_more: Whether `times` left out later positions.
        learned: How many of the rows from `start` to `stop` the stored loss mask marks. All, if there is no mask.
        occurrences: How often the text comes in the document.
        selected: False for a document that no selection holds. Only `unselected=True` gives such hits.
        file: The file that the document came from, if that was stored.
        line: Its line or item in that file, if that was stored.
        id: Its id, if it has one.
        steps: For each position, what `loader.locate` gives. None until `Hits.with_steps` is called.
    """

    item: int
    source: str | None
    path: str
    fingerprint: str
    record: int
    start: int
    stop: int
    positions: list[int]
    whole: list[bool]
    has_more: bool
    learned: int
    occurrences: int
    selected: bool
    file: str | None = None
    line: int | None = None
    id: str | int | None = None
    steps: list[Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that `guideloom find --json` prints for a document, and `item`."""
        return {"item": self.item} | _document_values([self], None)

    def _lines(self) -> Iterator[str]:
        return _document_lines(_document_values([self], _POSITIONS_SHOWN), "position", None)

    def _repr_html_(self) -> str:
        document = _document_values([self], _POSITIONS_SHOWN)
        return str(card(f"document {self.record} of {self.path}", _document_table([document], "position", None)))


class Search(NamedTuple):
    """What a call of `find` was asked, and how many documents it found, including any beyond `limit`."""

    texts: list[str]
    noun: PositionNoun
    until: int | None  # None for a storage.
    check_loader: Callable[[Any], None] | None  # Refuses a loader of another run. None if a storage was searched.
    limit: int | None
    times: int | None
    total: int = 0
    seen: int = 0
    not_selected: int = 0


class Hits(Result, list[Hit]):
    """The list that `find` returns. Printed, it is what `guideloom find` prints.

    First come the hits that have positions, then those that have none, and last any that are not selected. Each group
    is in the order of the texts, and then of the documents.
    """

    def __init__(self, hits: Iterable[Hit], search: Search) -> None:
        super().__init__(hits)
        self._search = search

    @property
    def total(self) -> int:
        """How many documents hold a text, including any beyond `limit`."""
        return self._search.total

    @property
    def seen(self) -> int:
        """How many of those documents have a position."""
        return self._search.seen

    @property
    def not_selected(self) -> int:
        """How many of those documents no selection holds. It is 0 without `unselected=True`."""
        return self._search.not_selected

    @property
    def until(self) -> int | None:
        """How many of a view's samples or a run's positions were searched. None for a storage."""
        return self._search.until

    def with_steps(self, loader: _Locator, *, epoch: int | None = None) -> "Hits":
        """Return a view's hits with the step, rank and row of each position, under the settings of the run's loader.

        The loader must read the same view. A view that is no mix gives each sample once in every epoch, so `epoch` says
        which to look in: by default the first. If the batch size, the world size or `num_samples` changed during the
        run, the steps are wrong. The positions are still right.
        """
        if self._search.check_loader is None:
            raise ValueError("The hits of a storage have no steps. Search the view that the loader reads.")
        if not isinstance(loader, _Locator):
            raise TypeError(
                "loader must be a BatchLoader or a StatefulDataLoader with the run's batch size and world size, not "
                f"{type(loader).__name__}."
            )
        self._search.check_loader(loader)
        if epoch is None and self._search.noun == "sample":
            epoch = 0
        places = iter(loader.locate([position for hit in self for position in hit.positions], epoch=epoch))
        return Hits((replace(hit, steps=list(islice(places, len(hit.positions)))) for hit in self), self._search)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that `guideloom find --json` prints. For several texts, documents have an `item`."""
        counts = {"count": self.total, "seen": self.seen, "not_selected": self.not_selected}
        return {**counts, "until": self.until, "documents": self._documents(None, self._search.times)}

    def _documents(self, limit: int | None, times: int | None) -> list[dict[str, Any]]:
        """Join the hits that differ only in their source, for the first `limit` documents."""
        groups: dict[tuple[int, str, int], list[Hit]] = {}
        kept = set(list(dict.fromkeys((hit.path, hit.record) for hit in self))[:limit])
        for hit in self:
            if (hit.path, hit.record) in kept:
                groups.setdefault((hit.item, hit.path, hit.record), []).append(hit)
        if len(self._search.texts) == 1:
            return [_document_values(hits, times) for hits in groups.values()]
        return [{"item": hits[0].item} | _document_values(hits, times) for hits in groups.values()]

    def _shown(self) -> tuple[str, list[dict[str, Any]]]:
        """Return a sentence that sums the search up, and the documents to show."""
        limit = self._search.limit or _DOCUMENTS_SHOWN
        sentence = f"Found in {counted(self.total, 'document')}"
        if self.total and self.until is not None:
            sentence += f": {self.seen:,} seen"
        sentence += f", {self.not_selected:,} not selected." if self.not_selected else "."
        if self.total > limit:
            sentence += f" These are the first {limit:,}."
        return sentence, self._documents(limit, self._search.times or _POSITIONS_SHOWN)

    def _lines(self) -> Iterator[str]:
        sentence, documents = self._shown()
        yield sentence
        for document in documents:
            yield ""
            yield from _document_lines(document, self._search.noun, self.until)

    def _repr_html_(self) -> str:
        sentence, documents = self._shown()
        blocks = []
        for (item, path), own in groupby(documents, lambda document: (document.get("item", 0), document["path"])):
            blocks.append(caption(f"{self._search.texts[item][:200]!r} in {path}"))
            blocks.append(_document_table(list(own), self._search.noun, self.until))
        return str(card(sentence, *blocks))


def origin_in_words(file: str | None, line: int | None, id: object) -> list[str]:
    """Name what is known of where a document came from."""
    numbered = [f"{name} {value}" for name, value in (("line", line), ("id", id)) if value is not None]
    return [file, *numbered] if file else numbered


def _document_values(hits: list[Hit], times: int | None) -> dict[str, Any]:
    """Return the JSON values of one text in one document, with the first `times` positions of all its sources."""
    first = hits[0]
    sightings = [_sighting(hit, at) for hit in hits for at in range(len(hit.positions))[:times]]
    sightings = sorted(sightings, key=lambda sighting: sighting["position"])[:times]
    values = {name: getattr(first, name) for name in ("path", "record", "start", "stop", "learned")}
    values |= {name: getattr(first, name) for name in ("line", "file", "id") if getattr(first, name) is not None}
    has_more = any(hit.has_more for hit in hits) or sum(len(hit.positions) for hit in hits) > len(sightings)
    return values | {
        "occurrences": first.occurrences,
        "selected": first.selected,
        "seen": sightings,
        "seen_more": has_more,
    }


def _sighting(hit: Hit, at: int) -> dict[str, Any]:
    values = {"position": hit.positions[at], "source": hit.source, "whole": hit.whole[at]}
    if hit.steps is None:
        return values
    return values | {name: getattr(hit.steps[at], name) for name in ("step", "rank", "row")}


def _origin(document: dict[str, Any]) -> list[str]:
    return origin_in_words(document.get("file"), document.get("line"), document.get("id"))


def _rows(document: dict[str, Any]) -> str:
    return f"{document['start']:,} to {document['stop']:,}"


def _document_lines(document: dict[str, Any], noun: str, until: int | None) -> Iterator[str]:
    item = [f"text {document['item']}"] if "item" in document else []
    heading = [f"document {document['record']} of {document['path']}", f"rows {_rows(document)}"]
    yield ", ".join([*item, *heading, *_origin(document)])
    yield from (f"  {remark}" for remark in _remarks(document, until))
    yield from (f"  {_sighting_in_words(sighting, noun)}" for sighting in document["seen"])
    if document["seen_more"]:
        yield "  ... and more. Raise times to see them."


def _document_table(documents: list[dict[str, Any]], noun: str, until: int | None) -> Html:
    rows = []
    for document in documents:
        sightings = [_sighting_in_words(sighting, noun) for sighting in document["seen"][:_POSITIONS_IN_HTML]]
        if document["seen_more"] or len(document["seen"]) > len(sightings):
            sightings.append("... and more")
        where = [*_remarks(document, until), *sightings]
        rows.append((document["record"], _rows(document), ", ".join(_origin(document)), where))
    return table(["document", "rows", "origin", "where"], rows)


def _remarks(document: dict[str, Any], until: int | None) -> Iterator[str]:
    tokens = document["stop"] - document["start"]
    if document["learned"] < tokens:
        yield f"the loss leaves out {tokens - document['learned']:,} of its {counted(tokens, 'token')}"
    if document["occurrences"] > 1:
        yield f"the text comes {document['occurrences']:,} times in it"
    if not document["selected"]:
        yield "not selected"
    elif not document["seen"]:
        yield "in no sample" if until is None else f"in none of the first {until:,} samples"


def _sighting_in_words(sighting: dict[str, Any], noun: str) -> str:
    facts = [f"{noun} {sighting['position']:,}"]
    if sighting.get("step") is not None:
        facts.append(f"step {sighting['step']}, rank {sighting['rank']}, row {sighting['row']}")
    elif "step" in sighting:
        facts.append("in no step, by drop_last")
    if sighting["source"] is not None:
        facts.append(f"from source {sighting['source']!r}")
    if not sighting["whole"]:
        facts.append("cut by the sample's edge")
    return ", ".join(facts)
