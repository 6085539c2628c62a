"""How one dataset refers to another, so that it still finds it when both are moved, or when it is moved alone."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from guideloom.storage.shards._location import Location


class Link(msgspec.Struct, frozen=True):
    absolute: str  # With no secret.
    relative: str | None  # From the directory that holds the link, if both lie in one store.

    def places(self, home: Location, storage_options: Mapping[str, Any] | None) -> list[Location]:
        """List where the target may be. The place beside `home` comes first."""
        places = [Location(self.absolute, storage_options)]
        if self.relative is not None:
            place = _resolved(home)
            for name in self.relative.split("/"):
                place = place.split()[0] if name == ".." else place.child(name)
            places = [place] if place.path == self.absolute else [place, *places]
        return places


def link_to(target: Location, home: Location) -> Link:
    there, here = _resolved(target).path, _resolved(home).path
    in_one_store = urlsplit(there)[:2] == urlsplit(here)[:2] if target.is_url or home.is_url else True
    return Link(there, posixpath.relpath(f"/{there}", f"/{here}") if in_one_store else None)


def _resolved(location: Location) -> Location:
    return location if location.is_url else Location(os.path.realpath(location.path))
