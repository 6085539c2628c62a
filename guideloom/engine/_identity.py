"""What a checkpoint knows its data by, and what has changed since.

A state holds one hash for all the sources of a mix or a concatenation. So it shows that one of them has changed, and
whether they were only reordered, but not which one it was.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, permutations
from typing import Any, NamedTuple

import xxhash

_ORDERS_TRIED = 5040  # All those of seven sources.
_WEIGHTS = re.compile(r", weights=\w+")


class Identity(NamedTuple):
    view: str
    fingerprint: str
    length: int
    sources: Mapping[str, "Identity"]  # Those of a mix or a concatenation, by name.

    def stored(self) -> dict[str, Any]:
        """Return the entries that a state has for its data."""
        return {"view": self.view, "data_fingerprint": self.fingerprint, "num_samples": self.length}

    def changes_since(self, saved: Mapping[str, Any]) -> Iterator[str]:
        """Describe how this data differs from that of a saved state."""
        view_then, view_now = _WEIGHTS.sub("", saved["view"]), _WEIGHTS.sub("", self.view)
        if view_then != view_now:
            yield f"view was {view_then!r} and is now {view_now!r}"
        elif saved["view"] != self.view:
            yield "the mix has other weights, stages or source names"
        if saved["data_fingerprint"] != self.fingerprint:
            yield self._data_change(saved["data_fingerprint"])
        if saved["num_samples"] != self.length:
            yield f"num_samples was {saved['num_samples']} and is now {self.length}"

    def _data_change(self, fingerprint: str) -> str:
        if not self.sources:
            return f"data_fingerprint was {fingerprint!r} and is now {self.fingerprint!r}"
        orders = islice(permutations(self.sources.values()), _ORDERS_TRIED if len(self.sources) <= 100 else 0)
        if any(joint_fingerprint(order) == fingerprint for order in orders):
            return "the sources are the same, but have changed places (in a config, the order of `shards` counts)"
        listed = [f"{name!r} is {each.view} of {each.length:,} samples" for name, each in self.sources.items()]
        return (
            "data_fingerprint differs, so a source was added, removed or moved, or has other data or settings "
            f"(now {', '.join(listed)[:2000]})"
        )


def digest(*parts: object) -> str:
    """Hash strings, integers, and lists and tuples of them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def joint_fingerprint(sources: Iterable[Identity]) -> str:
    """Hash the identities of several sources, in order."""
    return digest([(source.view, source.fingerprint, source.length) for source in sources])
