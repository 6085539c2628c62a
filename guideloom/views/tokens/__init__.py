"""Views that give a model its inputs and labels: windows, packs, padded rows and pairs.

_causal.py is the simplest. _tokens.py has what they share: turning rows of tokens into a batch.
"""

from guideloom.views.tokens._attention import block_causal_mask, flash_attention_arguments, segment_ids
from guideloom.views.tokens._blanked import NEVER, Blanked, ExcludedRecords
from guideloom.views.tokens._causal import CausalLMDataset
from guideloom.views.tokens._packed import PackedDataset
from guideloom.views.tokens._padded import PaddedDataset
from guideloom.views.tokens._preference import PreferenceDataset
from guideloom.views.tokens._tokens import MAX_SEQUENCE_LENGTH
