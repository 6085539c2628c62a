"""Reading a recipe as a tree of views."""

import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import cache, partial
from types import NoneType
from typing import Any

import msgspec

from guideloom._core import flag
from guideloom._io import is_url, without_secrets
from guideloom.errors import RecipeError, UnsafeDataError
from guideloom.storage import Storage, open_storage
from guideloom.storage.shards import PathLike, RowField, parse_dtype
from guideloom.views._settings import Mark, Setting, settings_of
from guideloom.views._stored import StorageView
from guideloom.views._view import View, WrapperView
from guideloom.views.compose import train_validation_split
from guideloom.views.recipes._file import VERSION, local_file, read_file, typed, yaml_value
from guideloom.views.recipes._forms import MAX_LEVELS, keys_of, views_by_tag
from guideloom.views.recipes._functions import UnimportedFunction, import_function
from guideloom.views.recipes._migration import old_defaults, old_split, old_value, old_view

_DEFAULT_VIEW = "causal"
_STORAGE_KEYS = ("path", "layout", "dtype", "columns_dir", "where")
_SPLIT_KEYS = ("split", "part", "seed", "shuffle", "by")  # The one step that is a function, and not a view.
_MAX_VIEWS = 100_000
_IF_NO_TOKENS = "For whole records, such as images, give `view: documents`."


def load_recipe(
    path: PathLike,
    *,
    trust: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    import_functions: bool = True,
) -> View[Any]:
    """Make the view that a YAML or JSON file describes. Its paths start at the file's folder.

    Args:
        trust: Must be True if the recipe names functions, since importing them runs code.
        storage_options: For the recipe's URLs.
        import_functions: False imports nothing, and so needs no `trust`. The view can then be described, searched,
            traced and saved, but reading a sample that needs one of the functions is an error.
    """

    def imported(name: str) -> Any:
        if not flag("trust", trust):
            raise UnsafeDataError(
                f"{path} names the function {name!r}, and importing runs code. If you trust it, pass trust=True, or "
                "give --trust or `trust_dataset: true`."
            )
        return import_function(name)

    function_named = imported if flag("import_functions", import_functions) else cache(UnimportedFunction)
    reader = _RecipeFileReader(local_file(path), function_named, storage_options)
    with reader.at():
        return reader.recipe()


def _shown(value: Any) -> str:
    return without_secrets(repr(value))[:80]


def _required(keys: Mapping[str, Setting | None]) -> list[str]:
    """List the keys that a step or a join must have beside its tag."""
    return [key for key, setting in list(keys.items())[1:] if setting and (setting.is_required or setting.needed)]


def _by_field(node: Mapping[str, Any], keys: Mapping[str, Setting | None]) -> dict[str, Any]:
    return {setting.name: node[key] for key, setting in keys.items() if setting and key in node}


