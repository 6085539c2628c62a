"""The one-line text of a description. Nothing in this module may change its result.

The text is hashed into the seeds of random maps, the fingerprints of mixes and the identity of amendments, and states
of version 1 hold it. A new view needs nothing here: it gets the general form, `Kind(source, name=value)`.
"""

from collections.abc import Callable, Mapping
from typing import Any


def description_text(kind: str, settings: Mapping[str, Any], length: int, sources: Mapping[str, str]) -> str:
    """Write a view's text from its settings and the texts of its sources."""
    if kind not in _IRREGULAR:
        return f"{kind}({', '.join([*_source_texts(sources), *_setting_texts(settings)])})"
    unused = dict(settings)
    text = _IRREGULAR[kind](unused, length, sources)
    return " with ".join([text, *_setting_texts(unused)])


def _source_texts(sources: Mapping[str, str]) -> list[str]:
    """Several sources are only counted, since the fingerprint covers their texts."""
    if "" in sources and len(sources) == 1:
        return [sources[""]]
    return [f"{len(sources)} views"] if sources else []


def _setting_texts(settings: Mapping[str, Any]) -> list[str]:
    """A dict is written as a tuple of pairs, and left out if it is empty."""
    values = {name: tuple(value.items()) if isinstance(value, dict) else value for name, value in settings.items()}
    return [f"{name}={value!r}" for name, value in values.items() if value != ()]


# Each of these removes the settings that it writes. A setting that was added later is left, and is appended.


def _sequence(settings: dict[str, Any], length: int, sources: Mapping[str, str]) -> str:
    name = settings.pop("name")
    return "sequence" if name is None else f"sequence {name!r}"


def _map(settings: dict[str, Any], length: int, sources: Mapping[str, str]) -> str:
    name = settings.pop("name")
    seed = settings.pop("seed", None)
    return (
        sources[""] + ("" if name is None else f" mapped by {name!r}") + (f" mapped with seed {seed}" if seed else "")
    )


def _subset(settings: dict[str, Any], length: int, sources: Mapping[str, str]) -> str:
    indices = settings.pop("indices")
    if "checksum" in indices:
        return f"Subset({sources['']}, {length} indices {indices['checksum']})"
    return f"Subset({sources['']}, {length} from {indices['start']} by {indices['step']})"


def _shuffled(settings: dict[str, Any], length: int, sources: Mapping[str, str]) -> str:
    return f"Subset({sources['']}, shuffled by seed {settings.pop('seed')})"


_IRREGULAR: dict[str, Callable[[dict[str, Any], int, Mapping[str, str]], str]] = {
    "SequenceDataset": _sequence,
    "map": _map,
    "Subset": _subset,
    "Shuffled": _shuffled,
}
