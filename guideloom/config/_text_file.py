"""The classes that a `TextFileTokenDataset` names if release 0.1.0 or 0.2.0 saved it with `torch.save`."""

from typing import Any

from fsspec.implementations.local import LocalFileSystem


class TextFile:
    _filesystem: Any
    _path: str

    def local_path(self) -> str | None:
        """Return the file's absolute path, unless it is at a URL."""
        return self._path if isinstance(self._filesystem, LocalFileSystem) else None


class _WebServer:
    pass
