"""Views: ways to see a storage as numbered samples. A view is a small description; its readers hold the resources."""

from guideloom.dataset._plain import DocumentDataset, StreamDataset
from guideloom.dataset._samples import Trace
from guideloom.dataset._view import AsyncViewReader, View, ViewReader

__all__ = ["AsyncViewReader", "DocumentDataset", "StreamDataset", "Trace", "View", "ViewReader"]
