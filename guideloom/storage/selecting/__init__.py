"""Choosing some of a storage's records, and saving that choice as a list or as a copy of the records."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.storage.selecting._choosing import choose_groups, choose_numbered, choose_where
from guideloom.storage.selecting._saving import save_selection

if TYPE_CHECKING:
    from guideloom.storage.selecting._copy import copy_records
else:
    __getattr__ = lazy_names(__name__, {"copy_records": "_copy"})
