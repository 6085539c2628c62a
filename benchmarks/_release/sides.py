"""The release's code, and data that it can read."""

import os
import shutil
import subprocess
from pathlib import Path

from guideloom.storage.shards._directory import record_name

from guideloom.storage.shards._catalog import Catalog, decode, encode

RELEASE = "8c532b3"


def check_out(folder: Path) -> None:
    """Put the release's package into a new folder, for PYTHONPATH."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE, "guideloom"], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)


def catalog_of(folder: Path) -> Catalog:
    return decode((folder / "manifest.json").read_bytes(), "manifest.json")


def as_released(data: Path, copy: Path) -> None:
    """Link a tree's files, so that both share the page cache, and list its datasets' shards without checksums."""
    shutil.copytree(data, copy, copy_function=os.link)
    for manifest in copy.rglob("manifest.json"):
        catalog = catalog_of(manifest.parent).without_checksums()
        records = {manifest.with_name(record_name(shard.number)): [shard] for shard in catalog.shards}
        for path, shards in (records | {manifest: catalog.shards}).items():
            path.unlink()  # It is a link to the original.
            path.write_bytes(encode(Catalog(catalog.schema, shards)))
