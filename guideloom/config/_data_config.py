"""`DataConfig`: the settings, and what may be said in them."""

import difflib
import math
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from guideloom._core import flag, whole_number
from guideloom._io import Url, is_url, without_secrets
from guideloom.errors import GuideLoomError
from guideloom.storage.shards import PathLike

_SOURCES = ("text_path", "dataset", "shards", "recipe")
_MINIMUMS = {"num_tokens": 1, "micro_batch_size": 1, "num_workers": 0}
_OPTIONAL_MINIMUMS = {
    **dict.fromkeys(("vocab_size", "block_size", "target_batch_size", "prefetch_factor", "max_steps"), 1),
    "seed": 0,
}
# What other loaders call these settings, where the spelling gives no hint.
_OTHER_NAMES = {
    "batch_size": "micro_batch_size",
    "global_batch_size": "target_batch_size",
    **dict.fromkeys(("seq_len", "seq_length", "sequence_length", "max_seq_len", "max_length"), "block_size"),
    "num_samples": "num_tokens",
    "path": "text_path",
}


class ConfigError(GuideLoomError, ValueError):
    """A configuration has an unknown key or an impossible value, or names no usable data."""


@dataclass(repr=False)
class DataConfig:
    """What `build_dataloader` loads, and how. Reading and checking one needs no torch.

    Args:
        text_path: A text file, cut into next-token blocks.
        dataset: A dataset, a view or a storage; or the path of a dataset that `torch.save` wrote.
        synthetic: Whether to fall back on random tokens when no source is named.
        num_tokens: The number of synthetic samples.
        vocab_size: Every token id is below this. The built-in sources fall back on 512.
        block_size: Tokens in each sample. It falls back on 128.
        micro_batch_size: Samples in each batch, on each rank.
        target_batch_size: Samples in each optimizer step, on each rank. By default, one micro batch.
        num_workers: Workers that prepare batches. They never change the batches.
        prefetch_factor: Batches that each worker keeps ready. It falls back on 2.
        pin_memory: Whether batches come in page-locked memory. None leaves it to `build_dataloader`'s caller.
        shuffle: Whether each epoch has a new order. Text files and other streams keep theirs.
        drop_last: Whether to drop the samples that do not fill the last step. By default, only a shuffled order,
            a mix and synthetic data drop them, and a restored state brings its own value.
        seed: For the shuffle, the mix and synthetic data. It falls back on 0.
        max_steps: For the training loop. The loader does not stop at it.
        shards: The path or URL of a token dataset, or a dict from several to their weights in a mix.
        trust_dataset: Allows a serialized dataset, or a recipe's functions, to be loaded, which runs their code.
        recipe: The path of a recipe, whose views have their own lengths and seeds.
        encoding: The encoding of `text_path`, if the file has no byte-order mark and is not UTF-8.
    """

    text_path: PathLike | None = None
    dataset: Any = None
    synthetic: bool = True
    num_tokens: int = 100_000
    vocab_size: int | None = None
    block_size: int | None = None
    micro_batch_size: int = 1
    target_batch_size: int | None = None
    num_workers: int = 0
    prefetch_factor: int | None = None
    pin_memory: bool | None = None
    shuffle: bool = False
    drop_last: bool | None = None
    seed: int | None = None
    max_steps: int | None = None
    shards: PathLike | Mapping[Any, float] | None = None
    trust_dataset: bool = False
    recipe: PathLike | None = None
    encoding: str | None = None

    def __new__(cls, /, *_: Any, **settings: Any) -> Self:
        _check_keys(settings, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        try:
            self._check_values()
        except (TypeError, ValueError) as error:
            raise ConfigError(without_secrets(str(error))) from None

    def __repr__(self) -> str:
        settings = (f"{field.name}={_public(getattr(self, field.name))!r}" for field in fields(self))
        return f"{type(self).__name__}({', '.join(settings)})"

    def _check_values(self) -> None:
        for name, minimum in (_MINIMUMS | _OPTIONAL_MINIMUMS).items():
            if name in _MINIMUMS or getattr(self, name) is not None:
                setattr(self, name, whole_number(name, _scalar(name, getattr(self, name)), minimum, 2**62))
        for name in ("synthetic", "shuffle", "drop_last", "trust_dataset", "pin_memory"):
            if name not in ("drop_last", "pin_memory") or getattr(self, name) is not None:
                setattr(self, name, flag(name, _scalar(name, getattr(self, name))))
        self.target_batch_size = self.target_batch_size or self.micro_batch_size
        if self.target_batch_size % self.micro_batch_size:
            raise ValueError(
                f"target_batch_size ({self.target_batch_size:,}) must be a multiple of micro_batch_size "
                f"({self.micro_batch_size:,}), and no smaller."
            )
        if self.text_path is not None:
            _check_path("text_path", self.text_path)
        if self.encoding is not None and (self.text_path is None or not isinstance(self.encoding, str)):
            raise ValueError("encoding names the encoding of text_path, such as cp1252. Set both, or leave it out.")
        if self.shards is not None:
            self._check_shards()
        if self.recipe is not None:
            _check_path("recipe", self.recipe)
            if any(source is not None for source in (self.text_path, self.dataset, self.shards)):
                raise ValueError("recipe cannot stand beside text_path, dataset or shards. Keep one of them.")

    def _check_shards(self) -> None:
        if self.text_path is not None or self.dataset is not None:
            raise ValueError("shards would never be read, since text_path or dataset is set too. Keep one of them.")
        if not isinstance(self.shards, Mapping) or not self.shards:
            _check_path("shards", self.shards, " or a mapping from paths to weights")
            return
        for path, weight in self.shards.items():
            _check_path("A key of shards", path)
            if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise ValueError(f"The weight of {_public(path)!r} in shards must be 0 or more, not {_brief(weight)}.")

    @property
    def accumulation_steps(self) -> int:
        """How many micro batches make one optimizer step."""
        return (self.target_batch_size or self.micro_batch_size) // self.micro_batch_size

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Make a config from the contents of a `data:` section.

        A source that is left blank, as by an unset variable, does not fall back on random tokens unless `synthetic`
        says so.
        """
        if not isinstance(settings, Mapping):
            raise ConfigError(f"The data settings must be a mapping of keys to values, not {_brief(settings)}.")
        given = {str(key): value for key, value in settings.items()}
        sources = [given[key] for key in _SOURCES if key in given]
        if sources and all(source is None for source in sources):
            given.setdefault("synthetic", False)
        return cls(**given)

    @classmethod
    def from_yaml(cls, path: PathLike) -> Self:
        """Read the `data:` section of a YAML or JSON file.

        What it leaves out of `block_size`, `vocab_size` and `seed` is taken from `model.max_seq_len`,
        `model.vocab_size` and `run.seed`, if the file has them. The rest of the file is the trainer's.
        """
        from guideloom._ingest.files import read_yaml

        if is_url(os.fspath(path)):
            raise ConfigError(f"A config is a local file, and {_public(path)} is a URL. Copy it to a disk.")
        try:
            document = read_yaml(path)
            if not isinstance(document, Mapping) or "data" not in document:
                found = f"; its sections are {_brief(list(document))}" if isinstance(document, Mapping) else ""
                raise ValueError(f"There is no `data:` section{found}. Put the settings under one, indented.")
            if document["data"] is None and (stray := [key for key in _SOURCES if key in document]):
                raise ValueError(f"The `data:` section is empty, and {stray[0]} stands beside it. Indent the settings.")
            config = cls.from_dict({} if document["data"] is None else document["data"])
            config._inherit(document, "block_size", "model", "max_seq_len")
            config._inherit(document, "vocab_size", "model", "vocab_size")
            config._inherit(document, "seed", "run", "seed")
        except (TypeError, ValueError) as error:
            raise ConfigError(without_secrets(f"{os.fspath(path)}: {error}")) from None
        return config

    def _inherit(self, document: Mapping[str, Any], name: str, section: str, key: str) -> None:
        """Fill in a blank setting from another section of the file. A given setting may not exceed the model's."""
        if not isinstance(document.get(section), Mapping) or document[section].get(key) is None:
            return
        other = f"{section}.{key}"
        value = whole_number(other, _scalar(other, document[section][key]), _OPTIONAL_MINIMUMS[name])
        if getattr(self, name) is None:
            setattr(self, name, value)
        elif section == "model" and getattr(self, name) > value:
            raise ValueError(f"data.{name} ({getattr(self, name):,}) must not be above {other} ({value:,}).")


def _check_keys(keys: Iterable[str], known: list[str]) -> None:
    problems = []
    for key in keys:
        if key not in known:
            spelling = key.lower().replace("-", "_")
            close = _OTHER_NAMES.get(spelling) or next(iter(difflib.get_close_matches(spelling[:80], known, 1)), None)
            hint = f"Did you mean {close!r}?" if close else f"The keys are {', '.join(known)}."
            problems.append(f"The data settings have an unknown key {_brief(key)}. {hint}")
    if problems:
        raise ConfigError(" ".join(problems[:5]))


def _scalar(name: str, value: Any) -> Any:
    """Refuse a collection without spelling it out: with YAML's aliases, a few lines can make a huge collection."""
    if isinstance(value, list | Mapping):
        raise TypeError(f"{name} must be a single value, not a {type(value).__name__}.")
    return value


def _check_path(name: str, value: Any, alternative: str = "") -> None:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be a path{alternative}, not {_brief(value)}.")


def _public(value: Any) -> Any:
    """Return a setting without the password or the token of any URL in it."""
    if isinstance(value, Mapping):
        return {_public(key): item for key, item in value.items()}
    return Url(value).path if isinstance(value, str) and is_url(value) else value


class _Brief(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(without_secrets(x), level)  # Once a URL is shortened, its secrets cannot be found.


_brief = _Brief().repr
