"""The names of columns."""

import re
from collections.abc import Iterable
from typing import Any

import xxhash

from guideloom.errors import ColumnError

ORIGIN_COLUMNS = ("file", "line", "id")
BUILT_IN = ("record", "length", *ORIGIN_COLUMNS)
POSITION = "__position"  # A record's number in its selection, which queries carry along.
MAX_COLUMNS = 1000  # The most that one call may write.
_MAX_LENGTH = 200


def checked_name(name: Any) -> str:
    """Return a name under which a column may be stored."""
    if not isinstance(name, str):
        raise TypeError(f"A column's name must be a string, not {name!r}.")
    if not 0 < len(name) <= _MAX_LENGTH or not name.isprintable():
        raise ColumnError(f"A column's name must have 1 to {_MAX_LENGTH} printable characters, unlike {name[:300]!r}.")
    if name.lower() in (*BUILT_IN, POSITION):
        raise ColumnError(
            f"{name!r} is the name of a column that every dataset has. Choose another one. For a field of a file, "
            f"--keep NAME={name} gives it a new name."
        )
    return name


def folder_of(name: str) -> str:
    """Name a column's folder. As in SQL, and on some disks, case makes no difference."""
    lower = name.lower()
    safe = re.sub("[^a-z0-9_-]", "_", lower)[:60]
    return safe if safe == lower else f"{safe}-{xxhash.xxh3_64_hexdigest(lower.encode(errors='replace'))}"


def named_paths(argument: str, given: str | Iterable[str]) -> dict[str, str]:
    """Map column names to fields' paths. Each is given as "NAME=PATH", or as a path whose last part is the name."""
    found: dict[str, str] = {}
    for item in map(str.strip, given.split(",")) if isinstance(given, str) else given:
        if not isinstance(item, str):
            raise TypeError(f"{argument} must be a list of field names, but it holds {item!r}.")
        name, equals, path = item.partition("=")
        if not equals:
            path = item
            name = path.rpartition(".")[2]
        if not name or not path:
            raise ValueError(f"{argument} must name fields as in score, meta.language or NAME=PATH, not {item!r}.")
        add_name(found, name, path)
    return found


def add_name(paths: dict[str, str], name: str, path: str) -> None:
    """Add the column `name`, for the field at `path`. Raise if another field has that name."""
    if paths.get(name) == path:
        return
    for other in paths:
        if other.lower() == name.lower():
            raise ColumnError(
                f"The fields {paths[other]!r} and {path!r} would both become the column {name!r}. Name the fields that "
                f"you want with --keep, and give one of these another name, as in --keep NAME={path}."
            )
    if len(paths) > MAX_COLUMNS:
        raise ColumnError(f"There are more than {MAX_COLUMNS:,} fields. Name those that you want with --keep.")
    paths[name] = path
