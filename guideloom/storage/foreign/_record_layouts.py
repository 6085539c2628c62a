"""Telling token files from the layouts of other records (tars, Arrow and class folders), which only `convert` reads."""

import os
import re

from guideloom.storage.foreign._paths import FileNaming, glob_matches, visible
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.shards import Location, is_own_entry

TAR_SUFFIX = r"\.(tar(\.(gz|zst|bz2|xz))?|tgz)"
# Each layout, and the file names that show it. `corpus` has the code that reads them.
RECORD_LAYOUTS = {
    "webdataset": re.compile(f".*{TAR_SUFFIX}", re.IGNORECASE),
    "folders": None,
    "arrow": re.compile(r".*\.(arrow|feather)|dataset_dict\.json", re.IGNORECASE),
}
RUN_CONVERT = "Run `guideloom convert`, or call guideloom.convert."
_TOKEN_INDEX = "index.json"  # Of MDS or LitData.


def layout_of_records(location: Location, probe: Probe | None = None) -> str | None:
    """Return the layout of the tars or Arrow files at a location, by their names. None if any file may hold tokens."""
    names = _names_at(location, probe or Probe(location.backend(scan=True)))
    data_suffixes = FileNaming().data_suffixes
    if any(name.endswith(data_suffixes) or name == _TOKEN_INDEX or is_own_entry(name) for name in names):
        return None
    for layout, pattern in RECORD_LAYOUTS.items():
        if pattern and any(map(pattern.fullmatch, names)):
            return layout
    return None


def _names_at(location: Location, probe: Probe) -> list[str]:
    """Return the names in a directory, or those that an open-ended glob matches, or else the location's own name."""
    if (names := probe.entries(location)) is not None:
        return visible(names)
    _, name = location.split()
    if name.endswith("*") and not location.is_web:
        return [os.path.basename(path) for path in glob_matches(location, probe)]
    return [name]
