"""Views that are made of several others: what concatenations and mixes share."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, is_small_float, map_leaves, stack
from guideloom._io import Plan, together
from guideloom.errors import SchemaError
from guideloom.storage.reading import Collate, LazyBatch
from guideloom.views._descriptions import Description
from guideloom.views._mapped import UserBatch
from guideloom.views._open_view import Info, OpenView, SampleType
from guideloom.views._stored import fitting
from guideloom.views.compose._interleave import grouping_order, interleave
from guideloom.views.compose._join_flaws import join_flaws, shared_by_mixes

_MAX_GROUP_BYTES = 64 * 2**20
_MAX_MAPPED_BYTES = 256 * 2**20  # Rows that stay in mapped files take no memory until their step is due.
_KIND_NAMES = {"b": "integers", "i": "integers", "u": "integers", "f": "floats"}


def check_forms(sources: Mapping[str, Info]) -> None:
    """Refuse sources that cannot share a batch. What a map makes of its source is not known yet."""
    forms = {name: info.samples.form for name, info in sources.items()}
    if pair := _differing(forms):
        raise SchemaError(
            f"The samples of {pair[0]} are {forms[pair[0]]}, but those of {pair[1]} are {forms[pair[1]]}. Give all the "
            "views the same settings."
        )


def check_tokens(sources: Mapping[str, Info]) -> None:
    """Refuse sources that cannot train one model, where their data says so."""
    samples = {name: info.samples for name, info in sources.items()}
    tokenizers = {name: each.tokenizer["fingerprint"] for name, each in samples.items() if each.tokenizer}
    if pair := _differing(tokenizers):
        first, second = (str(samples[name].tokenizer)[:300] for name in pair)
        raise SchemaError(
            f"The tokenizer of {pair[0]} is {first}, but that of {pair[1]} is {second}. Their ids mean different "
            "text: build both with one tokenizer."
        )
    templates = {name: _named_templates(each) for name, each in samples.items()}
    for kind in sorted({kind for named in templates.values() for kind in named}):
        if pair := _differing({name: named.get(kind) for name, named in templates.items()}):
            raise SchemaError(
                f"The conversations of {pair[0]} and of {pair[1]} were built with different chat templates, but a "
                "model is prompted with one. Build both with the same --chat-template."
            )


class OpenJoin(OpenView):
    """The base of open views of several others. A subclass calls `set_info`, and has `locate`."""

    def __init__(self, children: Mapping[str, OpenView]) -> None:
        self.children = children
        self._sources = list(children.values())

    def set_info(self, description: Description) -> None:
        """Refuse children that cannot share a batch, and set `info` with their flaws and those of joining them."""
        infos = {name: child.info for name, child in self.children.items()}
        check_forms(infos)
        check_tokens(infos)
        flaws = [*join_flaws(self.children), *shared_by_mixes(self.children, in_a_mix=False)]
        self.info = replace(self.joint_info(description), flaws=tuple(flaw for *_, flaw in flaws))

    def joint_info(self, description: Description, *, endless: bool = False, staged: bool = False) -> Info:
        """Make the info, unchecked. Every source in a read costs a plan, so more sources need a larger read."""
        infos = [source.info for source in self._sources]
        filled = [info for info in infos if info.length] or infos
        self._first = self._sources[infos.index(filled[0])]
        tokenizer = next((info.samples.tokenizer for info in infos if info.samples.tokenizer), None)
        with_most_templates = max((info.samples for info in infos), key=lambda each: len(_named_templates(each)))
        samples = _common_type([info.samples for info in filled])
        samples = replace(samples, tokenizer=tokenizer, chat_template=with_most_templates.chat_template)
        wanted = 128 * len(infos)
        wanted_lazily = max(128, filled[0].lazy_group_size // 2) * len(infos)
        in_place = all(info.reads_in_place for info in filled)
        lazy_bytes = _MAX_MAPPED_BYTES if in_place else _MAX_GROUP_BYTES
        return Info(
            description=description,
            samples=samples,
            group_size=max(filled[0].group_size, fitting(_MAX_GROUP_BYTES, samples.size, wanted)),
            lazy_group_size=max(filled[0].lazy_group_size, fitting(lazy_bytes, samples.stored_size, wanted_lazily)),
            is_remote=any(info.is_remote for info in filled),
            reads_in_place=in_place,
            endless=endless,
            staged=staged or any(info.staged for info in filled),
        )

    def route(self, indices: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each sample's source, its index there, and which pass over that source it belongs to."""
        return *self.locate(indices), draws

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        if not len(indices):
            return (yield from self._first.read(indices, draws))
        numbers, inner, passes = self.route(indices, draws)
        by_source = grouping_order(numbers)
        inner, passes = inner[by_source], passes[by_source]
        counts = np.bincount(numbers)
        plans = []
        start = 0
        for source, count in zip(self._sources, counts.tolist(), strict=False):
            if count:
                plans.append(source.read(inner[start : start + count], passes[start : start + count]))
                start += count
        owners = ((counts > 0).cumsum() - 1)[numbers]  # Numbered among the sources that have a sample here.
        samples = interleave((yield from together(plans)), owners, self.info.samples.pad or stack)
        collate = self.info.samples.collate
        return samples if collate is None else UserBatch(len(indices), partial(_items, samples), collate)


