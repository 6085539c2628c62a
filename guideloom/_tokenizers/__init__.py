"""Tokenizers of any library behind one interface, and conversations as tokens with a loss mask."""

import sys

from guideloom._tokenizers import _base, _huggingface, _load
from guideloom._tokenizers._base import Ids, IdsOnly, Tokenizer, digest
from guideloom._tokenizers._chat import (
    KEYS,
    Chat,
    Choices,
    Rendered,
    SchemaName,
    TrainOn,
    Unsupported,
    prompt_alone,
    schema_hint,
)
from guideloom._tokenizers._huggingface import HuggingFace
from guideloom._tokenizers._load import Encoder, as_ids, load_tokenizer

# A text dataset that `torch.save` wrote holds its tokenizer. Release 0.1.0 had those classes in these modules.
_MOVED = {"_encoder": _load, "_huggingface": _huggingface, "_tiktoken": _base, "_tokenizer_base": _base}
sys.modules.update({f"guideloom.text.{name}": module for name, module in _MOVED.items()})
