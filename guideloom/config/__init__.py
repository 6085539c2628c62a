"""Training batches from the `data:` section of a configuration file.

`_data_config.py` reads and checks the settings. `_build_dataloader.py` picks the source that they name, and one of the
two loaders in `_config_loaders.py`.
"""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom.config._data_config import ConfigError, DataConfig
from guideloom.config._infinite import infinite_batches
from guideloom.config._text_tokens import CharTokenizer

if TYPE_CHECKING:
    from guideloom.config._build_dataloader import build_dataloader
    from guideloom.config._datasets import SyntheticTokenDataset, TextFileTokenDataset
    from guideloom.config._tensor_collation import collate_batch, collate_causal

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
    "build_dataloader": "_build_dataloader",
    "collate_batch": "_tensor_collation",
    "collate_causal": "_tensor_collation",
    "SyntheticTokenDataset": "_datasets",
    "TextFileTokenDataset": "_datasets",
}
__getattr__ = lazy_names(__name__, _LAZY, extra="torch")
