"""Views that give a model its inputs and labels: windows, packs, padded rows and pairs."""

from guideloom.views.tokens._attention import block_causal_mask, flash_attention_arguments, segment_ids
from guideloom.views.tokens._blanked import NEVER, Blanked, ExcludedRecords, Exclusion
from guideloom.views.tokens._causal import CausalLMDataset
from guideloom.views.tokens._packed import PackedDataset
from guideloom.views.tokens._padded import PaddedDataset
from guideloom.views.tokens._padding import RecordView
from guideloom.views.tokens._preference import PreferenceDataset
from guideloom.views.tokens._tokens import MAX_SEQUENCE_LENGTH, TokenView
