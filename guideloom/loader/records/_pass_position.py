"""How far a pass of a `DataLoader` is, and its checkpoint."""

import json
import math
import sys
from typing import Any

from guideloom.errors import CheckpointError
from guideloom.loader.engine import Cursor, changed_settings, check_restore, check_state
from guideloom.loader.records._chain import OperationChain
from guideloom.loader.records._grain import GrainSampler
from guideloom.views import Info
from guideloom.views.states import STATE_VERSION, StateNotes, data_entries

_LONGEST_STATE = 2**26


class PassPosition:
    """How far a pass is. An iterator moves it, and the loader reads it.

    It holds no workers, so they stop when a loop is left. The cursor's epoch counts whole passes, each of `num_epochs`
    epochs. Only `set_epoch` changes it.
    """

    def __init__(self, chain: OperationChain, settings: dict[str, Any], info: Info, shards_were_found: bool) -> None:
        self.chain = chain
        self.info = info
        self._loader_settings = settings
        self._shards_were_found = shards_were_found
        self.cursor = Cursor(len(chain.beginning))
        self.is_restored = self.has_ended = False
        self._first_offset = 0

    @property
    def first(self) -> int:
        """The positions of all earlier passes. A sampler has one order, and an endless run one pass."""
        chain = self.chain
        has_passes = not isinstance(chain.order, GrainSampler) and chain.end < sys.maxsize
        return self.cursor.epoch * chain.end if has_passes else 0

    def start_pass(self, number: int) -> None:
        self.cursor.move_to(number)
        self.has_ended = False
        self._first_offset = 0

    def saved(self) -> str:
        """Return the state, as JSON."""
        return json.dumps(self._current_state())

    def restore(self, state: bytes | str) -> None:
        current = self._current_state()
        saved = check_state(_parsed(state), current)
        # Operations that hold records back have used some beyond the offset, and a sampler may have used any.
        is_exact = self.info.endless and not any(saved["skips"]) and not isinstance(self.chain.order, GrainSampler)
        position = self.first + saved["offset"] if is_exact else None
        check_restore(saved, self._pass_settings(), self.info, position, strict=None)
        self._check_shards(saved)
        skips = saved["skips"]
        if len(skips) != len(current["skips"]) or not all(type(skip) is int and skip >= 0 for skip in skips):
            raise CheckpointError(f"The state's skips must be {len(current['skips'])} whole numbers.")
        self.cursor.state = (saved["offset"], *skips)
        self._first_offset = saved["offset"]
        self.is_restored = True
        self.has_ended = False

    def _check_shards(self, saved: dict[str, Any]) -> None:
        if self._shards_were_found and saved["shard_count"] == 1 < self.chain.shard_count:
            raise CheckpointError(
                f"The state is of a loader that gave all the records, but this job has {self.chain.shard_count} "
                "processes. To divide the rest between them, pass shard_index and shard_count. For each to go on with "
                "all of it, pass shard_count=1."
            )
        if (changes := changed_settings(saved, self._shard_entries())) and (culprit := self._out_of_step()):
            raise CheckpointError(
                f"The state belongs to another shard: {changes}. After {culprit}, each shard has a position "
                "of its own, so keep the number of shards and give each the state that it saved."
            )

    def _current_state(self) -> dict[str, Any]:
        chain = self.chain
        offset, *skips = self.cursor.state
        if not self._out_of_step():
            # Count a short last batch as whole. Otherwise a shard that ran out first would see the rest as unread.
            step = chain.shard_count * math.prod(operation._group_size or 1 for operation in chain.operations)
            offset += (self._first_offset - offset) % step
        notes = StateNotes(pass_number=self.cursor.epoch if self.first else 0)
        settings = data_entries(self.info.description, notes) | self._pass_settings()
        return {"version": STATE_VERSION, "offset": offset, "skips": skips, **self._shard_entries(), **settings}

    def _pass_settings(self) -> dict[str, Any]:
        if not self.first:
            return self._loader_settings
        return self._loader_settings | {
            "order": f"{self._loader_settings['order']}, after set_epoch({self.cursor.epoch})"
        }

    def _shard_entries(self) -> dict[str, int]:
        return {"shard_index": self.chain.shard_index, "shard_count": self.chain.shard_count}

    def _out_of_step(self) -> str | None:
        """Name the first operation after which shards no longer take equal numbers of records for each result."""
        return next((op._saved_text() for op in self.chain.operations if op._holds_records or not op._is_regular), None)


def _parsed(state: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(state) if len(state) <= _LONGEST_STATE else None
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or "offset" not in parsed:
        raise CheckpointError(f"The state must be the JSON that get_state() gave, not {repr(state)[:80]}.")
    return parsed
