"""What one step of a job leaves for the next step or the next run, in a folder that all workers can reach."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from guideloom._core import Ints
from guideloom.errors import UnfinishedError
from guideloom.storage.reading import Part
from guideloom.storage.shards import Location


class Notes:
    """A folder of small files. Each appears whole and ends with a checksum, and a damaged file counts as missing."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def path(self, name: str) -> str:
        return self.folder.directory().file(name)

    def names(self) -> set[str]:
        return self.folder.directory().names_if_any()

    def write(self, name: str, data: bytes) -> None:
        self.folder.directory().publish(name, data + xxhash.xxh3_64_digest(data), replace=True)

    def read(self, name: str) -> bytes | None:
        stored = self.folder.directory().read(name) or b""
        data, checksum = stored[:-8], stored[-8:]
        return data if xxhash.xxh3_64_digest(data) == checksum else None

    def remove(self, name: str) -> None:
        self.folder.directory().delete(name)

    def remove_all(self) -> None:
        directory = self.folder.directory()
        for name in directory.names_if_any():
            directory.delete(name)
        directory.remove_if_empty()


class StepResults:
    """The result of each step of a job for each part, as rows of integers. Each dataset has a folder of its own.

    Nothing else may be kept in those folders, since `remove_all` deletes every file there. `job_id` must differ
    whenever the results would, so that a rerun never takes the results of other work.
    """

    def __init__(self, job_id: str, folders: Sequence[Location]) -> None:
        self.folders = folders
        self._job_id = job_id
        self._notes = [Notes(folder) for folder in folders]

    def _note_name(self, step: str, part: Part) -> str:
        return f"{self._job_id}.{step}.{part.number:07d}"

    def save(self, step: str, part: Part, rows: Any) -> None:
        self._notes[part.dataset].write(self._note_name(step, part), np.asarray(rows, "<i8").tobytes())

    def load(self, step: str, part: Part, row_width: int) -> Ints:
        notes = self._notes[part.dataset]
        name = self._note_name(step, part)
        data = notes.read(name)
        if data is None:
            notes.remove(name)
            raise UnfinishedError(
                f"{notes.path(name)} is missing or damaged. Check that all workers see the same directory and that "
                "no other job writes there, and run the same command again."
            )
        return np.frombuffer(data, "<i8").reshape(-1, row_width)

    def unfinished(self, step: str, parts: Iterable[Part]) -> list[Part]:
        """Return the parts that have no result for a step."""
        saved = set().union(*(notes.names() for notes in self._notes))
        return [part for part in parts if self._note_name(step, part) not in saved]

    def remove_all(self) -> None:
        for notes in self._notes:
            notes.remove_all()
