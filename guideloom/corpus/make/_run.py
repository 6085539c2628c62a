"""What `build`, `write` and `convert` share: the arguments that say where and how to work, and the run itself."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import chain, islice
from numbers import Real
from typing import Any, Literal, TypeAlias

from guideloom._core import Progress, flag, require, whole_number
from guideloom._ingest.files import InputFile, find_files
from guideloom.corpus.jobs import runner_for
from guideloom.corpus.make._driver import Build
from guideloom.corpus.make._earlier import confirmed
from guideloom.corpus.make._job import Encoder, Job
from guideloom.corpus.make._output import Output
from guideloom.corpus.make._splits import ShardInput
from guideloom.corpus.make._summary import BuildSummary
from guideloom.errors import UnfinishedError
from guideloom.storage.columns import checked_name, named_paths
from guideloom.storage.shards import Location, PathLike

OnError: TypeAlias = Literal["stop", "skip"]


class Run:
    """One call's share of making a dataset. The arguments are those of `build`."""

    def __init__(
        self,
        output: PathLike,
        keep: str | Iterable[str],
        validation: float,
        on_error: OnError,
        shard_bytes: int | None,
        workers: int | None,
        executor: Executor | None,
        scheduler: str | None,
        task: int | None,
        tasks: int | None,
        overwrite: bool,
        storage_options: Mapping[str, Any] | None,
        progress: Progress | None,
    ) -> None:
        if (task is None) != (tasks is None):
            raise ValueError("task and tasks go together: give this job's number, from 0, and the number of jobs.")
        self.tasks = whole_number("tasks", 1 if tasks is None else tasks, 1)
        self._task = whole_number("task", task or 0, 0, self.tasks - 1)
        if not isinstance(output, str | os.PathLike) or not os.fspath(output):
            raise TypeError(f"output must be a path or a URL, not {type(output) if output else output!r}.")
        self.shard_bytes = None if shard_bytes is None else whole_number("shard_bytes", shard_bytes, 1)
        self._skip = choice("on_error", on_error, ("stop", "skip")) == "skip"
        self._validation, self._overwrite = _fraction(validation), flag("overwrite", overwrite)
        self.kept: dict[str, str] = {}
        self._output, self.location = os.fspath(output), Location(output, storage_options)
        self._where = workers, executor, scheduler
        self._storage_options, self._progress = storage_options or {}, progress
        self._paths: Sequence[Any] = ()
        self._files: list[InputFile] = []
        self.keep(keep)

    def keep(self, fields: str | Iterable[str]) -> None:
        """Choose the fields that become columns."""
        self.kept = {checked_name(name): path for name, path in named_paths("keep", fields).items()}
        if self.kept:
            require("pyarrow", "select")

    def find(self, paths: Sequence[Any]) -> list[InputFile]:
        """List the input files, which must stay as they are until the run ends."""
        self._paths, self._files = paths, find_files(paths, self.location.path, self._storage_options)
        return self._files

    def output(self, encoder: Encoder, *, any_function: bool = False, anew: bool = False) -> Output:
        """Describe the directory as a run with this encoder sees it."""
        settings = {**encoder.settings(), "validation": self._validation}
        settings |= {"keep": [f"{name}={path}" for name, path in self.kept.items()]} if self.kept else {}
        limits, masks = encoder.limits if self._skip else None, encoder.masks_version
        how = {"any_function": any_function, "shared": self.tasks > 1, "anew": anew}
        return Output(self.location, settings, limits, masks, encoder.function, **how)

    def make(
        self, shards: Iterable[ShardInput], encoder: Encoder, *, any_function: bool = False, anew: bool = False
    ) -> BuildSummary:
        """Write this task's shards that are not there yet, and seal the dataset if those were the last.

        With `any_function`, shards count as there whichever function made them. With `anew`, none does.
        """
        output = self.output(encoder, any_function=any_function, anew=anew)
        workers, executor, scheduler = self._where
        with closing(Build(output, encoder, self._task, self.tasks, self._overwrite, anew)) as build:
            with runner_for(workers, executor, scheduler, [self._output], light=isinstance(shards, Sequence)) as runner:
                job = Job(output, encoder, self._validation, self._skip)
                if not self._overwrite and output.keep_older_masks():
                    shards = confirmed(shards, job, runner)
                runner.run(job, build.plan(shards, runner), self._progress)
            self._refuse_changed_inputs()
            summary = build.seal()
        _warn_of_skipped(summary)
        return summary

    def _refuse_changed_inputs(self) -> None:
        now = find_files(self._paths, self.location.path, self._storage_options)
        if changed := {source[:3] for source in self._files} ^ {source[:3] for source in now}:
            raise UnfinishedError(f"{min(name for name, *_ in changed)} changed during the build. Run the build again.")


def _warn_of_skipped(summary: BuildSummary) -> None:
    """A cause that takes a twentieth of the records is no accident, and what is left is no longer the same data."""
    records = summary.documents + summary.validation_documents + summary.skipped
    for cause, count in summary.skipped_by_cause.items():
        if count >= max(10, records / 20):
            warnings.warn(
                f"{count:,} of {records:,} records ({count / records:.0%}) were skipped for one cause: {cause}.",
                stacklevel=4,
            )


def paths_or_items(
    inputs: Any, on_first: Callable[[Any], None] | None = None
) -> tuple[list[Any], Iterable[Any] | None]:
    """Tell inputs that name files from any others. `on_first` is shown the first of those others."""
    if isinstance(inputs, str | os.PathLike):
        return [inputs], None
    if isinstance(inputs, Mapping | bytes) or (hasattr(inputs, "iloc") and inputs.ndim > 1):  # A DataFrame has `iloc`.
        raise TypeError(f"Iterating over a {type(inputs).__name__} gives no records. Pass paths, or its rows as dicts.")
    items = iter(inputs)
    first = list(islice(items, 1))
    is_collection = isinstance(inputs, list | tuple | set)
    if is_collection and not first:
        raise ValueError("inputs is empty. Name at least one file.")
    if first and isinstance(first[0], (str | os.PathLike) if is_collection else os.PathLike):
        # A set has no order, and that of Path.glob differs between disks.
        return list(inputs) if isinstance(inputs, list | tuple) else sorted(chain(first, items), key=os.fspath), None
    if first and on_first:
        on_first(first[0])
    return [], chain(first, items)


def _fraction(validation: Any) -> float:
    if isinstance(validation, bool) or not isinstance(validation, Real) or not 0 <= float(validation) < 1:
        raise ValueError(f"validation must be a fraction from 0 to below 1, such as 0.01, not {validation!r}.")
    return float(validation)


def choice(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, filter(None, allowed)))}, not {value!r}.")
    return value


def key(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise (ValueError if value == "" else TypeError)(f"{name} must be the name of a key, not {value!r}.")
    return value
