"""Samples that come from several views: what concatenations and mixes share."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from guideloom._support import Ints
from guideloom.dataset._drafts import interleave
from guideloom.dataset._samples import Samples, Trace
from guideloom.dataset._view import View
from guideloom.engine._collate import cut
from guideloom.engine._identity import joint_fingerprint
from guideloom.errors import SchemaError
from guideloom.io._plan import Plan, together

T = TypeVar("T")

_MAX_GROUP_BYTES = 64 * 2**20


def checked_view(name: str, view: View[T]) -> View[T]:
    if not isinstance(view, View):
        raise TypeError(
            f"{name} must be a view, such as CausalLMDataset(storage, 2048) or DocumentDataset(storage), "
            f"not {type(view).__name__}."
        )
    return view


class JoinedSamples(Samples):
    """Opens the views, and reads from all of them at once. In errors, `label` is formatted with a view's name."""

    def __init__(self, views: Mapping[str, View[Any]], label: str) -> None:
        with ExitStack() as opened:
            self.sources: list[Samples] = []
            for view in views.values():
                self.sources.append(view._open())
                opened.callback(self.sources[-1].close)
            self.children = dict(zip(views, self.sources, strict=True))
            self.check({label.format(name): source for name, source in self.children.items()})
            opened.pop_all()
        filled = [source for source in self.sources if source.length] or self.sources
        self._first = filled[0]
        self.form, self.shifted = self._first.form, self._first.shifted
        self.rows = self._first.rows if len({source.rows for source in filled}) == 1 else None
        self.tokenizer = next((source.tokenizer for source in self.sources if source.tokenizer), None)
        self.divisible = self.rows is None or all(source.divisible for source in filled)
        self.staged = any(source.staged for source in filled)
        self.sample_bytes = max(source.sample_bytes for source in filled)
        self.draft_bytes = max(source.draft_bytes or source.sample_bytes for source in filled)
        self.fingerprint = joint_fingerprint(source.identity for source in self.sources)

    def check(self, sources: Mapping[str, Samples]) -> None:
        """Refuse sources that cannot share a batch."""
        first_name, first = next(iter(sources.items()))
        for name, source in sources.items():
            if source.form != first.form:
                raise SchemaError(
                    f"The samples of {first_name} are {first.form}, but those of {name} are {source.form}. "
                    "Give all the views the same settings."
                )
        known = [(name, source.tokenizer) for name, source in sources.items() if source.tokenizer]
        for name, tokenizer in known:
            if tokenizer["fingerprint"] != known[0][1]["fingerprint"]:
                raise SchemaError(
                    f"The tokenizer of {known[0][0]} is {str(known[0][1])[:300]}, but that of {name} is "
                    f"{str(tokenizer)[:300]}. Their ids mean different text: build both with one tokenizer."
                )

    # Every source in a read costs a plan, so the more there are, the larger a read must be.
    @property
    def group_size(self) -> int:
        return self._scaled(self._first.group_size, self.sample_bytes)

    @property
    def draft_size(self) -> int:
        return self._scaled(self._first.draft_size, self.draft_bytes)

    def _scaled(self, size: int, sample_bytes: int) -> int:
        return max(size, min(128 * len(self.sources), _MAX_GROUP_BYTES // max(1, sample_bytes)))

    def _read(self, indices: Ints, method: str) -> Plan[Any]:
        numbers, inner = self.locate(indices)
        by_source = numbers.astype(np.min_scalar_type(len(self.sources))).argsort(kind="stable")
        inner, plans, start = inner[by_source], [], 0
        for source, count in zip(self.sources, np.bincount(numbers).tolist(), strict=False):
            if count:
                plans.append(getattr(source, method)(inner[start : start + count]))
                start += count
        if len(plans) == 1:
            return (yield from plans[0])
        order = np.empty_like(by_source)
        order[by_source] = np.arange(len(order))
        return interleave((yield from together(*plans)), order) if plans else []

    def items(self, indices: Ints) -> Plan[list[Any]]:
        return self._read(indices, "items")

    def draft(self, indices: Ints) -> Plan[Any]:
        if self.rows is None:
            return self.items(indices)
        if not len(indices):
            return self._first.draft(indices)
        return self._read(indices, "draft") if self.divisible else self.collated(indices)

    def batch(self, indices: Ints) -> Plan[Any]:
        draft = yield from self.draft(indices)
        return cut(draft, 0, len(indices)) if self.divisible else draft

    def collate(self, samples: list[Any], like: Any) -> Any:
        return self._first.collate(samples, like)

    def trace(self, index: int) -> Plan[list[Trace]]:
        numbers, inner = self.locate(np.array([index]))
        return self.sources[int(numbers[0])].trace(int(inner[0]))

    def close(self) -> None:
        for source in self.sources:
            source.close()
