"""Every error of our own. Each also derives from the built-in one that a caller would reach for."""

__all__ = [
    "CheckpointError",
    "ClosedError",
    "ColumnError",
    "DatasetNotFoundError",
    "FormatVersionError",
    "GuideLoomError",
    "ManifestError",
    "MissingExtraError",
    "ReadError",
    "RecipeError",
    "RecordError",
    "SchemaError",
    "SelectionError",
    "ShardCorruptError",
    "ShardExistsError",
    "UnfinishedError",
    "UnsafeDataError",
    "WorkerError",
]


class GuideLoomError(Exception):
    """The base of all errors about data, storage and loading."""


class DatasetNotFoundError(GuideLoomError, FileNotFoundError):
    """The path holds no dataset."""


class ShardCorruptError(GuideLoomError):
    """A file is missing, or is not what was committed."""


class UnfinishedError(GuideLoomError):
    """A shard or a whole dataset is still being written, or its writer stopped."""


class ShardExistsError(GuideLoomError, FileExistsError):
    """The shard is already committed, by an earlier run or by another writer."""


class ManifestError(GuideLoomError, ValueError):
    """A manifest or commit record cannot be trusted."""


class FormatVersionError(ManifestError):
    """The data was written by a newer release."""


class SchemaError(GuideLoomError, ValueError):
    """The data is of another kind, dtype or format than the one asked for."""


class RecordError(GuideLoomError, ValueError):
    """A record cannot be stored, or decoded, without loss."""


class ColumnError(GuideLoomError, ValueError):
    """A column is unknown, is stale or cannot be written, or a condition over columns cannot be evaluated."""


class SelectionError(GuideLoomError, ValueError):
    """A selection is empty, or its dataset is not the one that it was made from."""


class RecipeError(GuideLoomError, ValueError):
    """A recipe is malformed, or a view cannot be written as one."""


class UnsafeDataError(GuideLoomError, ValueError):
    """Reading the data would run code, and the caller has not allowed that."""


class ReadError(GuideLoomError, OSError):
    """A backend could not deliver the bytes asked for."""


class ClosedError(GuideLoomError, ValueError):
    """A reader, writer or iterator was used while not open."""


class CheckpointError(GuideLoomError, ValueError):
    """A saved state is malformed, or belongs to other data or settings."""


class WorkerError(GuideLoomError, RuntimeError):
    """A worker died, or failed in a way that cannot be raised as it was."""


class MissingExtraError(GuideLoomError, ImportError):
    """An optional dependency is not installed."""
