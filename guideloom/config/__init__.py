"""Training batches from the `data:` section of a configuration file."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.config._config import ConfigError, DataConfig
from guideloom.config._infinite import infinite_batches
from guideloom.config._tokens import CharTokenizer

if TYPE_CHECKING:
    from guideloom.config._build import build_dataloader
    from guideloom.config._collate import collate_batch, collate_causal
    from guideloom.config._datasets import SyntheticTokenDataset, TextFileTokenDataset

__all__ = [
    "CharTokenizer",
    "ConfigError",
    "DataConfig",
    "SyntheticTokenDataset",
    "TextFileTokenDataset",
    "build_dataloader",
    "collate_batch",
    "collate_causal",
    "infinite_batches",
]

# These load at first use, so that a config can be read and checked without torch.
_LAZY = {
    "build_dataloader": "_build",
    "collate_batch": "_collate",
    "collate_causal": "_collate",
    "SyntheticTokenDataset": "_datasets",
    "TextFileTokenDataset": "_datasets",
}
__getattr__ = lazy_names(__name__, _LAZY, extra="torch")
