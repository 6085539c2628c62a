"""`View`, the base of all views, and the views that its methods make.

A view is a frozen dataclass. Its fields give its repr, its equality, its keys in recipes and its identity in
checkpoints, so a new view declares its fields (see _settings.py) and says how it opens. It holds nothing open itself:
`_open` makes an `OpenView`, which has the files and does the reading.

Derive a view of one storage from `StorageView`, a view of one other view from `WrapperView`, and a view of several
from `View` itself. The class keyword `tag` is the view's name in recipes, and `kind` its name in checkpoints, which
is the class's name by default. Neither may change once it is released.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from copy import copy
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Self, SupportsIndex, TypeVar, overload

import numpy as np

from guideloom._core import PerProcess, ProgressArgument, calling_frames, checked_function, whole_number
from guideloom.storage import Storage
from guideloom.storage.reading import held_by
from guideloom.views._descriptions import Description, described_settings
from guideloom.views._frozen import FrozenDict
from guideloom.views._mapped import OpenMap
from guideloom.views._open_view import OpenView, refuse_flaws
from guideloom.views._readers import AsyncViewReader, ViewReader, checked_sample_indices
from guideloom.views._recipe_hooks import RecipeReader, RecipeWriter
from guideloom.views._settings import Mark, PlainSignature, settings_of
from guideloom.views._staleness import LOADED_DATA, refuse_changed_data
from guideloom.views._tree import children_by_field, with_children
from guideloom.views._value import FrozenValue, brief, call_text, field_text

if TYPE_CHECKING:
    from guideloom.storage.looking import Hits
    from guideloom.views.looking import Explanation, Explanations, Until, ViewSummary

T = TypeVar("T")
U = TypeVar("U")

VIEWS_BY_TAG: dict[str, type[View[Any]]] = {}  # Defining a view with a tag adds it here.

_MOST_SOURCES_IN_HTML = 50
_IF_UNDER_WAY = (
    "To go on with a run that is under way in another library's loader, or in a class of your own, give that "
    "view.sync_reader().open() in the place of the view."
)


@dataclass(frozen=True)
class View(FrozenValue, ABC, Generic[T]):
    """The base of all views. Subclassing it is not supported: use `map`, `random_map` or `SequenceDataset`.

    A view is a frozen dataclass, and views with equal fields are equal. `dataclasses.replace` makes a variant.
    A view can also be indexed itself, as torch's `DataLoader` does. It then keeps one reader open in each process.
    """

    recipe_tag: ClassVar[str | None] = None
    """The name of this kind of view in recipes, such as "packed". None if a recipe cannot hold it."""

    __signature__ = PlainSignature()
    _described_as: ClassVar[str] = ""
    _splits_through_children: ClassVar[bool] = False  # Whether its parts are the same view of its children's parts.

    def __init_subclass__(cls, *, tag: str | None = None, kind: str | None = None, **options: Any) -> None:
        """A subclass of a view that has a tag, which gives no tag itself, counts as that view."""
        super().__init_subclass__(**options)
        counts_as_its_base = cls.recipe_tag and not tag
        name = VIEWS_BY_TAG[str(cls.recipe_tag)]._described_as if counts_as_its_base else cls.__name__
        cls._described_as = kind or name
        if tag:
            other = VIEWS_BY_TAG.get(tag, cls)
            if (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
                raise TypeError(f"The tag {tag!r} belongs to {other.__qualname__}. Give {cls.__qualname__} another.")
            cls.recipe_tag = tag
            VIEWS_BY_TAG[tag] = cls

    @abstractmethod
    def _open(self) -> OpenView:
        """Open the view anew. The caller closes the result."""

    @property
    def children(self) -> Mapping[str, View[Any]]:
        """The views that this view is made of, by name. The only child of a map or a subset has the name ""."""
        return FrozenDict({name: child for _, name, child in children_by_field(self, View)})

    def _with_children(self, children: Mapping[str, View[Any]]) -> Self:
        """Return the same view over other children. A list or a dict of views loses the children that are not given."""
        return with_children(self, View, children)  # type: ignore[no-any-return]

    def _records_storage(self) -> Storage[Any, T] | None:
        """Return the storage, if this view's samples are nothing but some of its records."""
        return None

    def _has_a_split_by_document(self) -> bool:
        """Say whether this view, or any under it, is a part from a split by document."""
        return any(child._has_a_split_by_document() for child in self.children.values())

    @classmethod
    def _from_recipe(cls, written: dict[str, Any], reader: RecipeReader) -> Self:
        """Make the view from a recipe's nodes, which are given by field name."""
        return cls(**reader.arguments(cls, written))

    def _to_recipe(self, writer: RecipeWriter) -> dict[str, Any]:
        """Return what a recipe is to hold, by field name. The writer makes plain values of views, arrays and so on."""
        return writer.arguments(self)

    def map(self, function: Callable[[T], U], *, name: str | None = None) -> View[U]:
        """Return a view of `function(sample)`, with this view's order, stages and `trace`.

        The function runs in a loader's workers. A checkpoint cannot tell that it has changed, but does know `name`.
        """
        return Mapped(self, function, name=name)

    def random_map(
        self, function: Callable[[T, np.random.Generator], U], *, seed: int = 0, name: str | None = None
    ) -> View[U]:
        """Return a view of `function(sample, rng)`, as `map` does.

        The NumPy generator follows from `seed`, the sample and the pass over it. So it is new in each epoch of a loader
        and each pass of a mix, and the same under any workers, batch size and world size, and after a restore.
        """
        return RandomMapped(self, function, name=name, seed=seed)

    def describe(self, until: Until = None) -> ViewSummary:
        """Return the tree of views and, for a mix, what its run takes from each source, as `guideloom inspect` does.

        `until` is a position, a loader's state, or the path of a JSON state or of a trainer's checkpoint. By default it
        is the view's length.
        """
        from guideloom.views.looking import describe_view

        return describe_view(self._open_for_looking(), until)

    @overload
    def explain(self, index: SupportsIndex, *, limit: int | None = ..., tokenizer: Any = ...) -> Explanation: ...
    @overload
    def explain(self, index: Iterable[int], *, limit: int | None = ..., tokenizer: Any = ...) -> Explanations: ...
    def explain(self, index: Any, *, limit: int | None = 10_000, tokenizer: Any = None) -> Any:
        """Return a sample's documents, with their origins, text and learned tokens: what `guideloom show` prints.

        Several indices, such as a loader's sample ids, give a list. No map's function is run.

        Args:
            limit: The most tokens to read of one document, or None for all.
            tokenizer: For data that does not name its own, anything that `build` takes as a tokenizer.
        """
        from guideloom.views.looking import explain_samples

        opened = self._open_for_looking()
        is_single = not np.iterable(index)
        indices = checked_sample_indices(opened.info, [index] if is_single else index, any_epoch=True)
        explanations = explain_samples(opened, indices.tolist(), tokenizer, limit)
        return explanations[0] if is_single else explanations

    def find(
        self,
        texts: str | Iterable[str],
        until: Until = None,
        *,
        limit: int | None = None,
        times: int | None = None,
        unselected: bool = False,
        tokenizer: Any = None,
        progress: ProgressArgument = None,
    ) -> Hits:
        """Return a `Hit` for each document and source that holds a text. Hits that the run saw come first.

        A hit's `positions` are this view's samples or, for a mix, the run's positions before `until`, which is as in
        `describe`. The other arguments are as in `Storage.find`.
        """
        from guideloom.storage.looking import Query
        from guideloom.views.looking import find_in_view

        query = Query(texts, tokenizer, limit, times, unselected, progress)
        return find_in_view(self._open_for_looking(), query, until)

    def _open_for_looking(self) -> OpenView:
        """Return the open view that `describe`, `explain` and `find` use. It must not be closed."""
        opened = held_by(shared_reader(self))
        refuse_changed_data(self, opened)
        return opened

    def sync_reader(self) -> ViewReader[T]:
        """Make a reader, to use in a `with` block."""
        return ViewReader(self._open)

    def async_reader(self) -> AsyncViewReader[T]:
        """Make a reader, to use in an `async with` block."""
        return AsyncViewReader(self._open)

    def _reader_for_a_run(self) -> ViewReader[T]:
        """Return the reader for indexing the view itself, which is how other libraries' loaders start a run on it."""
        reader = shared_reader(self)
        opened = held_by(reader)
        if opened.info.flaws:
            refuse_flaws([*opened.info.flaws, _IF_UNDER_WAY])
        if opened.has_random_map and _torchs_loader_is_calling():
            raise ValueError(
                "torch's DataLoader does not tell a dataset the epoch, so random_map would draw the same numbers in "
                "every epoch. Use StatefulDataLoader. If every epoch should be the same, as in validation, give "
                "torch's loader view.sync_reader().open()."
            )
        return reader

    def __len__(self) -> int:
        return len(shared_reader(self))

    @overload
    def __getitem__(self, key: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: Any) -> Any:
        return self._reader_for_a_run()[key]

    def __getitems__(self, indices: Iterable[int]) -> list[T]:
        reader = self._reader_for_a_run()
        if held_by(reader).info.staged and _torchs_loader_is_calling():
            indices = list(indices)
            if np.count_nonzero(np.diff(indices) < 0) > 1:  # A distributed sampler may wrap around once, at its end.
                raise ValueError(
                    "A shuffling sampler would undo the stages of the mix in this view. Give torch's DataLoader "
                    "shuffle=False, since a mix is shuffled already, or use StatefulDataLoader."
                )
        return reader.__getitems__(indices)

    def __iter__(self) -> Iterator[T]:
        return iter(self._reader_for_a_run())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_shared_reader", LOADED_DATA)}

    def _as_call(self, levels: int) -> str:
        return call_text(self._described_as, self, settings_of(type(self)), levels)

    def _repr_html_(self) -> str:
        """Show the fields in a notebook. Like `repr`, this opens nothing."""
        from guideloom.storage.looking import html_card

        listed = {field for field, name, _ in children_by_field(self, View) if name}
        facts = {each.name: field_text(self, each) for each in settings_of(type(self)) if each.name not in listed}
        named = [(name, child) for name, child in self.children.items() if name]
        rows = [(brief(name), repr(child)) for name, child in islice(named, _MOST_SOURCES_IN_HTML)]
        if len(named) > len(rows):
            rows.append((f"and {len(named) - len(rows):,} more", ""))
        return html_card(self._described_as, facts, [("source", "view"), *rows] if rows else ())


