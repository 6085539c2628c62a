"""Views: ways to see a storage as numbered samples. A view is a small description; its readers hold the resources."""

from guideloom.dataset._attention import block_causal_mask, flash_attention_arguments, segment_ids
from guideloom.dataset._causal import CausalLMDataset
from guideloom.dataset._mixed import MixedDataset, SourceReport
from guideloom.dataset._packed import PackedDataset, PackingReport
from guideloom.dataset._parts import ConcatDataset, Subset
from guideloom.dataset._plain import DocumentDataset, StreamDataset
from guideloom.dataset._samples import Trace
from guideloom.dataset._split import train_validation_split
from guideloom.dataset._view import AsyncViewReader, View, ViewReader

__all__ = [
    "AsyncViewReader",
    "CausalLMDataset",
    "ConcatDataset",
    "DocumentDataset",
    "MixedDataset",
    "PackedDataset",
    "PackingReport",
    "SourceReport",
    "StreamDataset",
    "Subset",
    "Trace",
    "View",
    "ViewReader",
    "block_causal_mask",
    "flash_attention_arguments",
    "segment_ids",
    "train_validation_split",
]
