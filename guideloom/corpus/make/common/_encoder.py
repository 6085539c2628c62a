"""`RecordEncoder`: all that differs between the jobs that make a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from guideloom._ingest.files import Records
from guideloom.corpus.jobs import Advance
from guideloom.corpus.make.common._summary import Tally
from guideloom.storage.shards import Location
from guideloom.storage.writing import EncodedRecords, JoinedRecords, Writer


class RecordEncoder(ABC):
    """Says how records are read, prepared one by one, and encoded in batches. It is sent to the workers."""

    id_field: str
    command = "call"  # What a message tells the user to run again.
    tokenizer_json: bytes | None = None
    has_loss_mask = False
    runs_users_code = False  # Whether files besides the inputs may decide the records.

    # Each shard's report stores these three, and a rerun keeps the shard only if they are the same.
    limits: Sequence[int] = ()  # The settings that decide which records are bad, and nothing else.
    rules = 0  # The version of our own rules for such records. See `Rules`.
    function_hash = ""  # Stands for the code that makes the records, where the settings do not.

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return what a rerun must agree on. Datasets store these names and values."""

    @abstractmethod
    def records(self, split: Any, advance: Advance) -> Records:
        """Yield the line and the record for each record of a split."""

    @abstractmethod
    def prepare(self, record: Any) -> tuple[Any, int]:
        """Check a record, and return its value and size. An empty record has the size 0.

        Raise `RecordError` or `UnicodeError` for a bad record.
        """

    @abstractmethod
    def encode(self, values: list[Any], tally: Tally) -> JoinedRecords | EncodedRecords:
        """Return a record for each prepared value."""

    @abstractmethod
    def split_key(self, value: Any) -> Any:
        """Return the bytes whose hash sends a prepared value to training or validation. They must never change."""

    @abstractmethod
    def writer(self, location: Location) -> Writer[Any]:
        """Make a writer that may replace shards."""

    def use_threads(self, count: int) -> None:  # noqa: B027
        """Use at most this many threads from now on."""

    def batch_bytes(self, threads: int) -> int:
        """Return how much to prepare before it is encoded."""
        return 2**20
