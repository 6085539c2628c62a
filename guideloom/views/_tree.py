"""Finding and replacing a view's children, which are the views that its fields hold. `base` is always `View`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from guideloom.views._settings import settings_of


def children_by_field(view: Any, base: type) -> Iterator[tuple[str, str, Any]]:
    """Yield each child's field, its name among the children, and the child."""
    holders = [setting.name for setting in settings_of(type(view)) if setting.holds(base)]
    for field in holders:
        value = getattr(view, field)
        if isinstance(value, base):
            yield field, "" if len(holders) == 1 else field, value
        elif isinstance(value, Mapping):
            yield from ((field, name, child) for name, child in value.items())
        elif isinstance(value, tuple):
            yield from ((field, f"{field}[{place}]", child) for place, child in enumerate(value))


def with_children(view: Any, base: type, children: Mapping[str, Any]) -> Any:
    """Return the same view over other children. A list or a dict of views loses the children that are not given."""
    by_field: dict[str, dict[str, Any]] = {}
    for field, name, _ in children_by_field(view, base):
        kept = by_field.setdefault(field, {})
        if name in children:
            kept[name] = children[name]
    changes: dict[str, Any] = {}
    for field, kept in by_field.items():
        old = getattr(view, field)
        if isinstance(old, base):
            (changes[field],) = kept.values()
        else:
            changes[field] = kept if isinstance(old, Mapping) else list(kept.values())
    return replace(view, **changes)
