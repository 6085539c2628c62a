"""The half of `guideloom.convert` that copies token files. It needs no format and no workers."""

from collections.abc import Mapping
from typing import Any, Literal

from numpy.typing import DTypeLike

from guideloom._core import Progress, whole_number
from guideloom.storage.shards import Location, PathLike
from guideloom.storage.shards.write import write_dataset


def convert_tokens(
    source: PathLike,
    output: PathLike,
    *,
    to: Literal["guideloom", "megatron"] = "guideloom",
    layout: str | None = None,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress,
) -> None:
    """Copy token files into a sealed dataset of ours or, with `to="megatron"`, into `output.bin` and `output.idx`.

    The arguments are those of `guideloom.convert`. A rerun compares what is there with the source.
    """
    from guideloom.storage.foreign.conversion import Delimiter, open_chunk_source, write_megatron

    if to not in ("guideloom", "megatron"):
        raise ValueError(f"to must be 'guideloom' or 'megatron', not {to!r}.")
    if not isinstance(column, str | None):
        raise TypeError(f"column must be a name, not {column!r}.")
    if eos_id is not None and bos_id is not None:
        raise ValueError("Give eos_id or bos_id, not both: one of them is enough to tell documents apart.")
    delimiter = None
    if eos_id is not None:
        delimiter = Delimiter(whole_number("eos_id", eos_id), ends=True)
    if bos_id is not None:
        delimiter = Delimiter(whole_number("bos_id", bos_id), ends=False)
    target, location = Location(output, storage_options), Location(source, storage_options)
    write = write_megatron if to == "megatron" else write_dataset
    with open_chunk_source(location, layout, dtype, column, delimiter, export=to == "megatron") as data:
        write(data, target, progress)
