"""Tokenizers of any library behind one interface, and conversations as tokens with a loss mask."""

from guideloom._ingest.tokenizers._base import Ids, IdsOnly, Tokenizer, digest
from guideloom._ingest.tokenizers._huggingface import HuggingFace
from guideloom._ingest.tokenizers._load import Encoder, as_ids, load_tokenizer
