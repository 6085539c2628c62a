"""Writing to a storage: `Writer` checks and encodes records, and hands them to the shard files."""

from guideloom.storage.writing._bulk import EncodedRecords, JoinedRecords
from guideloom.storage.writing._encoding import ENCODERS, Encoded
from guideloom.storage.writing._metadata import Origin, checked_attributes
from guideloom.storage.writing._writer import Writer, begin_shard
