"""Opening Arrow files, in the IPC file format or in the stream format, which is what `datasets` saves."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from guideloom._core import require
from guideloom._ingest.files._decoding import PARQUET
from guideloom._ingest.files._input_file import CountingFile, InputFile
from guideloom.errors import GuideLoomError, RecordError

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_JSON = "arrow.json"
_ROWS = 1024  # How many rows become Python objects at once.


@contextmanager
def open_arrow(
    source: InputFile, advance: Callable[[int], None] = lambda _: None
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Give a file's schema and its batches of rows."""
    arrow = require("pyarrow", "text")
    with source.open() as file:
        head = source.read(file, 6)
        if head.startswith(PARQUET):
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


def extension_name(field: Any) -> str:
    """Return the name of a field's extension type, or "". An unregistered type has it in the field's metadata."""
    name = (
        getattr(field.type, "extension_name", "") or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    )
    return str(name)


def inner_fields(field: Any) -> list[Any]:
    """Return the fields of a struct, or the single field of a list or a map."""
    return [field.type.field(at) for at in range(field.type.num_fields)]


def holds_json(field: Any) -> bool:
    return extension_name(field) == _JSON or any(map(holds_json, inner_fields(field)))


def with_json_decoded(value: Any, field: Any) -> Any:
    """Decode the texts within a Python value that its field declares as JSON, as `datasets` does."""
    if value is None or not holds_json(field):
        return value
    if extension_name(field) == _JSON:
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise RecordError(f"its {field.name!r} is declared as JSON, but is none ({error})") from None
    inner = inner_fields(field)
    if isinstance(value, dict):
        return {each.name: with_json_decoded(value[each.name], each) for each in inner}
    if isinstance(value, tuple):  # An entry of a map.
        return tuple(map(with_json_decoded, value, inner))
    return [with_json_decoded(item, inner[0]) for item in value]
