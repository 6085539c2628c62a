"""Recipes: a tree of views, from a YAML or JSON file. docs/recipes.md lists the keys."""

import difflib
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import msgspec

from guideloom._core import flag, whole_number
from guideloom._io import is_url, without_secrets
from guideloom.errors import RecipeError, UnsafeDataError
from guideloom.storage import open_storage
from guideloom.storage.shards import Field, PathLike, parse_dtype
from guideloom.views._plain import DocumentDataset, StreamDataset
from guideloom.views._view import View
from guideloom.views.compose import ConcatDataset, Subset, _Shuffled, train_validation_split
from guideloom.views.mix import MixedDataset, NumbersIn
from guideloom.views.order import MAX_LENGTH, BlockShuffle
from guideloom.views.recipes._file import VERSION, local_file, read_file, typed, typed_settings, yaml_value
from guideloom.views.recipes._migration import old_split, old_value, old_view
from guideloom.views.tokens import CausalLMDataset, PackedDataset, PaddedDataset, PreferenceDataset

# Each kind of view over a storage, and its settings, of which it needs the first. A mix passes them to its sources.
VIEWS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "causal": (CausalLMDataset, ("sequence_length", "shift_labels", "document_masking", "overflow", "fields")),
    "packed": (PackedDataset, ("sequence_length", "shift_labels", "overflow", "pad_id", "fields")),
    "padded": (PaddedDataset, ("max_length", "shift_labels", "overflow", "pad_id", "columns", "fields")),
    "preference": (PreferenceDataset, ("max_length", "overflow", "pad_id")),
    "windows": (StreamDataset, ("sequence_length",)),
    "documents": (DocumentDataset, ()),
}
MIX_SETTINGS = ("num_samples", "seed", "max_sequence_length", "max_passes")
_INHERITED = ("view", *dict.fromkeys(name for _, settings in VIEWS.values() for name in settings))
_STORAGE = ("path", "layout", "dtype", "columns_dir", "where")
_STEPS = {
    "map": ("name",),
    "random_map": ("name", "seed"),
    "subset": (),
    "shuffled": (),
    "split": ("part", "seed", "shuffle", "by"),
}
_MAX_VIEWS = 100_000
MAX_LEVELS = 128  # Of views and steps above a storage. Opening and reading take a few of Python's frames for each.


def load_recipe(path: PathLike, *, trust: bool = False, storage_options: Mapping[str, Any] | None = None) -> View[Any]:
    """Make the view that a YAML or JSON file describes. Its paths start at the file's folder.

    A recipe that names functions imports them, which runs code, and so needs `trust`. `storage_options` serve its URLs.
    """

    def imported(name: str) -> Any:
        if not flag("trust", trust):
            raise UnsafeDataError(
                f"{path} names the function {name!r}, and importing runs code. If you trust it, pass trust=True, or "
                "give --trust or `trust_dataset: true`."
            )
        return import_function(name)

    return read_recipe(path, imported, storage_options)


def import_function(name: str) -> Any:
    module, _, inner = name.partition(":") if ":" in name else name.rpartition(".")
    try:
        return reduce(getattr, inner.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name!r} cannot be imported ({error}). Name it as module:function, on PYTHONPATH.") from None


def read_recipe(path: PathLike, function: Callable[[str], Any], storage_options: Mapping[str, Any] | None) -> View[Any]:
    """`function` turns a name in the file into what is called."""
    file = local_file(path)
    reader = _Reader(file, function, storage_options)
    with reader.at():
        return reader.recipe()


def _shown(value: Any) -> str:
    return without_secrets(repr(value))[:80]


