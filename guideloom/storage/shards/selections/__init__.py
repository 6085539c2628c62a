"""Selections: the list of chosen records, saving that list, and reading a dataset through it."""

from guideloom.storage.shards.selections._record_list import ListFacts, ListInMemory, RecordList, list_records
from guideloom.storage.shards.selections._saved_list import SavedList, SelectionHeader, header_of, save_list, stride_for
from guideloom.storage.shards.selections._selected import SelectedRecords
