"""Finding another tool's files at a location, and recognising their layout."""

from collections.abc import Sequence
from typing import NamedTuple

from guideloom.errors import DatasetNotFoundError, SchemaError
from guideloom.storage.foreign._held_out import refuse_mixed_directory, refuse_mixed_glob
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._lookalikes import refuse_lookalike
from guideloom.storage.foreign._paths import FileNaming, named_files, visible
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.foreign._record_layouts import RECORD_LAYOUTS, RUN_CONVERT
from guideloom.storage.foreign.layouts import LAYOUTS, RAW, has_dolma_sidecar, is_guideloom1_file, raw_or_dolma
from guideloom.storage.shards import Location, is_own_entry


class FoundFiles(NamedTuple):
    """The files of one layout, in order."""

    layout: ForeignLayout
    paths: list[str]
    is_taken_as_raw: bool = False  # Whether the user has said that the files hold bare tokens.


def find_token_files(location: Location, probe: Probe, layout: str | None, *, thorough: bool) -> FoundFiles | None:
    """Find the files of the named layout, or raise. Without a `layout`, find those of any, or return None.

    With `thorough`, Dolma's sidecars are used however large they are.
    """
    named = None if layout is None else _layout_named(layout)
    found = _find(location, probe, named, thorough)
    if found is None and probe.denial is not None:
        raise probe.denial
    if found is None and layout is not None:
        raise DatasetNotFoundError(f"{location.path} names no files of the {layout} layout. Check the path.")
    return found


def _layout_named(name: str) -> ForeignLayout:
    for layout in LAYOUTS:
        if layout.name == name:
            return layout
    known = ["guideloom", *(layout.name for layout in LAYOUTS), *RECORD_LAYOUTS]
    if name in known[1:]:
        raise SchemaError(f"The layout {name} is not read in place. {RUN_CONVERT}")
    raise ValueError(f"layout must be one of {known} or None, not {name!r}.")


def _find(location: Location, probe: Probe, named: ForeignLayout | None, thorough: bool) -> FoundFiles | None:
    names = probe.entries(location)
    if named is None and any(map(is_own_entry, names or ())):
        return None
    directory = location.directory(probe.backend)
    for layout in [named] if named else LAYOUTS:
        if layout.find_in_directory and (paths := layout.find_in_directory(probe, directory, names)):
            return FoundFiles(layout, paths)
    if named and named.find_in_directory:
        return None

    naming = FileNaming()
    suffixes = (named.suffix,) if named and named.suffix else naming.data_suffixes
    if paths := naming.data_files(map(directory.file, visible(names or ())), suffixes):
        refuse_mixed_directory(location.path, paths)
    elif paths := named_files(location, probe, suffixes, may_be_file=names is None):
        refuse_mixed_glob(location.path, paths)
    else:
        return None
    if old := list(filter(is_guideloom1_file, paths)):
        raise SchemaError(f"{old[0]} is part of a GuideLoom 1.x dataset. Give its directory, and leave layout out.")
    return FoundFiles(named or _common_layout(probe, paths, naming, thorough), paths, named is RAW)


def _common_layout(probe: Probe, paths: Sequence[str], naming: FileNaming, thorough: bool) -> ForeignLayout:
    """Recognise the layout of each file, and raise unless all have the same."""
    probe.exist([sidecar for path in paths for sidecar in naming.sidecars_of(path)])  # In one round, not file by file.
    examples: dict[ForeignLayout, str] = {}
    for path, head in zip(paths, probe.heads(paths), strict=True):
        examples.setdefault(_layout_of(probe, path, head, naming), path)
    (layout, first), *others = examples.items()
    if others:
        other, second = others[0]
        raise SchemaError(
            f"{first} has the {layout.name} layout, but {second} has the {other.name} layout. "
            "Name the files of one of them with a glob or with layout. If a header or an index was lost, copy it again."
        )
    return raw_or_dolma(probe, paths, thorough=thorough) if layout is RAW else layout


def _layout_of(probe: Probe, path: str, head: bytes, naming: FileNaming) -> ForeignLayout:
    """Return the layout that recognises a file. A file that none recognises is RAW, if it can be bare tokens."""
    for layout in sorted(LAYOUTS, key=lambda layout: not path.endswith(layout.suffix)):
        if layout.recognises(probe, path, head) or layout.has_header(probe, path, head):
            return layout
    if not path.lower().endswith(naming.data_suffixes):
        raise DatasetNotFoundError(
            f"{path} is not a token file of a known layout. Give a dataset's directory, run `guideloom build` if it "
            "holds text or `guideloom convert` if it is a tar or Arrow, or pass layout='raw' and dtype if it holds "
            "bare tokens."
        )
    if head or not has_dolma_sidecar(probe, path):  # For an empty file, the sidecar says whether it should be empty.
        refuse_lookalike(path, head)
    return RAW
