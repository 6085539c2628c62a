"""Finding damage in our own format, and the `Verification` that collects the problems of any files."""

from guideloom.storage.shards.check._dataset import check_dataset
from guideloom.storage.shards.check._problems import FileCheck, Problem, Verification
from guideloom.storage.shards.check._shard import is_shard_intact
