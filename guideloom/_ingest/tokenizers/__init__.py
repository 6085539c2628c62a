"""Tokenizers of any library behind one interface. `chat` turns conversations into tokens with a loss mask.

Start reading at `Tokenizer` in `_base`, which builds use, and `load_tokenizer` in `_load`. Loaders that tokenize while
they read use `UserTokenizer` instead, which keeps a library's own settings and also takes a plain function.
"""

from guideloom._ingest.tokenizers._base import Ids, IdsOnly, Tokenizer, digest
from guideloom._ingest.tokenizers._huggingface import HuggingFace
from guideloom._ingest.tokenizers._load import load_tokenizer
from guideloom._ingest.tokenizers._user_tokenizer import UserTokenizer, as_ids
