"""`write`: checks its arguments, hashes the function, cuts the inputs into shards, and runs a `Build`."""

import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

from guideloom._core import ProgressArgument, flag, shown, whole_number
from guideloom._ingest.files import check_inputs
from guideloom.corpus.jobs import ArrayTask, RunnerOptions
from guideloom.corpus.make.common import (
    ITEMS_SHARD_BYTES,
    Build,
    BuildOptions,
    BuildSummary,
    FormatEncoder,
    OnError,
    ShardInput,
    changed_side_files,
    checked_key,
    list_inputs,
    paths_or_items,
    shards_of_whole_files,
    stored_reports,
    stored_settings,
)
from guideloom.corpus.make.from_function._calls import default_shard_inputs, records_of_calls, shards_of_values
from guideloom.corpus.make.from_function._fingerprint import Fingerprint, function_fingerprint
from guideloom.errors import ShardExistsError
from guideloom.storage.formats import DocumentFieldsFormat
from guideloom.storage.shards import Location, PathLike

_CUTS = "cuts"  # The version of the default cuts. Release 0.2.0 stored none, and made 2√n shards of n values.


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
    keep_finished: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressArgument = None,
) -> BuildSummary:
    """Store the records that `function` yields for each input, in order, as a sealed dataset.

    If the function always gives the same records for an input, the bytes never depend on workers, executor or restarts.
    Run again, it keeps the shards that are finished, and refuses if the function, a value that it names or a file that
    it reads has changed. The arguments that are not listed here are those of `build`.

    Args:
        inputs: A file, folder, glob or URL, or a list of them: the function then gets each file, as a `Path` or, in a
            store, as its URL. Any other iterable gives values that can be pickled, which it gets as they are. A list of
            strings names files, so pass other strings as `iter(strings)`.
        output: The dataset's directory or URL.
        function: Takes one input, and yields any number of records or returns a list of them.
        storage_format: A format for documents or for a stream. By default, `DocumentFieldsFormat()`.
        name: Stands for what a hash of the function cannot see, such as a library, a model or a database.
            A rerun keeps shards only under the same name, so change it when those change.
        attributes: JSON values that describe the whole dataset, as for `sync_writer`.
        id_field: The key of a record's id, which is kept with its origin.
        keep: Fields to store as columns too. A stream's records may have these, and an id, beside their rows.
        validation: The fraction of records that goes to `output/validation`, chosen by a hash of each one's bytes.
        on_error: Whether the run stops when the function raises or the format refuses a record, or counts and lists
            that and goes on. Errors of the machine, such as a lost connection or a lack of memory, always stop it.
        shard_bytes: The most input that goes into one shard, by the size of the files or of the pickled values.
        shard_inputs: The most inputs that go into one shard. Give it where small inputs yield or take much, since
            one shard is one worker's job. By default a list gives up to 32 shards, and a generator few.
        workers: As for `build`, except that the default is 1 once JAX is imported, since JAX hangs after a fork.
        overwrite: Whether to replace what is there. Every shard is then written anew, unless `keep_finished` is given.
        keep_finished: Whether to keep the finished shards though the function differs, as after you have mended it.
    """
    if not callable(function):
        raise TypeError(f"function must take an input and yield records, but it is {function!r}.")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {name!r}.")
    shard_inputs = None if shard_inputs is None else whole_number("shard_inputs", shard_inputs, 1)
    if "jax" in sys.modules and (workers, executor, scheduler) == (None, None, None):
        workers = 1  # A process that is forked after JAX has started hangs once it computes.
    options = BuildOptions.checked(
        output,
        keep=keep,
        validation=validation,
        on_error=on_error,
        shard_bytes=shard_bytes,
        runner=RunnerOptions(workers, executor, scheduler),
        task=ArrayTask.checked(task, tasks),
        overwrite=overwrite,
        storage_options=storage_options,
    )
    if storage_format is None:
        storage_format = DocumentFieldsFormat()
    settings = _settings(name, stored_settings(options.output) if flag("keep_finished", keep_finished) else None)
    fingerprint = function_fingerprint(function, storage_format)
    encoder = FormatEncoder(
        options,
        storage_format,
        read=partial(records_of_calls, function),
        settings=settings,
        function_hash=fingerprint.digest,
        attributes=attributes,
        id_field=checked_key("id_field", id_field),
        runs_users_code=True,
    )
    with shown(progress, "Writing") as progress:
        expected_inputs = operator.length_hint(inputs)
        paths, values = paths_or_items(inputs)
        listing = list_inputs(paths, options)
        shards: Iterable[ShardInput]
        if values is None:
            check_inputs(listing.files)
            shards = shards_of_whole_files(listing.files, options.shard_bytes, shard_inputs)
        elif isinstance(inputs, set | frozenset):
            raise TypeError("A set has no order, so each run would give another dataset. Pass sorted(inputs).")
        else:
            max_inputs = _max_inputs(shard_inputs, expected_inputs, settings)
            shards = shards_of_values(values, options.shard_bytes or ITEMS_SHARD_BYTES, max_inputs)

        if fingerprint.unseen and name is None and not keep_finished and not options.task.is_alone:
            raise ValueError(f"Array tasks cannot compare their functions: {fingerprint.unseen}. Give them one `name`.")
        if keep_finished:
            build = Build(options, encoder, reuse="any function")
        elif overwrite:
            build = Build(options, encoder, reuse="none")
        else:
            _refuse_other_work(options.output, fingerprint, name)
            build = Build(options, encoder, reuse="same function")
        return build.run(shards, listing, progress)


def _settings(name: str | None, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """Return what a rerun must agree on. An `earlier` write that is to be kept brings its name and its cuts."""
    if earlier is None or "name" not in earlier:
        return {"name": name, _CUTS: 2}
    settings = {key: value for key, value in earlier.items() if key in ("name", _CUTS)}
    return settings if name is None else settings | {"name": name}


def _max_inputs(shard_inputs: int | None, expected_inputs: int, settings: dict[str, Any]) -> Callable[[int], int]:
    if shard_inputs:
        return lambda first: shard_inputs
    return default_shard_inputs(expected_inputs) if _CUTS in settings else math.isqrt


def _refuse_other_work(output: Location, fingerprint: Fingerprint, name: str | None) -> None:
    """Raise unless this function is known to have made all the shards that are there."""
    is_of_write = "name" in (stored_settings(output) or {})
    reports = list(stored_reports(output).values()) if is_of_write else []
    functions = {report.function for report in reports}
    if "" in functions:
        reason = "has shards of GuideLoom 0.2.0, whose function cannot be compared with this one"
    elif functions - {fingerprint.digest}:
        reason = "has shards of another function: its code, a value that it names or the format differs"
    elif functions and fingerprint.unseen and name is None:
        reason = f"has shards of a function that cannot be compared with this one: {fingerprint.unseen}"
    elif changed := changed_side_files(reports):
        reason = f"has shards for which the function read {min(changed)}, and that has changed since"
    else:
        return
    raise ShardExistsError(
        f"{output.path} {reason}. If the finished shards are still right, give keep_finished=True. If not, "
        "use a new directory or overwrite=True."
    )
