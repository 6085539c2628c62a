"""The options by which files turn into records, and their limits."""

import codecs
import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from guideloom._ingest.tokenizers.chat import KEYS, SchemaName
from guideloom.errors import RecordError

InputFormat: TypeAlias = Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "tsv-unquoted", "text"]
SplitText: TypeAlias = Literal["file", "paragraph", "line"]


MAX_RECORD_BYTES = 64 * 2**20
MAX_MEDIA_BYTES = 2**31  # Of a file that is stored as it is.
MAX_DEPTH = 100
MASK_KEYS = ("labels", "loss_mask", "completion_mask", "assistant_masks")


@dataclass(frozen=True)
class ReadOptions:
    """How files turn into records. Builds store the fields' names, so never rename one, and give new ones defaults."""

    text_field: str
    id_field: str
    chat: bool
    format: InputFormat | None
    encoding: str | None
    split_text: SplitText
    max_record_bytes: int
    max_depth: int
    split_on: str | None = None
    schema: SchemaName = "messages"  # Only for `chat`.
    keep: tuple[str, ...] | None = ()  # Further fields to read, or None for all of a table's.
    text_option: str = "--text-field"  # How messages tell the user to name `text_field`.
    makes_documents: bool = True  # Whether the texts are trained on, and not just looked up.

    @staticmethod
    def of_fields(first: str, others: tuple[str, ...] | None, option: str, encoding: str | None) -> "ReadOptions":
        """Make options for reading some fields as they are. A table's header is the line that names `first`."""
        return ReadOptions(
            text_field=first,
            id_field=first,
            chat=False,
            format=None,
            encoding=checked_encoding(encoding),
            split_text="file",
            max_record_bytes=MAX_RECORD_BYTES,
            max_depth=MAX_DEPTH,
            keep=others,
            text_option=option,
            makes_documents=False,
        )

    def settings(self) -> dict[str, Any]:
        """Return what a rerun must agree on.

        A setting at its default is left out, so that builds which began before it existed can be continued.
        """
        return {
            setting.name: getattr(self, setting.name)
            for setting in dataclasses.fields(self)
            if not setting.name.startswith("max_") and getattr(self, setting.name) != setting.default
        }

    @property
    def reads_masks(self) -> bool:
        """Whether the text field's name says that it holds token ids, which may have a loss mask beside them."""
        return not self.chat and self.text_field.endswith(("ids", "tokens"))

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """Every field that is read. The text field is the first."""
        return (*self.main_fields, *(self.keep or ()))

    @cached_property
    def main_fields(self) -> tuple[str, ...]:
        """The fields that make a document, without the fields that are only kept as columns."""
        if not self.chat:
            others: tuple[str, ...] = MASK_KEYS if self.reads_masks else ()
        elif self.schema == "preference":  # The text field may name the prompt, and not the schema's first key.
            others = KEYS[self.schema]
        else:
            others = KEYS[self.schema][1:]
        return (self.text_field, self.id_field, *others)

    def too_large(self, remedy: str = "") -> RecordError:
        return RecordError(f"it is larger than {self.max_record_bytes:,} bytes (raise --max-record-bytes{remedy})")

    def too_deep(self) -> RecordError:
        return RecordError(f"it is nested more than {self.max_depth} levels deep (raise --max-depth)")

    def is_too_deep(self, record: Any) -> bool:
        level = [record]
        for _ in range(self.max_depth):
            contents = [value.values() if type(value) is dict else value for value in level]
            level = [item for items in contents for item in items if type(item) is dict or type(item) is list]
            if not level:
                return False
        return True


def checked_encoding(name: str | None) -> str | None:
    """Return Python's standard name for a text encoding, or raise if there is no such encoding."""
    if name is None:
        return None
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, such as 'cp1252', not {name!r}.") from None
    return codecs.lookup(name).name
