"""Converting between our format and other tools'. The work is in `conversion`, which loads at first use."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from numpy.typing import DTypeLike

from guideloom._shards import Location, PathLike
from guideloom._util import whole_number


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
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Copy data into a sealed dataset of ours or, with `to="megatron"`, into `output.bin` and `output.idx`.

    `source`, `layout` and `dtype` are as for `open_storage`. MosaicML MDS and GuideLoom 1.x streams with metadata can
    be sources too. `column` picks the MDS column, or the field to export, that holds the tokens. For files without
    document boundaries, `eos_id` (the token that ends each document) or `bos_id` (that begins it) finds them.

    Nothing is unpickled and nothing is overwritten. The same call can be run again, after an interruption or after it
    has finished: what is there is compared with the source. `progress` is called with the bytes done and the total.
    """
    from guideloom.filesystem._conversion._sources import open_source
    from guideloom.filesystem._conversion._streams import Delimiter
    from guideloom.filesystem._conversion._to_guideloom import write_guideloom
    from guideloom.filesystem._conversion._to_megatron import write_megatron

    if to not in ("guideloom", "megatron"):
        raise ValueError(f"to must be 'guideloom' or 'megatron', not {to!r}.")
    if not isinstance(column, str | None):
        raise TypeError(f"column must be a name, not {column!r}.")
    if eos_id is not None and bos_id is not None:
        raise ValueError("Give eos_id or bos_id, not both: one of them is enough to tell documents apart.")
    delimiter = None if eos_id is None else Delimiter(whole_number("eos_id", eos_id), ends=True)
    delimiter = delimiter if bos_id is None else Delimiter(whole_number("bos_id", bos_id), ends=False)
    target, write = Location(output, storage_options), write_megatron if to == "megatron" else write_guideloom
    with open_source(source, storage_options, layout, dtype, column, delimiter, export=to == "megatron") as data:
        write(data, target, progress)
