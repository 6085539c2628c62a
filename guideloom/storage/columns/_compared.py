"""The other datasets that marks of copies depend on."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from guideloom.errors import DatasetNotFoundError, GuideLoomError
from guideloom.storage.columns._commit import Compared
from guideloom.storage.shards import Location, RowField, link_to, parse_dtype

_Options = Mapping[str, Any] | None


def compared(dataset: Location, layout: str, dtype: str | tuple[RowField, ...] | None) -> Compared:
    """Describe a dataset as it is. `seen_from` then makes the link relative to the dataset that stores it."""
    return Compared(link_to(dataset, dataset), layout, dtype, _fingerprint(dataset, layout, dtype))


def seen_from(other: Compared, place: Location, home: Location) -> Compared:
    """Return `other` with a link that leads from the dataset at `home` to `place`."""
    return replace(other, link=link_to(place, home))


def _fingerprint(place: Location, layout: str, dtype: str | tuple[RowField, ...] | None) -> str:
    if layout == "guideloom":
        return place.table().fingerprint
    from guideloom.storage.foreign import open_foreign

    shards = open_foreign(place, layout, None if dtype is None else parse_dtype(dtype), None)
    if shards is None:
        raise DatasetNotFoundError(f"{place.path} holds no dataset.")
    with closing(shards):
        return shards.table.fingerprint


def look_up(other: Compared, home: Location, options: _Options) -> tuple[Location, str | None]:
    """Return where a compared dataset lies, and why the marks no longer hold, if they do not.

    A dataset that is gone leaves the marks valid, since it has no text to add or to leak.
    """
    places = other.link.places(home, options)
    for place in places:
        try:
            fingerprint = _fingerprint(place, other.layout, other.dtype)
        except DatasetNotFoundError:
            continue
        except (GuideLoomError, OSError) as error:
            return place, f"dedup compared it with {place.path}, which cannot be read ({str(error).rstrip('.')})"
        is_same = fingerprint == other.fingerprint
        return place, None if is_same else f"dedup compared it with {place.path}, which has changed since"
    return places[-1], None
