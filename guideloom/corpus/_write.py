"""`write`: its arguments, checked and put together."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

from guideloom._shards import PathLike
from guideloom._util import whole_number
from guideloom.corpus._calls import records_of_calls, shards_of_values
from guideloom.corpus._fingerprint import name_of
from guideloom.corpus._packing import FormatEncoder
from guideloom.corpus._run import OnError, Run, key, paths_or_items
from guideloom.corpus._runners import Progress
from guideloom.corpus._splits import ITEMS_SHARD_BYTES, ShardInput, shards_of_whole_files
from guideloom.corpus._summary import BuildSummary
from guideloom.storage_format import DocumentFieldsFormat


def write(
    inputs: PathLike | Iterable[Any],
    output: PathLike,
    function: Callable[[Any], Iterable[Any]],
    storage_format: Any = None,
    *,
    name: str | None = None,
    attributes: Mapping[str, Any] | None = None,
    id_field: str = "id",
    keep: str | Iterable[str] = (),
    validation: float = 0.0,
    on_error: OnError = "stop",
    shard_bytes: int | None = None,
    shard_inputs: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    task: int | None = None,
    tasks: int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> BuildSummary:
    """Store the records that `function` yields for each input, in order, as a sealed dataset.

    If the function always gives the same records for an input, the bytes never depend on workers, executor or restarts.
    Run again, it keeps the shards that are finished. The arguments that are not listed here are those of `build`.

    Args:
        inputs: A file, folder, glob or URL, or a list of them: the function then gets each file, as a `Path` or, in a
            store, as its URL. Any other iterable gives values that can be pickled, which it gets as they are. A list of
            strings names files, so pass other strings as `iter(strings)`.
        output: The dataset's directory or URL.
        function: Takes one input, and yields any number of records or returns a list of them.
        storage_format: A format for documents or for a stream. By default, `DocumentFieldsFormat()`.
        name: What a rerun knows the function and the format by, in the place of a hash of your code and of the values
            that it names. Under one name, no change in those is noticed.
        attributes: JSON values that describe the whole dataset, as for `sync_writer`.
        id_field: The key of a record's id, which is kept with its origin.
        keep: Fields to store as columns too. A stream's records may have these, and an id, beside their rows.
        validation: The fraction of records that goes to `output/validation`, chosen by a hash of each one's bytes.
        on_error: Whether the run stops when the function raises or the format refuses a record, or counts and lists
            that and goes on. Errors of the machine, such as a lost connection or a lack of memory, always stop it.
        shard_bytes: The most input that goes into one shard, by the size of the files or of the pickled values.
        shard_inputs: The most inputs that go into one shard. Give it where small inputs yield much.
        workers: As for `build`, except that the default is 1 once JAX is imported, since JAX hangs after a fork.
    """
    if not callable(function):
        raise TypeError(f"function must take an input and yield records, but it is {function!r}.")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {name!r}.")
    shard_inputs = None if shard_inputs is None else whole_number("shard_inputs", shard_inputs, 1)
    if "jax" in sys.modules and (workers, executor, scheduler) == (None, None, None):
        workers = 1  # A process that is forked after JAX has started hangs once it computes.
    where = workers, executor, scheduler, task, tasks
    run = Run(output, keep, validation, on_error, shard_bytes, *where, overwrite, storage_options, progress)
    storage_format = DocumentFieldsFormat() if storage_format is None else storage_format
    settings = {"name": name_of(function, storage_format) if name is None else name}
    read = partial(records_of_calls, function)
    encoder = FormatEncoder(read, settings, storage_format, attributes, key("id_field", id_field), run.kept.values())
    paths, values = paths_or_items(inputs)
    shards: Iterable[ShardInput]
    if values is None:
        shards = shards_of_whole_files(run.find(paths), run.shard_bytes, shard_inputs)
    elif isinstance(inputs, set | frozenset):
        raise TypeError("A set has no order, so each run would give another dataset. Pass sorted(inputs).")
    else:
        shards = shards_of_values(values, run.shard_bytes or ITEMS_SHARD_BYTES, shard_inputs)
    summary = run.make(shards, encoder)
    if overwrite and name is not None and summary.shards_kept:
        warnings.warn(
            f"{summary.shards_kept:,} shards of {run.location.path} are kept from an earlier run with the name "
            f"{name!r}. If the function gives other records now, give a new `name`.",
            stacklevel=2,
        )
    elif overwrite and summary.shards_kept == summary.shards and run.tasks == 1:
        warnings.warn(
            f"{run.location.path} is kept as it is, since its inputs and its function seem the same. If a library or a "
            "file that the function reads has changed, give a new `name`.",
            stacklevel=2,
        )
    return summary
