"""`find`: from texts to hits, for storages and views alike.

A `Scan` finds the records that hold the texts. The storage or the view then says where it holds each record.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom._core import Ints, ProgressArgument, distinct, flag, running_total, shown, whole_number
from guideloom._io import run
from guideloom.storage._spec import StorageSpec
from guideloom.storage.columns import records_with_id
from guideloom.storage.looking._hits import Hit, Hits, PositionNoun, Search
from guideloom.storage.looking._scan import Scan, TextMatch
from guideloom.storage.reading import Decoder
from guideloom.storage.shards.read import AllRecords

_HITS_AT_ONCE = 1024


class Query(NamedTuple):
    """The arguments that `storage.find` and `view.find` share, as the user gave them."""

    texts: str | Iterable[str]
    tokenizer: Any
    limit: int | None
    times: int | None
    unselected: bool
    progress: ProgressArgument


class DatasetUse(NamedTuple):
    """An open storage that is searched, the mix's source that reads it, and the fields that mark its targets."""

    decoder: Decoder
    source: str | None
    masks: tuple[str, ...]


# Gives the first positions, up to a count, at which a use holds a match, and for each whether the text is whole there.
Sightings: TypeAlias = Callable[[DatasetUse, TextMatch, int], tuple[list[int], list[bool]]]


class _Candidate(NamedTuple):
    """A hit whose origin and learned tokens are not read yet."""

    use: DatasetUse
    match: TextMatch
    is_selected: bool
    positions: list[int]
    whole: list[bool]

    @property
    def document(self) -> tuple[str, int]:
        return self.use.decoder.path, self.match.record


def find_in_storage(spec: StorageSpec, query: Query) -> Hits:
    with closing(spec.open_decoder()) as decoder:

        @cache
        def sorted_records() -> tuple[Ints, Ints] | None:
            """Return a selection's records in rising order, and the index of each."""
            chosen = run(decoder.source.chosen())
            if chosen is None:
                return None
            indices = chosen.argsort(kind="stable")
            return chosen[indices], indices

        def sightings(use: DatasetUse, match: TextMatch, most: int) -> tuple[list[int], list[bool]]:
            positions = [match.record]
            if selection := sorted_records():
                records, indices = selection
                first, stop = records.searchsorted([match.record, match.record + 1])
                positions = indices[first:stop][:most].tolist()
            return positions, [True] * len(positions)

        use = DatasetUse(decoder, None, ("loss_mask", "rejected_mask"))
        return find_hits(query, [use], sightings, "index", None, None)


def find_hits(
    query: Query,
    uses: Sequence[DatasetUse],
    sightings: Sightings,
    noun: PositionNoun,
    until: int | None,
    check_loader: Callable[[Any], None] | None,
) -> Hits:
    """Search each dataset once, however many uses it has. The last three arguments only go into the `Search`."""
    texts = _checked_texts(query.texts)
    limit = None if query.limit is None else whole_number("limit", query.limit, 1)
    times = None if query.times is None else whole_number("times", query.times, 1)
    most = sys.maxsize if times is None else times + 1  # One more tells whether any were left out.
    candidates = []
    for use, match, is_selected in _matches(query, texts, uses):
        # Under a limit most hits are only counted, and one position is enough for that.
        found = sightings(use, match, 1 if limit else most) if is_selected else ([], [])
        candidates.append(_Candidate(use, match, is_selected, *found))
    candidates.sort(key=lambda each: (not each.is_selected, not each.positions, each.match.item))
    documents = list(dict.fromkeys(each.document for each in candidates))
    seen = {each.document for each in candidates if each.positions}
    not_selected = {each.document for each in candidates if not each.is_selected}
    if limit:
        listed = set(documents[:limit])
        candidates = [each for each in candidates if each.document in listed]
        for at, each in enumerate(candidates):
            if each.positions:
                candidates[at] = _Candidate(each.use, each.match, True, *sightings(each.use, each.match, most))
    search = Search(texts, noun, until, check_loader, limit, times, len(documents), len(seen), len(not_selected))
    return Hits(_hits(candidates, times), search)


def _checked_texts(given: Any) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    for item, text in enumerate(texts):
        name = "The text" if text is given else f"texts[{item}]"
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string, not {type(text).__name__}. Give one text, or a list of texts.")
        if not text:
            raise ValueError(f"{name} is empty. Give something to look for.")
    return texts


