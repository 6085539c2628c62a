"""States of version 1, which releases 0.1.0 and 0.2.0 saved. This module is frozen: what it accepts must not change.

Those states know their data by display text, and only this module may parse that text:
- `view` is the description's `text`. A mix's amendments follow it, each as " amended at POSITION to HASH".
- `data_fingerprint` is its `fingerprint`. The notes " [rows=HASH]" and " [global_batch=N]" may follow. For a mix from a
  recipe, a space and a JSON object come last, which has each source's text, shortened fingerprint and length.
- `order` is the order's repr, to which the record loader adds ", after set_epoch(N)".
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice, permutations, zip_longest
from typing import Any

import xxhash

from guideloom.errors import CheckpointError
from guideloom.views._descriptions import Description, joint_fingerprint
from guideloom.views.states._tree import StateNotes
from guideloom.views.states._wording import OTHER_ROWS, SPLIT_ADVICE, Differences, unmatched_amendment

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""  # A user's name. The patterns below step over it.
_AMENDMENT = re.compile(rf"({_QUOTED})| amended at ([0-9]{{1,20}}) to ([0-9a-f]{{16}})")
_WEIGHTS = re.compile(rf"({_QUOTED})|, weights=\w+")
_SETTING = re.compile(rf"({_QUOTED})|\b(\w+)=({_QUOTED}|\w+\b(?!\())")
_NOTE = re.compile(r" \[(rows=\w+|global_batch=[0-9]{1,20})\]")
_GROUPED = re.compile(r"LengthGrouped\(group_size=([1-9][0-9]{0,5})\)")
_LATER_PASS = re.compile(r"after set_epoch\(([0-9]+)\)")

_ORDERS_TRIED = 5040  # All those of seven sources.
_LONGEST_LIST = 2000  # In characters.


def notes_in_text(state: Mapping[str, Any]) -> StateNotes:
    order = str(state.get("order"))
    grouped, later_pass = _GROUPED.fullmatch(order), _LATER_PASS.search(order)
    global_batch = _note(str(state.get("data_fingerprint")), "global_batch")
    return StateNotes(
        global_batch=int(global_batch) if global_batch else None,
        group_size=int(grouped[1]) if grouped else None,
        pass_number=int(later_pass[1]) if later_pass else 0,
    )


def _note(entry: str, name: str) -> str | None:
    """Return the value of a note in the entry `data_fingerprint`."""
    notes = dict(note.split("=") for note in _NOTE.findall(entry.partition(" {")[0]))
    return notes.get(name)


def _probed_rows(data: Description) -> str:
    """Join the `probed_rows` under a view, as the note `rows` has them."""
    if "" in data.sources and data.kind != "MixedDataset":
        return _probed_rows(data.sources[""])
    hashes = "".join(map(_probed_rows, data.sources.values()))
    return xxhash.xxh3_128_hexdigest(hashes.encode()) if hashes else data.probed_rows


def amendments_in_text(text: str) -> list[tuple[int, str]]:
    """Return the position and the hash of each amendment."""
    return [(int(at), change) for _, at, change in _AMENDMENT.findall(text) if at]


def differences_in_text(state: Mapping[str, Any], data: Description, position: int | None) -> Differences:
    """Compare a state with the data. Given its `position` in a mix, amendments from there on make no difference."""
    old_text, new_text = _without(_AMENDMENT, state["view"]), _without(_AMENDMENT, data.text)
    old_amendments, new_amendments = amendments_in_text(state["view"]), amendments_in_text(data.text)
    changes = [
        *_view_changes(old_text, new_text),
        *_amendment_changes(old_amendments, new_amendments, position),
        *_fingerprint_changes(state["data_fingerprint"], data),
    ]
    if state["num_samples"] != data.length and old_amendments == new_amendments and old_text == new_text:
        changes.append(f"num_samples was {state['num_samples']} and is now {data.length}")
    may_be_a_split = any(sign in change for change in changes for sign in ("Subset(", "data_fingerprint"))
    return Differences(changes, SPLIT_ADVICE if may_be_a_split else "")


def _without(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda found: found[1] or "", text)


def _view_changes(then: str, now: str) -> Iterator[str]:
    old, new = _without(_WEIGHTS, then), _without(_WEIGHTS, now)
    if old == new:
        if then != now:
            yield "the mix has other weights, stages or source names (to change them from here on, use amend)"
        return
    settings = _setting_changes(old, new)
    for name, change in settings:
        yield change + (" (to extend a mix, use amend)" if name == "num_samples" else "")
    if not settings:
        yield f"view was {old!r} and is now {new!r}"


def _setting_changes(then: str, now: str) -> list[tuple[str, str]]:
    """Return each setting that differs with its wording, if two texts differ only in the values of settings."""
    old_frame, new_frame = (_SETTING.sub(lambda found: found[1] or f"{found[2]}=", text) for text in (then, now))
    if old_frame != new_frame:
        return []
    pairs = zip(_SETTING.findall(then), _SETTING.findall(now), strict=False)
    return [(name, f"{name} was {old} and is now {new}") for (_, name, old), (_, _, new) in pairs if old != new]


def _amendment_changes(then: list[tuple[int, str]], now: list[tuple[int, str]], position: int | None) -> Iterator[str]:
    for old, new in zip_longest(then, now):
        if old == new:
            continue
        old_at, new_at = (each[0] if each else None for each in (old, new))
        if position is not None and all(at is None or at >= position for at in (old_at, new_at)):
            return
        if old_at == new_at:
            yield f"the amendment at position {new_at:,} has other settings or data"
        else:
            yield unmatched_amendment(old_at, new_at)
        return


def _fingerprint_changes(entry: str, data: Description) -> Iterator[str]:
    fingerprint, brace, listed = entry.partition(" {")
    fingerprint = _NOTE.sub("", fingerprint)
    if fingerprint == data.fingerprint:
        if _note(entry, "rows") not in (None, _probed_rows(data)):
            yield f"the data {OTHER_ROWS}"
        return
    while "" in data.sources and data.kind != "MixedDataset":
        data = data.sources[""]
    changes = "; ".join(_source_changes(brace + listed, data)) if listed and data.kind == "MixedDataset" else ""
    yield changes[:_LONGEST_LIST] or _unlisted_change(fingerprint, data)


def _source_changes(listed: str, mix: Description) -> Iterator[str]:
    try:
        then = {name: (str(text), data, int(length)) for name, (text, data, length) in json.loads(listed).items()}
    except (ValueError, TypeError, RecursionError):
        raise CheckpointError("The state's data_fingerprint is damaged. Pass it as state_dict() gave it.") from None
    now = {name: (source.text, source.fingerprint[:12], source.length) for name, source in mix.sources.items()}
    for name in then | now:
        if name not in now:
            yield f"source {name!r} is gone (to stop drawing from it, amend its weight to 0)"
        elif name not in then:
            yield f"source {name!r} is new (add it in an amendment)"
        elif then[name][0] != now[name][0]:
            old, new = then[name][0], now[name][0]
            settings = _setting_changes(_without(_WEIGHTS, old), _without(_WEIGHTS, new))
            yield from (f"source {name!r}: {change}" for _, change in settings)
            if not settings:
                yield f"source {name!r} was {old} and is now {new}"
        elif then[name] != now[name]:
            yield f"source {name!r} has other data: {then[name][2]:,} samples then, and {now[name][2]:,} now"


def _unlisted_change(fingerprint: str, data: Description) -> str:
    """Say what little one hash of all the data can tell."""
    if not data.sources:
        return f"data_fingerprint was {fingerprint!r} and is now {data.fingerprint!r}"
    orders = islice(permutations(data.sources.values()), _ORDERS_TRIED if len(data.sources) <= 20 else 0)
    if any(joint_fingerprint(order) == fingerprint for order in orders):
        return "the sources are the same, but have changed places (in a config, the order of `shards` counts)"
    listed = [f"{name!r} is {source.text} of {source.length:,} samples" for name, source in data.sources.items()]
    return (
        "data_fingerprint differs, so a source was added, removed or moved, or has other data or settings "
        f"(now {', '.join(listed)[:_LONGEST_LIST]})"
    )
