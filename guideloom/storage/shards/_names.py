"""The names of the entries in a dataset's directory. docs/format.md says what each entry means."""

import os
import re

MANIFEST = "manifest.json"
INCOMPLETE = "dataset.unfinished"
VALIDATION = "validation"  # The folder, within a dataset, where a build puts the documents that it holds out.
TEMPORARY = ".tmp"
# A shard's commit record, its marker, or one of its data files.
SHARD_FILE = re.compile(r"(?P<shard>[0-9]{7})\.(?P<rest>json|unfinished|[0-9a-f]{16}\.[a-z_]+)")
PAUSE = re.compile(r"(?P<shard>[0-9]{7})\.(?P<overwrite>over)?writing")
_NOTE_OR_PAUSE = re.compile(r"[0-9]{7}\.(replacing|writing|overwriting)")


def commit_record_name(shard: int) -> str:
    """Name the file that lists a shard's data files. The shard exists once this file does."""
    return f"{shard:07d}.json"


def marker_name(shard: int) -> str:
    """Name the entry which says that a writer has begun this shard."""
    return f"{shard:07d}.unfinished"


def note_name(shard: int) -> str:
    """Name the entry which says that a writer is replacing this shard."""
    return f"{shard:07d}.replacing"


def pause_name(shard: int, overwrite: bool) -> str:
    """Name the entry which says that a writer has committed this shard, and has neither begun another nor closed."""
    return f"{shard:07d}.{'overwriting' if overwrite else 'writing'}"


def temporary_name(name: str) -> str:
    """Make a unique name to write a file under, before it is published as `name`."""
    return f".{name}.{os.urandom(8).hex()}{TEMPORARY}"


def published_as(name: str) -> str:
    """Return the name that a temporary file was meant to get, or "" for any other file."""
    return name.removeprefix(".").removesuffix(TEMPORARY).rpartition(".")[0] if name.endswith(TEMPORARY) else ""


def is_own_entry(name: str) -> bool:
    """Say whether an entry can only belong to a dataset of ours. The manifest does not count: other tools have one."""
    return name == INCOMPLETE or bool(SHARD_FILE.fullmatch(name))


def is_leftover(name: str) -> bool:
    """Say whether an entry is a note, a pause or one of our temporary files. A sealed dataset needs none of them."""
    final_name = published_as(name)
    return final_name == MANIFEST or is_own_entry(final_name) or bool(_NOTE_OR_PAUSE.fullmatch(final_name or name))
