"""Views: ways to see a storage as numbered samples. A view is a small description; its readers hold the resources."""

from guideloom.dataset._amendments import position_of
from guideloom.dataset._attention import block_causal_mask, flash_attention_arguments, segment_ids
from guideloom.dataset._causal import CausalLMDataset
from guideloom.dataset._descriptions import AMENDMENT, Derived, Description, Joined, Mix, joint_fingerprint
from guideloom.dataset._mixed import MixedDataset, SourceReport
from guideloom.dataset._open_mix import OpenMix, mix_under, source_ids
from guideloom.dataset._open_view import Info, OpenView, Sought, Trace, read_pass, refuse_flaws
from guideloom.dataset._packed import PackedDataset, PackingReport
from guideloom.dataset._padded import PaddedDataset
from guideloom.dataset._plain import DocumentDataset, StreamDataset
from guideloom.dataset._preference import PreferenceDataset
from guideloom.dataset._recipe_reading import load_recipe, read_recipe
from guideloom.dataset._recipe_writing import save_recipe
from guideloom.dataset._sequences import (
    SequenceDataset,
    as_records,
    checked_source,
    fingerprint_of,
    is_indexable,
    kept_open,
    open_source,
    shared_view,
)
from guideloom.dataset._split import train_validation_split
from guideloom.dataset._stored import StoredView
from guideloom.dataset._subset import ConcatDataset, Subset
from guideloom.dataset._view import AsyncViewReader, View, ViewReader

__all__ = [
    "AsyncViewReader",
    "CausalLMDataset",
    "ConcatDataset",
    "DocumentDataset",
    "MixedDataset",
    "PackedDataset",
    "PackingReport",
    "PaddedDataset",
    "PreferenceDataset",
    "SequenceDataset",
    "SourceReport",
    "StreamDataset",
    "Subset",
    "Trace",
    "View",
    "ViewReader",
    "block_causal_mask",
    "flash_attention_arguments",
    "load_recipe",
    "save_recipe",
    "segment_ids",
    "train_validation_split",
]
