"""The arguments that `build`, `write` and `convert` share, as one checked value."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, Self, TypeAlias, get_args

from guideloom._core import flag, require, whole_number
from guideloom.corpus.jobs import ArrayTask, RunnerOptions
from guideloom.storage.columns import checked_name, named_paths
from guideloom.storage.shards import Location, PathLike

OnError: TypeAlias = Literal["stop", "skip"]


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """`build` documents these. They may hold an executor, so they are never sent to a worker."""

    output: Location
    keep: Mapping[str, str]  # For each column, the path of its field in a record.
    validation: float
    skips_bad_records: bool
    shard_bytes: int | None
    runner: RunnerOptions
    task: ArrayTask
    overwrite: bool
    storage_options: Mapping[str, Any] = field(repr=False)

    @classmethod
    def checked(
        cls,
        output: PathLike,
        *,
        keep: str | Iterable[str],
        validation: float,
        on_error: OnError,
        shard_bytes: int | None,
        runner: RunnerOptions,
        task: ArrayTask,
        overwrite: bool,
        storage_options: Mapping[str, Any] | None,
    ) -> Self:
        """Make the options from the arguments as a user gave them."""
        if not isinstance(output, str | os.PathLike) or not os.fspath(output):
            given = output if isinstance(output, str | None) else type(output)
            raise TypeError(f"output must be a path or a URL, not {given!r}.")
        return cls(
            shard_bytes=None if shard_bytes is None else whole_number("shard_bytes", shard_bytes, 1),
            skips_bad_records=checked_choice("on_error", on_error, get_args(OnError)) == "skip",
            validation=_checked_fraction(validation),
            overwrite=flag("overwrite", overwrite),
            output=Location(output, storage_options),
            keep=kept_fields(keep),
            runner=runner,
            task=task,
            storage_options=storage_options or {},
        )


def kept_fields(keep: str | Iterable[str]) -> dict[str, str]:
    """Read the argument `keep`, and return the path of each column's field."""
    paths = {checked_name(name): path for name, path in named_paths("keep", keep).items()}
    if paths:
        require("pyarrow", "select")
    return paths


def _checked_fraction(validation: Any) -> float:
    if isinstance(validation, bool) or not isinstance(validation, Real) or not 0 <= float(validation) < 1:
        raise ValueError(f"validation must be a fraction from 0 to below 1, such as 0.01, not {validation!r}.")
    return float(validation)


def checked_choice(argument: str, value: Any, allowed: Sequence[Any]) -> Any:
    if value not in allowed:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, filter(None, allowed)))}, not {value!r}.")
    return value


def checked_key(argument: str, value: Any) -> str:
    """Check an argument that names a key of a record."""
    if not isinstance(value, str) or not value:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{argument} must be the name of a key, not {value!r}.")
    return value