def checked_view(name: str, view: View[T]) -> View[T]:
    if not isinstance(view, View):
        raise TypeError(
            f"{name} must be a view, such as CausalLMDataset(storage, ...), DocumentDataset(storage) or "
            f"SequenceDataset(sequence), not {type(view).__name__}."
        )
    return view


def checked_optional_text(name: str, value: str | None) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string or None, not {value!r}.")
    return value


@dataclass(frozen=True)
class WrapperView(View[T]):
    """The base of views of one other view. In a recipe such a view is a step under `then`: `{TAG: first setting}`."""

    view: Annotated[View[Any], checked_view]

    @abstractmethod
    def _open_on(self, source: OpenView) -> OpenView:
        """Make the open view, given the open view that it wraps."""

    def _open(self) -> OpenView:
        with ExitStack() as on_error:
            source = self.view._open()
            on_error.callback(source.close)
            opened = self._open_on(source)
            on_error.pop_all()
        return opened

    def _as_call(self, levels: int) -> str:
        """If a method of `View` has the tag's name, write the call of that method."""
        if not hasattr(View, self.recipe_tag or ""):
            return super()._as_call(levels)
        if levels <= 0:
            return "..."
        return call_text(f"{brief(self.view, levels - 1)}.{self.recipe_tag}", self, settings_of(type(self))[1:], levels)