class _RecipeFileReader:
    """Reads one file. `RecipeReader` documents the methods that views may call."""

    def __init__(
        self, file: str, function_named: Callable[[str], Any], storage_options: Mapping[str, Any] | None
    ) -> None:
        self._file, self._function_named, self._storage_options = file, function_named, storage_options
        self._is_old = False
        self._storages: dict[str, Storage[Any, Any]] = {}  # By their keys, so that a `where` is evaluated only once.
        self._view_count = 0
        # Where the reader stands:
        self._place: list[str] = []
        self._levels = 0  # How many views and steps lie above.
        self._inherited: dict[str, Any] = {}

        self._storage_views = views_by_tag(StorageView)
        self._steps = views_by_tag(WrapperView)
        self._joins = views_by_tag(None)
        self._keys = {tag: keys_of(kind) for tag, kind in (self._storage_views | self._steps | self._joins).items()}
        self._inheritable_keys = ["view", *self._keys_in(self._storage_views)]
        self._view_keys = [*_STORAGE_KEYS, *self._keys_in(self._joins), *self._inheritable_keys, "then"]

    def _keys_in(self, tags: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(key for tag in tags for key in self._keys[tag]))

    def recipe(self) -> View[Any]:
        document, version = read_file(self._file)
        self._is_old = version < VERSION
        return self.view(document)

    @contextmanager
    def at(self, *keys: object) -> Iterator[None]:
        outer = self._place
        self._place = [*outer, *map(str, keys)]
        try:
            yield
        except (RecipeError, UnsafeDataError):
            raise
        except (ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
            keys_shown = ".".join(map(without_secrets, self._place))[:300]
            place = f"{self._file}, at {keys_shown}" if self._place else self._file
            raise RecipeError(f"{place}: {without_secrets(str(error))}") from None
        finally:
            self._place = outer

    def checked(self, node: Any, allowed: Iterable[str], required: Iterable[str] = ()) -> dict[str, Any]:
        keys = list(dict.fromkeys(allowed))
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

    def each(self, node: Mapping[str, Any], key: str, kind: type, make: Callable[[Any], Any]) -> dict[Any, Any]:
        entries = node.get(key, kind())
        if not isinstance(entries, kind):
            raise TypeError(f"{key} must be a {'list' if kind is list else 'mapping by name'}, not {_shown(entries)}.")
        made = {}
        for name, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):  # type: ignore[arg-type]
            with self.at(key, name):
                made[name] = make(entry)
        return made

    def value(self, node: Any) -> Any:
        return typed(node, old_value if self._is_old else yaml_value)

    def text(self, node: Any) -> Any:
        return typed(node, str)

    def inherit(self, name: str, node: Any) -> None:
        self._inherited = self._inherited | {name: node}

    def arguments(self, kind: type, written: Mapping[str, Any]) -> dict[str, Any]:
        keys = keys_of(kind) if issubclass(kind, View) else {}
        key_of_field = {setting.name: key for key, setting in keys.items() if setting}
        return {
            setting.name: self._argument(setting, key_of_field.get(setting.name, setting.name), written[setting.name])
            for setting in settings_of(kind)
            if setting.name in written
        }

    def _argument(self, setting: Setting, key: str, node: Any) -> Any:
        """Read one field's node as its annotation says."""
        if isinstance(node, View | Storage):  # What the view is made on has been read already.
            return node
        if Mark.USERS_OWN in setting.marks:
            return self._function_named(str(node))
        if setting.holds(View):
            return self._views_in(setting, key, node)
        classes = [each for each in setting.types if is_dataclass(each)]
        if classes and setting.types[0] is tuple:
            return list(self.each({key: node}, key, list, partial(self._dataclass, classes)).values())
        takes_nothing_else = set(setting.types) <= {*classes, NoneType}
        if classes and (takes_nothing_else or (isinstance(node, dict) and not setting.holds(Mapping))):
            with self.at(key):
                return self._dataclass(classes, node)
        return self.text(node) if setting.is_text else self.value(node)

    def _views_in(self, setting: Setting, key: str, node: Any) -> Any:
        outermost = setting.types[0]
        if issubclass(outermost, View):
            with self.at(key):
                return self.view(node)
        if issubclass(outermost, Mapping):
            return self.each({key: node}, key, dict, self.view)
        return list(self.each({key: node}, key, list, self.view).values())

    def _dataclass(self, classes: list[type], node: Any) -> Any:
        """Read a mapping as the class that has the most of its keys as fields."""
        keys = node.keys() if isinstance(node, dict) else set()
        kind = max(classes, key=lambda each: len(keys & {setting.name for setting in settings_of(each)}))
        settings = settings_of(kind)
        self.checked(node, [each.name for each in settings], [each.name for each in settings if each.is_required])
        return kind(**self.arguments(kind, node))

    def view(self, node: Any) -> View[Any]:
        self._view_count += 1
        if self._view_count > _MAX_VIEWS:
            raise ValueError(f"The recipe has more than {_MAX_VIEWS:,} views.")
        node = self.checked({"path": node} if isinstance(node, str) else node, self._view_keys)
        steps = self.each(node, "then", list, lambda step: step)
        outer = self._levels, self._inherited
        self._levels += 1 + len(steps)
        if self._levels > MAX_LEVELS:
            raise ValueError(
                f"More than {MAX_LEVELS} views and `then` steps lie on top of each other. Join maps into one function."
            )
        tags = [tag for tag in self._joins if tag in node]
        view = self._join(tags[-1], node) if tags else self._storage_view(node)
        self._levels, self._inherited = outer
        for number, step in steps.items():
            with self.at("then", number):
                view = self._step(view, step)
        return view

    def _join(self, tag: str, node: dict[str, Any]) -> View[Any]:
        keys = self._keys[tag]
        self.checked(node, (*keys, *self._inheritable_keys, "then"), _required(keys))
        for key in (node.keys() & self._inheritable_keys) - keys.keys():
            self.inherit(key, node[key])
        return self._joins[tag]._from_recipe(_by_field(node, keys), self)

    def _storage_view(self, node: dict[str, Any]) -> View[Any]:
        if "path" not in node:
            raise ValueError(f"It needs a path, {' or '.join(reversed(self._joins))}.")
        given = self._inherited | node
        tag = self.value(given.get("view", _DEFAULT_VIEW))
        if tag not in self._storage_views:
            raise ValueError(f"view must be one of {', '.join(self._storage_views)}, not {tag!r}.")
        self.checked(node, (*_STORAGE_KEYS, "view", *self._keys[tag], "then"))
        defaults = old_defaults(tag) if self._is_old else {}
        written = {}
        for setting in filter(None, self._keys[tag].values()):
            if setting.name in (node if Mark.NOT_INHERITED in setting.marks else given):
                written[setting.name] = given[setting.name]
            elif setting.name not in defaults and (setting.is_required or setting.needed):
                advice = setting.needed.advice if setting.needed else _IF_NO_TOKENS
                raise ValueError(f"It lacks {setting.name!r}, which may also stand at the top of the file. {advice}")
        view = self._storage_views[tag]._from_recipe(defaults | written | {"storage": self._storage(node)}, self)
        return old_view(self._file, view, bool(defaults.keys() - written.keys())) if self._is_old else view

    def _step(self, view: View[Any], step: Any) -> View[Any]:
        tags = [*self._steps, "split"]
        self.checked(step, (*tags, *self._keys_in(self._steps), *_SPLIT_KEYS))
        tag = next((key for key in step if key in tags), None)
        if tag is None:
            raise ValueError(f"It needs one of {', '.join(tags)}.")
        if tag == "split":
            return self._part_of_a_split(view, self.value(self.checked(step, _SPLIT_KEYS)))
        keys = self._keys[tag]
        self.checked(step, keys, _required(keys))
        if keys[tag] is None and self.value(step[tag]) is not True:
            raise ValueError(f"Write this step as `{tag}: true`, or leave it out.")
        return self._steps[tag]._from_recipe({"view": view, **_by_field(step, keys)}, self)

    def _part_of_a_split(self, view: View[Any], options: dict[str, Any]) -> View[Any]:
        size = options.pop("split")
        part = options.pop("part", None)
        if part not in ("train", "validation"):
            raise ValueError(f"part must be train or validation, not {part!r}.")
        if self._is_old and "by" not in options:
            return old_split(self._file, view, size, options, part == "validation")
        parts: tuple[View[Any], View[Any]] = train_validation_split(view, size, **options)
        return parts[part == "validation"]

    def storage(self, node: Any) -> Storage[Any, Any]:
        return self._storage(self.checked({"path": node} if isinstance(node, str) else node, _STORAGE_KEYS, ["path"]))

    def _storage(self, node: dict[str, Any]) -> Storage[Any, Any]:
        key = repr([(name, node[name]) for name in _STORAGE_KEYS if name in node])
        if key not in self._storages:
            dtype = self.value(node.get("dtype"))
            storage = open_storage(
                self._path(node["path"]),
                layout=self.value(node.get("layout")),
                dtype=parse_dtype(msgspec.convert(dtype, tuple[RowField, ...])) if isinstance(dtype, list) else dtype,
                columns_dir=self._path(node["columns_dir"]) if "columns_dir" in node else None,
                storage_options=self._storage_options,
            )
            self._storages[key] = storage.where(self.text(node["where"])) if "where" in node else storage
        return self._storages[key]

    def _path(self, node: Any) -> str:
        path = self.text(node)
        if not isinstance(path, str) or not path:
            raise TypeError(f"A path must be text, not {_shown(path)}. Put it in quotes.")
        if is_url(path):
            return path
        return os.path.normpath(os.path.join(os.path.dirname(self._file), os.path.expanduser(path)))
