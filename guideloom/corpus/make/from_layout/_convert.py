"""`convert`: runs a `Build` on a layout of records, and leaves token files to `storage.maintain`."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from numpy.typing import DTypeLike

from guideloom._core import ProgressArgument, shown
from guideloom._ingest.files import Records, check_inputs
from guideloom._ingest.tokenizers import digest
from guideloom.corpus.jobs import Advance, ArrayTask, RunnerOptions
from guideloom.corpus.make.common import (
    Build,
    BuildOptions,
    BuildSummary,
    FileSplit,
    FormatEncoder,
    OnError,
    kept_fields,
    shards_of_whole_files,
)
from guideloom.corpus.make.from_layout._layouts import LAYOUT_READERS, LayoutData, expand_braces
from guideloom.errors import DatasetNotFoundError
from guideloom.storage.columns import BUILT_IN
from guideloom.storage.foreign import layout_of_records
from guideloom.storage.formats import DocumentFieldsFormat
from guideloom.storage.maintain import convert_tokens
from guideloom.storage.shards import Location, PathLike

_MAX_CLASS_BYTES = 2**19  # Of the names in the attributes, which every shard's commit record repeats.


def convert(
    source: PathLike,
    output: PathLike,
    *,
    to: Literal["guideloom", "megatron"] = "guideloom",
    layout: str | None = None,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    keep: str | Iterable[str] | None = None,
    validation: float = 0.0,
    on_error: OnError = "stop",
    shard_bytes: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    task: int | None = None,
    tasks: int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressArgument = None,
) -> BuildSummary | None:
    """Copy data into a sealed dataset of ours or, with `to="megatron"`, into `output.bin` and `output.idx`.

    Nothing is unpickled, and nothing is overwritten unasked. The same call can be run again, after an interruption or
    after it has finished. `progress` is as for `corpus.build`.

    For token files, `source`, `layout` and `dtype` are as for `open_storage`. MosaicML MDS and GuideLoom 1.x streams
    with metadata can be sources too. `column` picks the MDS column, or the field to export, that holds the tokens. For
    files without document boundaries, `eos_id` (the token that ends each document) or `bos_id` (that begins it) finds
    them.

    The layouts "webdataset" (tars), "folders" (a folder for each class) and "arrow" (what `datasets` saves) become
    documents in `DocumentFieldsFormat`, with media as their encoded bytes. Only these take the arguments from `keep` to
    `overwrite`, which are those of `corpus.write`, and return its summary. By default, `keep` is the class.
    Their `source` may have braces, as in "{a,b}/part-{000..127}.tar".
    """
    for_tokens: dict[str, Any] = {"to": to, "dtype": dtype, "column": column, "eos_id": eos_id, "bos_id": bos_id}
    for_records: dict[str, Any] = {
        "keep": keep,
        "validation": validation,
        "on_error": on_error,
        "shard_bytes": shard_bytes,
        "workers": workers,
        "executor": executor,
        "scheduler": scheduler,
        "task": task,
        "tasks": tasks,
        "overwrite": overwrite,
    }
    with shown(progress, "Converting") as progress:
        found = layout or _layout_of(source, storage_options)
        if not isinstance(found, str) or found not in LAYOUT_READERS:
            reason = f"is for the layouts {', '.join(LAYOUT_READERS)}. Give one of those as layout, or leave it out"
            _refuse_given(for_records, reason)
            try:
                convert_tokens(
                    source, output, layout=layout, storage_options=storage_options, progress=progress, **for_tokens
                )
            except DatasetNotFoundError as error:
                if layout is None and to == "guideloom":
                    error.add_note("A folder for each class needs --layout folders; nested tars, --layout webdataset.")
                raise
            return None

        _refuse_given(for_tokens, f"is for token files, not for the layout {found}. Leave it out")
        options = BuildOptions.checked(
            output,
            keep=keep or (),
            validation=validation,
            on_error=on_error,
            shard_bytes=shard_bytes,
            runner=RunnerOptions(workers, executor, scheduler),
            task=ArrayTask.checked(task, tasks),
            overwrite=overwrite,
            storage_options=storage_options,
        )
        data = LAYOUT_READERS[found](os.fspath(source), options)
        check_inputs(data.files, to_take_all="name them in braces, as in '{train,test}-*.tar'")
        if keep is None:
            columns = [f"{name}={name}" for name in data.class_fields if name.lower() not in BUILT_IN]
            options = replace(options, keep=kept_fields(columns))
        shards = shards_of_whole_files(data.files, options.shard_bytes)
        return Build(options, _encoder(found, data, options)).run(shards, data.listing, progress)


def _encoder(layout: str, data: LayoutData, options: BuildOptions) -> FormatEncoder:
    return FormatEncoder(
        options,
        DocumentFieldsFormat(),
        read=partial(_read_split, data.read),
        settings={"layout": layout, "the classes' hash": digest(data.classes)},
        function_hash=data.version,
        attributes=_attributes(data.classes),
        id_field=data.id_field,
    )


def _layout_of(source: PathLike, storage_options: Mapping[str, Any] | None) -> str | None:
    first = expand_braces(os.fspath(source))[0] if isinstance(source, str | os.PathLike) else source
    return layout_of_records(Location(first, storage_options))


def _read_split(read: Callable[..., Records], split: FileSplit, advance: Advance) -> Records:
    return read(split.source, advance)


def _refuse_given(arguments: Mapping[str, Any], reason: str) -> None:
    """Raise if any of these arguments of `convert` differs from its default."""
    defaults = convert.__kwdefaults__ or {}
    for name, value in arguments.items():
        if value is not defaults[name] and (defaults[name] is None or value != defaults[name]):
            raise ValueError(f"{name} {reason}.")


def _attributes(classes: dict[str, list[str]]) -> dict[str, Any]:
    """Names that are too many to store give way to their hash, by which a mix still tells other classes apart."""
    if len(str(classes).encode()) > _MAX_CLASS_BYTES:
        return {"classes": {field: digest(names) for field, names in classes.items()}}
    return {"classes": classes} if classes else {}