@dataclass(frozen=True)
class Mapped(WrapperView[T], tag="map", kind="map"):
    """What `View.map` returns."""

    function: Annotated[Callable[..., T], checked_function, Mark.USERS_OWN]
    _: KW_ONLY
    name: Annotated[str | None, checked_optional_text] = None

    _splits_through_children = True

    def _open_on(self, source: OpenView) -> OpenView:
        return OpenMap(source, description_of(self, source.info.length, sources={"": source}), self.function)


@dataclass(frozen=True)
class RandomMapped(Mapped[T], tag="random_map", kind="map"):
    """What `View.random_map` returns."""

    _: KW_ONLY
    seed: Annotated[int, whole_number] = 0

    def _open_on(self, source: OpenView) -> OpenView:
        return OpenMap(source, description_of(self, source.info.length, sources={"": source}), self.function, self.seed)


def description_of(
    view: View[Any],
    length: int,
    *,
    data: str = "",
    sources: Mapping[str, OpenView] | None = None,
    found: Mapping[str, Any] | None = None,
) -> Description:
    """Describe a view by its fields, and by what opening it has found out.

    Args:
        length: The number of its samples.
        data: The fingerprint of what it reads itself.
        sources: Its open children.
        found: The values that some settings turn out to have, such as a default that depends on the data.
    """
    links = [each.name for each in settings_of(type(view)) if each.holds(View) or each.holds(Storage)]
    settings = described_settings(view, found or {}, skipped=links)
    described_sources = {name: source.info.description for name, source in (sources or {}).items()}
    return Description(view._described_as, settings, length, data, described_sources)


def open_view(view: View[Any]) -> OpenView:
    """Open a view anew. The caller closes the result."""
    return view._open()


def shared_reader(view: View[T]) -> ViewReader[T]:
    """Return the open reader that a view keeps for this process. It refuses no flaw, and must not be closed."""
    readers: PerProcess[ViewReader[T]] = vars(view).setdefault("_shared_reader", PerProcess())
    # Of a copy: a reader that referred back to the view would hold its files until the next garbage collection.
    return readers.get(lambda: copy(view).sync_reader().open())


def _torchs_loader_is_calling() -> bool:
    return any(calling_frames("torch.utils.data._utils.fetch"))
