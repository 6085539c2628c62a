"""How one dataset refers to another, so that it still finds it when both are moved, or when it is moved alone."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from guideloom.storage.shards._location import Location


class Link(msgspec.Struct, frozen=True):
    """A stored reference to a directory."""

    absolute: str  # It holds no secret.
    relative: str | None  # From the directory that holds the link, if both lie in one store.

    def places(self, home: Location, storage_options: Mapping[str, Any] | None) -> list[Location]:
        """List where the target may be, given the directory `home` that holds the link. The relative place is first."""
        absolute = Location(self.absolute, storage_options)
        if self.relative is None:
            return [absolute]
        place = _resolved(home)
        for name in self.relative.split("/"):
            place = place.split()[0] if name == ".." else place.child(name)
        return [place] if place.path == self.absolute else [place, absolute]


def link_to(target: Location, home: Location) -> Link:
    """Make the link to `target` that the directory `home` can store."""
    there, here = _resolved(target).path, _resolved(home).path
    are_local = not (target.is_url or home.is_url)
    in_one_store = are_local or urlsplit(there)[:2] == urlsplit(here)[:2]
    return Link(there, posixpath.relpath(f"/{there}", f"/{here}") if in_one_store else None)


def _resolved(location: Location) -> Location:
    return location if location.is_url else Location(os.path.realpath(location.path))
