"""Opening Arrow files, in the form for files and in that for streams, which is what `datasets` saves."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from guideloom._inputs._content import CountingFile
from guideloom._inputs._files import InputFile
from guideloom._util import require
from guideloom.errors import GuideLoomError, RecordError
from guideloom.io import PARQUET

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_ROWS = 1024  # That become Python's objects at once.


@contextmanager
def open_arrow(
    source: InputFile, advance: Callable[[int], None] = lambda _: None
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Give a file's schema and its batches of rows."""
    arrow = require("pyarrow", "text")
    with source.open() as file:
        if (head := source.read(file, 6)).startswith(PARQUET):
            raise RecordError(f"{source.name} is Parquet, not Arrow. Load it with `datasets`, and use save_to_disk.")
        is_stream = head != b"ARROW1"
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - len(_END_OF_STREAM)))
        is_ended = source.read(file, len(_END_OF_STREAM)) == _END_OF_STREAM
        file.seek(0)

        def checked(batches: Any) -> Iterator[Any]:
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts its offsets, and bad ones would end the process.
                yield from (batch.slice(start, _ROWS) for start in range(0, len(batch), _ROWS))
            if is_stream and file.tell() != size:
                raise OSError("more follows its end")

        try:
            if is_stream and not is_ended:  # Cut off between two batches, it would only seem shorter.
                raise OSError("its end is missing")
            options = arrow.ipc.IpcReadOptions(use_threads=False)
            opener = arrow.ipc.open_stream if is_stream else arrow.ipc.open_file
            reader = opener(CountingFile(source, file, advance), options=options)
            yield (
                reader.schema,
                checked(reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))),
            )
        except GuideLoomError:
            raise
        except (arrow.ArrowException, OSError) as error:
            raise RecordError(f"{source.name} is truncated, damaged or not Arrow ({error}). Copy it again.") from None