def _items(samples: LazyBatch, start: int, stop: int) -> Iterable[Any]:
    """Stand in for `samples.items`, which could not be pickled: a lazy batch may come back as another class."""
    return samples.items(start, stop)


def _named_templates(samples: SampleType) -> dict[str, str]:
    """A tokenizer may have several chat templates, such as one more for tools."""
    template = samples.chat_template
    return {"default": template} if isinstance(template, str) else template or {}


def _differing(values: Mapping[str, Any]) -> tuple[str, str] | None:
    """Name two sources whose values differ, leaving out those that have none."""
    known = [name for name, value in values.items() if value is not None]
    return next(((known[0], name) for name in known if values[name] != values[known[0]]), None)


def _common_type(types: list[SampleType]) -> SampleType:
    """Return the type of samples that may be of any of these types, and so how a batch of them is made."""
    stored = [each for each in types if each.form is not None]
    is_mapped = len(stored) < len(types)
    is_even = len({each.rows for each in stored}) == 1 and stored[0].rows is not None
    pad = next((each.pad for each in types if each.pad), None)
    collate: Collate | None
    if pad:
        collate = pad if is_mapped or len({each.form for each in stored}) > 1 else None
    elif stored and not is_even:
        collate = list
    elif is_mapped:
        collate = partial(_stack_alike, must_stack=any(each.collate is None for each in stored))
    else:
        collate = stored[0].collate
    return SampleType(
        form=None if is_mapped else stored[0].form,
        collate=collate,
        pad=pad,
        rows=stored[0].rows if is_even and not is_mapped else None,
        shifted=next((each.shifted for each in (*stored, *types) if each.shifted is not None), None),
        size=max(each.size for each in types),
        stored_size=max(each.stored_size for each in types),
    )


def _stack_alike(samples: list[Any], must_stack: bool) -> Any:
    """Stack samples, some of which come from maps. With `must_stack`, the unmapped samples are arrays of one shape.

    Samples of different kinds are refused: the batch would change its type, or its values their scale, by chance.
    """
    kinds = [map_leaves(partial(_kind, with_shape=must_stack), sample) for sample in samples]
    for kind in kinds:
        if kind != kinds[0]:
            raise SchemaError(
                f"The sources give samples that cannot be stacked: {kinds[0]} and {kind}. Have each map return what "
                "the other sources give, or give the loader a collate_fn."
            )
    return stack(samples)


def _kind(value: Any, with_shape: bool) -> str:
    """Describe a value as far as the samples of a batch must agree. The width of a number does not count."""
    if not isinstance(value, np.ndarray | np.number | int | float):
        return type(value).__name__
    array = np.asarray(value)
    kind = _KIND_NAMES.get(array.dtype.kind, array.dtype.kind)
    if is_small_float(array.dtype):  # These seldom have a common type with others.
        kind = array.dtype.name
    return f"{kind} of shape {array.shape}" if with_shape else kind
