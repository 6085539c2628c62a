"""A build's output directory: whether a run may write there, claiming it, and sealing it.

While a build is unfinished, a marker keeps readers out. The marker also names the run that may write. A worker checks
the marker before it begins a shard and before it commits, so a worker that an earlier run left behind changes nothing.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from guideloom._ingest.tokenizers import digest
from guideloom.corpus.make.common._kept_columns import KEPT_FILE, KeptColumns
from guideloom.corpus.make.common._options import BuildOptions
from guideloom.corpus.make.common._reports import REPORT_FILE, SETTINGS_FILE, build_folder, stored_settings, write_json
from guideloom.errors import ShardExistsError
from guideloom.storage import BUILD_FOLDER, TOKENIZER_FILE
from guideloom.storage.shards import INCOMPLETE, TEMPORARY, VALIDATION
from guideloom.storage.shards.check import is_shard_intact
from guideloom.storage.shards.directory import read_incomplete_marker
from guideloom.storage.shards.write import Claim, refuse_file, refuse_guideloom1

_ONE_RUN = "Let one run end before the next begins. To share the work between processes, give each its task and tasks."
# The line counts that array tasks share, and files that were left half written.
_SCRATCH_FILE = re.compile(rf"lines-\w{{32}}\.json|\.(.+\.json|kept-.+)\.\w+{TEMPORARY}")


class OutputDirectory:
    """The output, as one run sees it. It is sent to the workers.

    `settings` are all that decides a shard besides its input. All array tasks with the same settings count as one run,
    except that tasks which write every shard `anew` are another run than the tasks whose work they replace.
    """

    def __init__(self, options: BuildOptions, settings: dict[str, Any], *, anew: bool) -> None:
        self.location = options.output
        self._validation = options.output.child(VALIDATION)
        self.has_validation = bool(options.validation)
        self.datasets = [self.location, self._validation] if self.has_validation else [self.location]
        self.kept_columns = KeptColumns(options.keep, self.datasets)
        self._settings = settings
        self._is_shared = not options.task.is_alone
        self._run_id = digest([settings, anew]) if self._is_shared else os.urandom(16).hex()

    def is_unfinished(self) -> bool:
        return self.location.directory().read(INCOMPLETE) is not None

    def has_same_settings(self) -> bool:
        return stored_settings(self.location) == self._settings

    def has_shards_from(self, first: int) -> bool:
        return any(dataset.directory().shard_entries(first) for dataset in self.datasets)

    def check_shard(self, number: int) -> tuple[int, bool]:
        """Read a shard to its last byte. Return its number, and whether it is as it was committed."""
        return number, all(is_shard_intact(dataset, number) for dataset in self.datasets)

    def refuse_replacing(self) -> None:
        """Raise if writing here would replace what only `overwrite` may replace."""
        # Look for shards before reading the settings: a task that starts just now writes the settings first.
        is_used = self.location.directory().is_used()
        is_validation_used = self._validation.directory().is_used()
        earlier = stored_settings(self.location)
        reason = None
        if earlier is None:
            if is_used or (is_validation_used and self.has_validation):
                reason = "holds a dataset that no build made"
        elif is_used and earlier != self._settings and self._has_reports():
            reason = f"was built with other settings: {'; '.join(_changes(earlier, self._settings))}"
        elif is_used and not self.is_unfinished():
            reason = "holds a finished dataset, and the inputs, the limits or its shards have changed since"
        if reason:
            raise ShardExistsError(
                f"{self.location.path} {reason}. Build into a new directory, or give overwrite=True (--overwrite)."
            )

    def _has_reports(self) -> bool:
        return any(map(REPORT_FILE.fullmatch, build_folder(self.location).names_if_any()))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, where the store has locks. Elsewhere a later run takes over, and this run fails."""
        refuse_file(self.location.child(BUILD_FOLDER))
        for dataset in self.datasets:
            refuse_file(dataset)
            refuse_guideloom1(dataset)
        with build_folder(self.location).occupied(shared=self._is_shared) as is_free:
            if not is_free:
                raise ShardExistsError(f"Another run is writing to {self.location.path}. {_ONE_RUN}")
            yield

    def claim(self, tokenizer_json: bytes | None, command: str) -> None:
        """Store the settings and the tokenizer, and put the marker in place."""
        folder = build_folder(self.location)
        earlier = stored_settings(self.location)
        if earlier and earlier.get("validation") and not self.has_validation:
            Claim(self._validation).delete_dataset()
        if earlier != self._settings or (tokenizer_json and TOKENIZER_FILE not in folder.names_if_any()):
            if tokenizer_json:
                folder.publish(TOKENIZER_FILE, tokenizer_json, replace=True)
            elif earlier:
                folder.delete(TOKENIZER_FILE)
            write_json(self.location, SETTINGS_FILE, self._settings, order="deterministic")
        for claim in map(Claim, self.datasets):
            claim.take(f"Run the same {command} again to finish it, or wait for its other tasks.", self._run_id)

    def is_claimed(self) -> bool:
        """Say whether the marker names this run."""
        marker = read_incomplete_marker(self.location.directory())
        return marker is not None and marker.job == self._run_id

    def check_claim(self) -> None:
        if not self.is_claimed():
            raise ShardExistsError(f"Another run has taken over {self.location.path}, so this one stops. {_ONE_RUN}")

    def seal(self, num_shards: int) -> None:
        """Remove all that does not belong to the first `num_shards` shards, make the columns, and let readers in."""
        folder = build_folder(self.location)
        for name in folder.names_if_any():
            if self._is_leftover(name, num_shards):
                folder.delete(name)
        claims = [Claim(dataset) for dataset in reversed(self.datasets)]  # The training set opens last.
        for claim in claims:
            claim.delete_shards(num_shards)
        if self.is_unfinished():
            self.kept_columns.write_columns(num_shards)
        for claim in claims:
            claim.release()

    def _is_leftover(self, name: str, num_shards: int) -> bool:
        if kept := KEPT_FILE.fullmatch(name):
            return int(kept[1]) >= num_shards or not self.kept_columns.paths
        if report := REPORT_FILE.fullmatch(name):
            return int(report[1]) >= num_shards
        return bool(_SCRATCH_FILE.fullmatch(name))


def _changes(earlier: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {earlier.get(name)!r} and is now {current.get(name)!r}"
        for name in {**current, **earlier}
        if earlier.get(name) != current.get(name)
    ]
