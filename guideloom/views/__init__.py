"""Views: ways to see a storage as numbered samples. A view is a small description; its readers hold the resources."""

from guideloom.views._descriptions import AMENDMENT, Derived, Description, Joined, Mix, joint_fingerprint
from guideloom.views._open_view import Info, OpenView, Sought, Trace, read_pass, refuse_flaws
from guideloom.views._plain import DocumentDataset, StreamDataset
from guideloom.views._sequences import (
    as_records,
    checked_source,
    fingerprint_of,
    is_indexable,
    kept_open,
    open_source,
    shared_view,
)
from guideloom.views._stored import StoredView
from guideloom.views._view import View, ViewReader
