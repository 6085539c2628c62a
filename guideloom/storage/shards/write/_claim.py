"""Claiming a directory for a job that makes a whole dataset: a build, a merge or a conversion.

Readers refuse the directory from `Claim.take` until `Claim.release`. A job that stops in between leaves its marker
there, by which a rerun knows its own work. Each job decides for itself which of the shards there it can keep.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from guideloom.errors import ShardExistsError
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._names import INCOMPLETE, MANIFEST
from guideloom.storage.shards.directory import IncompleteMarker, explained_errors, read_incomplete_marker, seal

_LOCK = ".lock"


class Claim:
    """One job's use of a directory. The constructor refuses a place that cannot take a dataset, and writes nothing."""

    def __init__(self, location: Location) -> None:
        refuse_file(location)
        refuse_guideloom1(location)
        self.directory = location.directory()

    def take(self, advice: str, job: Any = None) -> None:
        """Make readers refuse the directory, with this advice. `job` names the work, as JSON can hold it."""
        self.directory.publish(INCOMPLETE, _encoded_marker(advice, job), replace=True)
        self.directory.delete(MANIFEST)

    def take_empty(self, advice: str, job: Any) -> None:
        """Take a directory that the job found empty, unless another job has got there since."""
        with suppress(FileExistsError):
            self.directory.publish(INCOMPLETE, _encoded_marker(advice, job), replace=False)
        if self.holder() == job:
            if self.directory.read(MANIFEST) is None:
                return
            self.directory.delete(INCOMPLETE)  # The other job has finished already.
        raise ShardExistsError(f"Another job has just written to {self.directory.path}. Give each its own directory.")

    def holder(self) -> Any:
        """Return the name of the job that has the directory, or None."""
        marker = read_incomplete_marker(self.directory)
        return marker and marker.job

    def delete_shards(self, first: int) -> None:
        """Remove every shard from number `first` on, committed or not."""
        for name in self.directory.shard_entries(first):
            if name.endswith(".unfinished"):
                self.directory.unmark(name)
            else:
                self.directory.delete(name)

    def delete_dataset(self) -> None:
        """Remove the dataset, complete or not. Other files in the directory stay."""
        self.directory.delete(MANIFEST)
        self.directory.delete(INCOMPLETE)
        self.delete_shards(0)

    def release(self) -> None:
        """Seal the dataset and let readers in. None of the job's writers may still be at work."""
        seal(self.directory, release=True)


@contextmanager
def in_turn(output: Location) -> Iterator[None]:
    """Wait for other jobs that write this directory, as when every rank makes the same call, where there are locks.

    The lock is on a folder within the directory, since readers hold the lock of the directory itself.
    """
    lock = output.child(_LOCK)
    with ExitStack() as held:
        while not output.is_url:
            with suppress(FileNotFoundError, FileExistsError):  # The job before this one removes the folder.
                with explained_errors(output.path):
                    os.makedirs(lock.path, exist_ok=True)
                held.enter_context(output.directory().committing(_LOCK))
                held.callback(lock.directory().remove_if_empty)
                break
        yield


def _encoded_marker(advice: str, job: Any) -> bytes:
    return msgspec.json.encode(IncompleteMarker(advice, job), order="deterministic")


def refuse_file(folder: Location) -> None:
    """Raise if a file stands where this directory, or one above it, would have to be."""
    if folder.is_url:
        return
    for path in (Path(folder.path), *Path(folder.path).parents):
        if path.is_symlink() and not path.exists():
            raise NotADirectoryError(f"{path} is a link to {os.readlink(path)}, which does not exist. Create that.")
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file, but the output needs a directory there. Choose another one.")


def refuse_guideloom1(location: Location) -> None:
    """Raise for a directory of GuideLoom 1.x: new shards in our format would hide the shards that are there."""
    for name in ("0000000.in_band.bin", "0000000.out_of_band.index"):
        with suppress(FileNotFoundError, NotADirectoryError):
            location.backend().size(location.directory().file(name))
            raise ShardExistsError(
                f"{location.path} holds a dataset of GuideLoom 1.x, which is read-only. "
                "Write to another directory. To add to this data, run `guideloom convert` on it first."
            )