def _checked(node: Any, allowed: Iterable[str], required: Iterable[str] = ()) -> dict[str, Any]:
    keys = list(allowed)
    if not isinstance(node, dict):
        raise TypeError(f"It must be a mapping, with keys such as {', '.join(keys[:4])}, not {_shown(node)}.")
    for key in node:
        if key not in keys:
            close = difflib.get_close_matches(str(key), keys, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"The keys here are {', '.join(keys)}."
            raise ValueError(f"The key {key!r} is unknown here. {advice}")
    if missing := [key for key in required if node.get(key) is None]:
        raise ValueError(f"It lacks {' and '.join(map(repr, missing))}.")
    return node


def _slice(node: dict[str, Any]) -> slice:
    bounds = {"start": None, "stop": None, "step": None} | _checked(node, ("start", "stop", "step"))
    for name, bound in bounds.items():
        if bound is not None:  # A slice may stop anywhere beyond the end.
            whole_number(name, bound, -MAX_LENGTH, None if name == "stop" else MAX_LENGTH)
    if bounds["step"] == 0:
        raise ValueError("step must not be 0.")
    return slice(*bounds.values())


class _Reader:
    def __init__(self, file: str, function: Callable[[str], Any], storage_options: Mapping[str, Any] | None) -> None:
        self._file, self._function, self._storage_options = file, function, storage_options
        self._keys: list[str] = []
        self._views = 0
        self._levels = 0  # How many views and steps lie above the view that is being read.
        self._storages: dict[str, Any] = {}  # By their keys, so that a repeated `where` is evaluated once.
        self._is_old = False
        self._meaning = yaml_value

    def recipe(self) -> View[Any]:
        document, version = read_file(self._file)
        if version < VERSION:
            self._is_old, self._meaning = True, old_value
        return self.view(document, {})

    @contextmanager
    def at(self, *keys: object) -> Iterator[None]:
        """Say where in the file an error lies."""
        outer, self._keys = self._keys, [*self._keys, *map(str, keys)]
        try:
            yield
        except (RecipeError, UnsafeDataError):
            raise
        except (ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
            keys_shown = ".".join(map(without_secrets, self._keys))[:300]
            place = f"{self._file}, at {keys_shown}" if self._keys else self._file
            raise RecipeError(f"{place}: {without_secrets(str(error))}") from None
        finally:
            self._keys = outer

    def _each(self, node: dict[str, Any], key: str, kind: type, make: Callable[[Any], Any]) -> dict[Any, Any]:
        """Make something of each entry of a list or a mapping."""
        entries, made = node.get(key, kind()), {}
        if not isinstance(entries, kind):
            raise TypeError(f"{key} must be a {'list' if kind is list else 'mapping by name'}, not {_shown(entries)}.")
        for name, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):  # type: ignore[arg-type]
            with self.at(key, name):
                made[name] = make(entry)
        return made

    def view(self, node: Any, inherited: dict[str, Any]) -> View[Any]:
        self._views += 1
        if self._views > _MAX_VIEWS:
            raise ValueError(f"The recipe has more than {_MAX_VIEWS:,} views.")
        node = typed_settings({"path": node} if isinstance(node, str) else node, self._meaning)
        mix_keys = ("sources", "weights", "amendments", "shuffle", *MIX_SETTINGS)
        _checked(node, (*_STORAGE, *mix_keys, "concat", *_INHERITED, "then"))
        settings = inherited | {name: node[name] for name in _INHERITED if name in node}
        steps = self._each(node, "then", list, lambda step: typed_settings(step, self._meaning))
        self._levels += 1 + len(steps)
        if self._levels > MAX_LEVELS:
            raise ValueError(
                f"More than {MAX_LEVELS} views and `then` steps lie on top of each other. Join maps into one function."
            )
        view: View[Any]
        if "sources" in node:
            view = self._mix(_checked(node, (*mix_keys, *_INHERITED, "then"), ("weights", "num_samples")), settings)
        elif "concat" in node:
            _checked(node, ("concat", *_INHERITED, "then"))
            view = ConcatDataset(self._each(node, "concat", list, lambda each: self.view(each, settings)).values())
        else:
            view = self._stored(node, settings)
        self._levels -= 1 + len(steps)
        for number, step in steps.items():
            with self.at("then", number):
                view = self._step(view, step)
        return view

    def _stored(self, node: dict[str, Any], settings: dict[str, Any]) -> View[Any]:
        if "path" not in node:
            raise ValueError("It needs a path, sources or concat.")
        if (kind := settings.get("view", "causal")) not in VIEWS:
            raise ValueError(f"view must be one of {', '.join(VIEWS)}, not {kind!r}.")
        make, names = VIEWS[kind]
        _checked(node, (*_STORAGE, "view", *names, "then"))
        if names and names[0] not in settings:
            raise ValueError(
                f"It lacks {names[0]!r}, which may also stand at the top of the file. For whole records, such as "
                "images, give `view: documents`."
            )
        arguments = {name: settings[name] for name in names if name in settings}
        if kind == "causal" and "overflow" not in node:
            arguments.pop("overflow", None)  # What is said of whole records above does not let windows cut them.
        if self._is_old:
            return old_view(self._file, kind, make, self._storage(node), arguments)
        if "shift_labels" in names and "shift_labels" not in arguments:
            raise ValueError(
                "It lacks 'shift_labels', which may also stand at the top of the file. Write `shift_labels: false` for "
                "a model of transformers, or `shift_labels: true` for a loss of your own."
            )
        view: View[Any] = make(self._storage(node), **arguments)
        return view

    def _storage(self, node: dict[str, Any]) -> Any:
        key = repr([(name, node[name]) for name in _STORAGE if name in node])
        if key not in self._storages:
            self._storages[key] = self._open_storage(node)
        return self._storages[key]

    def _open_storage(self, node: dict[str, Any]) -> Any:
        dtype = node.get("dtype")
        storage = open_storage(
            self._path(node["path"]),
            layout=node.get("layout"),
            dtype=parse_dtype(msgspec.convert(dtype, tuple[Field, ...])) if isinstance(dtype, list) else dtype,
            columns_dir=self._path(node["columns_dir"]) if "columns_dir" in node else None,
            storage_options=self._storage_options,
        )
        return storage.where(node["where"]) if "where" in node else storage

    def _path(self, given: Any) -> str:
        if not isinstance(given, str) or not given:
            raise TypeError(f"A path must be text, not {_shown(given)}. Put it in quotes.")
        return (
            given
            if is_url(given)
            else os.path.normpath(os.path.join(os.path.dirname(self._file), os.path.expanduser(given)))
        )

    def _mix(self, node: dict[str, Any], settings: dict[str, Any]) -> View[Any]:
        sources = self._each(node, "sources", dict, lambda each: self.view(each, settings))
        options = {name: node[name] for name in MIX_SETTINGS if name in node}
        if "shuffle" in node:
            with self.at("shuffle"):
                options["shuffle"] = BlockShuffle(**_checked(node["shuffle"], ("block_size", "lanes")))
        mix = MixedDataset(sources, node["weights"], **options)
        mix._lists_sources = True
        for number, change in self._each(node, "amendments", list, lambda change: change).items():
            with self.at("amendments", number):
                mix, settings = self._amended(mix, typed_settings(change, self._meaning), settings)
        return mix

    def _amended(self, mix: MixedDataset[Any], change: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        keys = ("at", "weights", "add", "append", "exclude", "skip", "num_samples", "sequence_length", "allow_repeats")
        arguments = dict(_checked(change, keys, ["at"]))
        if "sequence_length" in change:
            settings = settings | {"sequence_length": change["sequence_length"]}
        for key in {"add", "append"} & change.keys():
            arguments[key] = self._each(change, key, dict, lambda each: self.view(each, settings))
        if "exclude" in change:
            arguments["exclude"] = self._each(change, "exclude", dict, self._records)
        return mix.amend(**arguments), settings

    def _records(self, given: Any) -> Any:
        if isinstance(given, list):
            return typed(given, self._meaning)
        node = typed_settings({"path": given} if isinstance(given, str) else given, self._meaning)
        if isinstance(node, dict) and "records" in node:
            _checked(node, ("records", "fingerprint", "mask"), ("records", "fingerprint"))
            return NumbersIn(node["fingerprint"], node["records"], flag("mask", node.get("mask", False)))
        return self._storage(_checked(node, _STORAGE, ["path"]))

    def _step(self, view: View[Any], step: Any) -> View[Any]:
        _checked(step, (*_STEPS, *(key for keys in _STEPS.values() for key in keys)))
        if (kind := next((key for key in step if key in _STEPS), None)) is None:
            raise ValueError(f"It needs one of {', '.join(_STEPS)}.")
        options = dict(_checked(step, (kind, *_STEPS[kind])))
        value = options.pop(kind)
        if kind == "map":
            return view.map(self._function(str(value)), **options)
        if kind == "random_map":
            return view.random_map(self._function(str(value)), **options)
        if kind == "shuffled":
            return _Shuffled(view, len(view), whole_number("shuffled", value))
        if kind == "subset":
            return Subset(view, _slice(value) if isinstance(value, dict) else value)
        if (part := options.pop("part", None)) not in ("train", "validation"):
            raise ValueError(f"part must be train or validation, not {part!r}.")
        if self._is_old and "by" not in options:
            return old_split(self._file, view, value, options, part == "validation")
        parts: tuple[View[Any], View[Any]] = train_validation_split(view, value, **options)
        return parts[part == "validation"]
