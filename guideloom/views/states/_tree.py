"""The tree of views that a state stores in its `view` entry, as one JSON string. docs/checkpoints.md has the format.

Invariants:
- Views that give the same samples in the same way have the same tree: it holds no paths, no functions, no empty
  settings, and no map that has neither a name nor a seed.
- Equal subtrees are stored once, and so are equal settings. A node only refers to nodes before it, so neither writing
  nor reading recurses.
- A checksum covers all else. A tree that passes it was written by this module, and needs no further validation.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from guideloom.errors import CheckpointError
from guideloom.views._descriptions import Description, hash_of

_HASH_DIGITS = 16


class StateNotes(NamedTuple):
    """What a state must know of its loader, but has no key for."""

    global_batch: int | None = None  # Saved under Lightning, which counts an epoch's batches itself.
    group_size: int | None = None  # Of a `LengthGrouped` order.
    pass_number: int = 0  # Of the record loader, if earlier passes count towards its position.


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One view of a stored tree. Nodes with the same `digest` are equal, with everything below them."""

    kind: str
    settings: Mapping[str, Any]
    length: int
    data: str
    sources: Mapping[str, Node]
    probed_rows: str
    digest: str


class Tree(NamedTuple):
    root: Node
    notes: StateNotes
    has_probed_rows: bool


class _Tables(NamedTuple):
    """The JSON of a tree's two lists, and its hash."""

    text: str
    checksum: str


_tables: WeakKeyDictionary[Description, _Tables] = WeakKeyDictionary()


def tree_text(description: Description, notes: StateNotes) -> str:
    """Return the `view` entry of a state. The JSON is made once for each description."""
    if description not in _tables:
        _tables[description] = _TableWriter().tables_of(description)
    return _with_notes(_tables[description], notes)


def tree_of(description: Description) -> Tree:
    return read_tree(tree_text(description, StateNotes()))


def read_tree(text: str) -> Tree:
    """Read the `view` entry of a state."""
    try:
        stored = json.loads(text)
        tables = _tables_of(stored["kinds"], stored["views"])
        is_intact = stored.keys() == {"checksum", "notes", "kinds", "views"}
        is_intact &= stored["checksum"] == _checksum(tables, stored["notes"])
    except (ValueError, TypeError, KeyError, RecursionError):
        is_intact = False
    if not is_intact:
        raise CheckpointError(
            f"The state's view is damaged, or was edited: it begins {text[:60]!r}. Pass the state exactly as "
            "state_dict() gave it. With that state, strict=False goes on with other data or settings."
        )
    kinds = [(kind, settings, hash_of(kind, _json(settings))) for kind, settings in stored["kinds"]]
    nodes: list[Node] = []
    for row in stored["views"]:
        nodes.append(_node(kinds, nodes, *row))
    notes = StateNotes(**{name: value for name, value in stored["notes"].items() if name in StateNotes._fields})
    return Tree(nodes[-1], notes, any(node.probed_rows for node in nodes))


def _node(
    kinds: list[tuple[str, dict[str, Any], str]],
    earlier: list[Node],
    kind_number: int,
    length: int,
    data: str,
    source_numbers: dict[str, int] | None = None,
    probed_rows: str = "",
) -> Node:
    kind, settings, kind_digest = kinds[kind_number]
    sources = {name: earlier[number] for name, number in (source_numbers or {}).items()}
    digest = hash_of(kind_digest, length, data, probed_rows, [(name, each.digest) for name, each in sources.items()])
    return Node(kind, settings, length, data, sources, probed_rows, digest)


class _TableWriter:
    def __init__(self) -> None:
        self._kinds: dict[str, int] = {}  # The number of each kind with its settings, by their JSON.
        self._views: dict[str, int] = {}  # The same for each node.

    def tables_of(self, root: Description) -> _Tables:
        numbers: dict[Description, int] = {}
        for description in _sources_first(root):
            sources = {name: numbers[source] for name, source in description.sources.items()}
            if description.kind == "map":
                numbers[description] = self._add_map(description, sources[""])
            else:
                numbers[description] = self._add(description.kind, description.settings, description, sources)
        return _tables_of([*map(json.loads, self._kinds)], [*map(json.loads, self._views)])

    def _add_map(self, description: Description, source: int) -> int:
        """Store a map's name and its seed as a node each. A state cannot know the function, so that is all."""
        settings = {name: value for name, value in description.settings.items() if value is not None}
        seed = settings.pop("seed", 0)
        if settings:
            source = self._add("map", settings, description, {"": source})
        if seed:
            source = self._add("random_map", {"seed": seed}, description, {"": source})
        return source

    def _add(self, kind: str, settings: Mapping[str, Any], description: Description, sources: dict[str, int]) -> int:
        given = {name: value for name, value in settings.items() if value not in (None, (), [], {})}
        kind_number = self._kinds.setdefault(_json([kind, given], sort_keys=True), len(self._kinds))
        row: list[Any] = [kind_number, description.length, description.data[:_HASH_DIGITS]]
        if sources or description.probed_rows:
            row.append(sources)
        if description.probed_rows:
            row.append(description.probed_rows[:_HASH_DIGITS])
        return self._views.setdefault(_json(row), len(self._views))


def _sources_first(root: Description) -> Iterator[Description]:
    """Yield each description of a tree once, after all of its sources."""
    seen, path = {root}, [(root, iter(root.sources.values()))]
    while path:
        description, sources = path[-1]
        source = next(sources, None)
        if source is None:
            path.pop()
            yield description
        elif source not in seen:
            seen.add(source)
            path.append((source, iter(source.sources.values())))


def _tables_of(kinds: Any, views: Any) -> _Tables:
    text = f'"kinds":{_json(kinds)},"views":{_json(views)}'
    return _Tables(text, hash_of(text))


@lru_cache(4)
def _with_notes(tables: _Tables, notes: StateNotes) -> str:
    given = {name: value for name, value in notes._asdict().items() if value}
    return f'{{"checksum":"{_checksum(tables, given)}","notes":{_json(given)},{tables.text}}}'


def _checksum(tables: _Tables, notes: Any) -> str:
    return hash_of(tables.checksum, _json(notes))[:_HASH_DIGITS]


def _json(value: Any, sort_keys: bool = False) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys)
