"""`view.find()`: the samples or positions that hold a text, worked out without replaying the run."""

from functools import partial
from typing import Any

import numpy as np

from guideloom._io import run
from guideloom.errors import SchemaError
from guideloom.storage.looking import DatasetUse, Hits, Query, TextMatch, find_hits
from guideloom.views._descriptions import Description
from guideloom.views._open_view import OpenView, Sought
from guideloom.views.looking._routes import first_equal, leaves, named_children, outermost_mix
from guideloom.views.looking._until import Until, position_until
from guideloom.views.states import changes_below_maps


def find_in_view(view: OpenView, query: Query, until: Until) -> Hits:
    if until is not None and not view.info.endless:
        raise ValueError("until needs a mix, since only a mix has its own order. Leave it out to search all samples.")
    stop = position_until(until, view.info)
    sightings = partial(_sightings, view, stop)
    default_stop = stop if until is None and view.info.endless else None
    check_loader = partial(_check_loader, view.info.description, default_stop)
    uses = _dataset_uses(view)
    return find_hits(query, uses, sightings, "position" if view.info.endless else "sample", stop, check_loader)


def _dataset_uses(view: OpenView) -> list[DatasetUse]:
    mix = outermost_mix(view)
    children = named_children(mix) if mix else [(None, view)]
    found = [(source, leaf) for source, child in children for leaf in leaves(child)]
    if unsearched := list(dict.fromkeys(source for source, leaf in found if not leaf.decoder)):
        way_out = ", or search each storage, and give its hits' records to mix.positions_of" if mix else ""
        raise SchemaError(
            f"find searches only storages, and would miss what a sequence of your own holds, as in "
            f"{f'the sources {unsearched}' if mix else 'this view'}. Build a dataset of the sequence{way_out}."
        )
    return [DatasetUse(leaf.decoder, source, leaf.masks) for source, leaf in found if leaf.decoder]


def _check_loader(searched: Description, default_stop: int | None, loader: Any) -> None:
    """Refuse a loader of another run, in which the same positions hold other samples. Maps change no position.

    `default_stop` is where the search of a mix ended, unless the user chose that.
    """
    if changes := changes_below_maps(loader.state_dict(), searched):
        raise ValueError(
            f"The loader does not read the view that was searched. From the loader's view to that view: {changes}. "
            "Search loader.dataset."
        )
    if default_stop is not None and loader.position > default_stop:
        raise ValueError(
            f"The loader is at position {loader.position:,}, but only the first {default_stop:,} were searched. "
            "Give find until=loader.state_dict()."
        )


def _sightings(view: OpenView, stop: int, use: DatasetUse, match: TextMatch, most: int) -> tuple[list[int], list[bool]]:
    """Return the first `most` samples before `stop` that hold any of a match's tokens, and which hold a whole text.

    `view.find` may give too many samples, and traces decide. A sample that comes in many passes is traced once.
    """
    sought = Sought(use.decoder.path, match.record, match.spans, use.source)
    lengths = match.spans[:, 1] - match.spans[:, 0]
    positions: list[int] = []
    whole: list[bool] = []
    first = 0
    while wanted := most - len(positions):
        found = view.find(sought, range(first, stop), wanted)
        traced, inverse = np.unique(first_equal(view, found), return_inverse=True)
        held = [sought.rows_in(run(view.trace(position))) for position in found[traced].tolist()]
        holds_any = np.array([rows.any() for rows in held], bool)[inverse]
        holds_all = np.array([(rows == lengths).any() for rows in held], bool)[inverse]
        positions += found[holds_any].tolist()
        whole += holds_all[holds_any].tolist()
        if len(found) < wanted:
            break
        first = int(found[-1]) + 1
    return positions, whole
