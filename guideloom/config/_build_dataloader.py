"""`build_dataloader`: from a config to its source, and to the loader that fits it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import Dataset

from guideloom._core import flag, whole_number
from guideloom._io import Url
from guideloom.config._config_loaders import BatchDelivery, IndexedLoader, StreamingLoader
from guideloom.config._data_config import ConfigError, DataConfig
from guideloom.config._datasets import SyntheticTokenDataset, TextFileTokenDataset
from guideloom.errors import UnsafeDataError
from guideloom.loader.engine import check_ranks
from guideloom.storage import Storage, open_storage, spec_of
from guideloom.views import View, as_records, is_indexable, shared_view
from guideloom.views.mix import MixedDataset
from guideloom.views.recipes import load_recipe
from guideloom.views.tokens import CausalLMDataset

# What a config's blanks fall back on.
_BLOCK_SIZE = 128
_VOCAB_SIZE = 512
_PREFETCH_FACTOR = 2


def build_dataloader(
    config: DataConfig,
    *,
    dataset: Any = None,
    tokenizer: Any = None,
    pin_memory_device: bool = False,
    vocab_size: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> IndexedLoader | StreamingLoader:
    """Make a loader of CPU tensors. One loop over it is one epoch, and it has `state_dict` and `load_state_dict`.

    The source is the first that is given of `dataset`, `config.text_path`, `config.dataset`, `config.shards`,
    `config.recipe` and synthetic data.

    Args:
        dataset: A torch dataset, a view, a storage, a sequence or a stream.
        tokenizer: For `text_path`: an object with `encode`, a function, or a tokenizer's name. The default takes bytes.
        pin_memory_device: Whether to pin batches if the config does not say.
        vocab_size: The model's. If the config has a `vocab_size` too, that one holds, and must not be larger.
        rank: This process's share of the data. It is found as by `StatefulDataLoader`.
        world_size: The number of shares. For a stream that divides itself between the ranks, pass 1.
    """
    if not isinstance(config, DataConfig):
        raise TypeError(f"config must be a DataConfig, not {type(config).__name__}. See DataConfig.from_dict.")
    config = replace(config, vocab_size=_vocab_size(config, vocab_size))  # This also checks what was changed since.
    source = _chosen_source(config, tokenizer) if dataset is None else _given_source(config, dataset)
    delivery = BatchDelivery(
        config.vocab_size,
        flag("pin_memory_device", pin_memory_device) if config.pin_memory is None else config.pin_memory,
        config.num_workers * (config.prefetch_factor or _PREFETCH_FACTOR),
        *check_ranks(rank, world_size),
    )
    if not is_indexable(source):
        return StreamingLoader(source, config, delivery)
    legend = _legend(config.shards) if dataset is None and isinstance(config.shards, Mapping) else None
    return IndexedLoader(source, config, delivery, legend)


def _vocab_size(config: DataConfig, of_model: int | None) -> int | None:
    if of_model is None:
        return config.vocab_size
    if whole_number("vocab_size", of_model, 1) < (config.vocab_size or 0):
        raise ConfigError(
            f"The config's vocab_size is {config.vocab_size:,}, but the one passed in is only {of_model:,}. "
            "Make them equal, or leave one out."
        )
    return config.vocab_size or of_model


def _chosen_source(config: DataConfig, tokenizer: Any) -> Any:
    block_size = config.block_size or _BLOCK_SIZE
    vocab_size = config.vocab_size or _VOCAB_SIZE
    if config.text_path is not None:
        return TextFileTokenDataset(config.text_path, block_size, tokenizer, vocab_size, encoding=config.encoding)
    if isinstance(config.dataset, str | os.PathLike):
        return _saved_dataset(os.path.expanduser(config.dataset), config.trust_dataset)
    if config.dataset is not None:
        return _given_source(config, config.dataset)
    if isinstance(config.shards, Mapping):
        return _mix(config, config.shards)
    if config.shards is not None:
        return _given_source(config, open_storage(config.shards))
    if config.recipe is not None:
        return _recipe(config, config.recipe)
    if config.synthetic:
        return SyntheticTokenDataset(config.num_tokens, block_size, vocab_size, config.seed or 0)
    raise ConfigError(
        "No data is configured: text_path, dataset, shards and recipe are all blank or missing. Set one or, to train "
        "on random tokens, `synthetic: true`."
    )


def _shown(path: str | os.PathLike[str]) -> str:
    return Url(os.fspath(path)).path


def _recipe(config: DataConfig, path: str | os.PathLike[str]) -> View[Any]:
    view = load_recipe(path, trust=config.trust_dataset)
    length = shared_view(view).info.samples.rows
    if config.block_size is not None and length not in (None, config.block_size):
        raise ConfigError(
            f"block_size is {config.block_size:,}, but the samples of {_shown(path)} have {length:,} tokens. Make it "
            "equal to the recipe's sequence_length. Where the config has no block_size, model.max_seq_len stands in."
        )
    return view


def _mix(config: DataConfig, shards: Mapping[Any, float]) -> View[Any]:
    """Name the sources by place and not by path, so that a copy of the data elsewhere gives the same mix."""
    views = {str(place): _given_source(config, open_storage(path)) for place, path in enumerate(shards)}
    weights = dict(zip(views, shards.values(), strict=True))
    length = sum(len(view) for name, view in views.items() if weights[name])
    try:
        mix = MixedDataset(views, weights, num_samples=max(1, length), seed=config.seed or 0)
        len(mix)  # Opens it, which checks that the sources fit together.
    except ValueError as error:
        raise ConfigError(f"shards cannot be mixed. {error} {_legend(shards)}") from None
    return mix


def _legend(shards: Mapping[Any, float]) -> str:
    places = ", ".join(f"'{place}' is {_shown(path)}" for place, path in enumerate(shards))
    return f"In shards, source {places}."


def _given_source(config: DataConfig, dataset: Any) -> Any:
    if isinstance(dataset, Storage) and spec_of(dataset).kind != "documents":
        return CausalLMDataset(dataset, config.block_size or _BLOCK_SIZE, shift_labels=True)
    dataset = as_records(dataset)
    if isinstance(dataset, str | bytes | Mapping) or not (is_indexable(dataset) or isinstance(dataset, Iterable)):
        raise ConfigError(
            f"dataset must have __len__ and __getitem__, or be a stream of samples, but it is a "
            f"{type(dataset).__name__}. For a path, set the config's dataset, text_path or shards."
        )
    return dataset


def _saved_dataset(path: str, trusted: bool) -> Any:
    if not os.path.isfile(path):
        raise ConfigError(
            f"There is no serialized dataset at {_shown(path)}. It must be a local file, or see the key shards."
        )
    if not trusted:
        raise UnsafeDataError(
            f"{path} is a serialized dataset, and loading it runs the code in it. If you trust the file, set "
            "`trust_dataset: true`."
        )
    try:
        dataset = torch.load(path, map_location="cpu", weights_only=False)
    except Exception as error:  # Unpickling can raise anything.
        if isinstance(error, ImportError | AttributeError) and "'guideloom." in str(error):
            raise ConfigError(
                f"{path} was saved by another release of GuideLoom, and names a class that has moved ({error}). Make "
                "the dataset again and save it again. A run on it goes on from its checkpoint."
            ) from None
        raise ConfigError(f"torch cannot load the dataset {path}: {type(error).__name__}: {error}") from error
    if not isinstance(dataset, Dataset | View):
        raise ConfigError(f"{path} must hold a Dataset or an IterableDataset, not a {type(dataset).__name__}.")
    return dataset
