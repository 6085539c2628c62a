"""What one step of a job leaves for the next, in a folder that all workers can reach."""

import xxhash

from guideloom.storage.shards import Location


class Notes:
    """A note appears whole, and ends with a checksum. One that is damaged counts as missing."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def file(self, name: str) -> str:
        return self._folder.directory().file(name)

    def names(self) -> set[str]:
        return self._folder.directory().names_if_any()

    def write(self, name: str, data: bytes) -> None:
        self._folder.directory().publish(name, data + xxhash.xxh3_64_digest(data), replace=True)

    def read(self, name: str) -> bytes | None:
        stored = self._folder.directory().read(name) or b""
        return stored[:-8] if xxhash.xxh3_64_digest(stored[:-8]) == stored[-8:] else None

    def remove(self, name: str) -> None:
        self._folder.directory().delete(name)

    def remove_all(self) -> None:
        directory = self._folder.directory()
        for name in directory.names_if_any():
            directory.delete(name)
        directory.remove_if_empty()
