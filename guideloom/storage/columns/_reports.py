"""What a join tells its caller."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JoinReport:
    """The columns that a join wrote, and what found no partner on either side, with the first few keys of each."""

    columns: tuple[str, ...]
    matched_records: int
    unmatched_records: int
    unmatched_rows: int
    unmatched_record_keys: tuple[Any, ...]
    unmatched_row_keys: tuple[Any, ...]
