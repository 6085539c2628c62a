"""Tokenizers of any library behind one interface, and conversations as tokens with a loss mask."""

from guideloom._tokenizers._base import Ids, Tokenizer, digest
from guideloom._tokenizers._chat import KEYS, MASKS_VERSION, Chat, Rendered, SchemaName, TrainOn, schema_hint
from guideloom._tokenizers._huggingface import HuggingFace
from guideloom._tokenizers._load import load_tokenizer