def _matches(query: Query, texts: list[str], uses: Sequence[DatasetUse]) -> list[tuple[DatasetUse, TextMatch, bool]]:
    """List each match once for every source that selects its record, and once as not selected if no source does."""
    unselected = flag("unselected", query.unselected)
    by_path: dict[str, list[DatasetUse]] = {}
    for use in uses:
        by_path.setdefault(use.decoder.path, []).append(use)
    scans = [Scan(own[0].decoder, query.tokenizer) for own in by_path.values()]
    total = sum(scan.size for scan in scans)
    done = 0
    found: list[tuple[DatasetUse, TextMatch, bool]] = []
    with shown(query.progress, "Searching") as progress:

        def advance(size: int) -> None:
            nonlocal done
            done += size
            progress(done, total)

        for scan, own in zip(scans, by_path.values(), strict=True):
            matches = scan.matches(texts, None if unselected else _selected_records(own), advance)
            matches.sort(key=lambda match: (match.item, match.record))
            found += _by_source(matches, own) if matches else []
    return found


def _selected_records(uses: Sequence[DatasetUse]) -> Ints | None:
    """Return the records that any of some uses of one dataset selects, in rising order. None stands for all."""
    lists = []
    for source in {use.decoder.source.fingerprint: use.decoder.source for use in uses}.values():
        chosen = run(source.chosen())
        if chosen is None:
            return None
        lists.append(chosen)
    return distinct(np.concatenate(lists))


def _by_source(matches: list[TextMatch], uses: Sequence[DatasetUse]) -> Iterator[tuple[DatasetUse, TextMatch, bool]]:
    records = np.array([match.record for match in matches])
    selections = []  # For each source, a use and whether the source selects each match.
    for source in dict.fromkeys(use.source for use in uses):
        own = [use for use in uses if use.source == source]
        selected = _selected_records(own)
        selections.append((own[0], np.ones(len(records), bool) if selected is None else np.isin(records, selected)))
    for at, match in enumerate(matches):
        selecting = [use for use, selects in selections if selects[at]]
        yield from ((use, match, True) for use in selecting)
        if not selecting:
            yield uses[0]._replace(source=None), match, False


def _hits(candidates: list[_Candidate], times: int | None) -> Iterator[Hit]:
    for decoder, run_of_candidates in groupby(candidates, lambda each: each.use.decoder):
        own = list(run_of_candidates)
        for first in range(0, len(own), _HITS_AT_ONCE):
            yield from _hits_in(decoder, own[first : first + _HITS_AT_ONCE], times)


def _hits_in(decoder: Decoder, candidates: list[_Candidate], times: int | None) -> Iterator[Hit]:
    """Finish some hits in one dataset, with one read of their origins and one of their rows."""
    records = np.array([each.match.record for each in candidates])
    origins = run(decoder.shards.origins(records))
    for each, origin, learned in zip(candidates, origins, _learned_rows(decoder, candidates), strict=True):
        most_learned = (learned / np.diff(each.match.spans).ravel()).argmax()
        start, stop = each.match.spans[most_learned].tolist()
        yield Hit(
            item=each.match.item,
            source=each.use.source,
            path=decoder.path,
            fingerprint=decoder.shards.table.fingerprint,
            record=each.match.record,
            start=start,
            stop=stop,
            positions=each.positions[:times],
            whole=each.whole[:times],
            has_more=times is not None and len(each.positions) > times,
            learned=int(learned[most_learned]),
            occurrences=len(each.match.spans),
            selected=each.is_selected,
            file=origin.get("file"),
            line=origin.get("line"),
            id=origin.get("id"),
        )


def _learned_rows(decoder: Decoder, candidates: list[_Candidate]) -> list[Ints]:
    """For each candidate, count the rows that the stored masks mark in each of its spans."""
    counts = [len(each.match.spans) for each in candidates]
    starts, stops = np.concatenate([each.match.spans for each in candidates]).T
    learned = lengths = stops - starts
    if masks := [name for name in candidates[0].use.masks if name in (decoder.dtype.names or ())]:
        records = np.repeat([each.match.record for each in candidates], counts)
        extents = run(AllRecords(decoder.shards).records(records))
        extents = extents._replace(starts=extents.starts + starts, lengths=lengths)
        rows = run(decoder.shards.rows.read(extents)).joined(decoder.dtype)
        is_marked = np.any([rows[name] for name in masks], axis=0)
        learned = np.diff(running_total(is_marked)[running_total(lengths)])
    return np.split(learned, running_total(counts)[1:-1])


def indices_with_id(spec: StorageSpec, id: str | int) -> list[int]:
    """Return the indices of a storage's documents that have an id, or raise if there are none."""
    if isinstance(id, bool) or not isinstance(id, str | int | np.integer):
        raise TypeError(f"id must be a string or an integer, not {type(id).__name__}.")
    with closing(spec.open_records()) as source:
        records = records_with_id(source.shards, str(id))
        chosen = run(source.chosen())
    if not len(records):
        raise ValueError(f"No document of {spec.path} has the id {id!r}. Ids are stored by build, from --id-field.")
    indices = records if chosen is None else np.isin(chosen, records).nonzero()[0]
    if not len(indices):
        raise ValueError(f"The id {id!r} is that of document {records[0]} of {spec.path}, which is not selected.")
    return list(indices.tolist())
