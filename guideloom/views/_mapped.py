"""Running users' code on samples: the open form of a map, and the batch that it gives."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from guideloom._core import Ints, stack
from guideloom._io import Plan
from guideloom.storage.reading import Collate, LazyBatch, SampleBatch
from guideloom.views._descriptions import Description, joint_fingerprint
from guideloom.views._open_view import OpenView
from guideloom.views.order import derive_key, generator_for


class UserBatch(SampleBatch):
    """Samples that a user's code makes. They stay unmade when they are merged or sent to a worker process.

    So `make` must be picklable, apart from any `OpenView` in it, which a worker replaces with its own.
    """

    kind = None

    def __init__(self, count: int, make: Callable[[int, int], Iterable[Any]], collate: Collate = stack) -> None:
        super().__init__(count, make, collate)

    def __reduce__(self) -> tuple[Any, ...]:
        return UserBatch, (self.count, self._make, self._collate)


class OpenMap(OpenView):
    """`function` of each sample of `source`. With a `seed`, the function also takes a random generator."""

    calls_user_code = True

    def __init__(
        self, source: OpenView, description: Description, function: Callable[..., Any], seed: int | None = None
    ) -> None:
        self._source = source
        self._seed = seed
        self.function = function
        self.is_random = seed is not None
        self.children = {"": source}
        info = source.info
        # Neither random maps that follow each other, nor those of different views, may draw the same numbers.
        depth = sum(view.is_random for view in source.walk())
        self._key = derive_key("map", seed or 0, depth, joint_fingerprint([info.description]))
        self.info = replace(
            info,
            description=description,
            samples=replace(info.samples, form=None, rows=None, collate=info.samples.pad or stack),
        )

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        samples = yield from self._source.read(indices, draws)
        return UserBatch(len(indices), partial(self._apply, samples, indices, draws), self.info.samples.pad or stack)

    def _apply(self, samples: LazyBatch, indices: Ints, draws: Ints, start: int, stop: int) -> Iterator[Any]:
        due = zip(samples.items(start, stop), indices[start:stop].tolist(), draws[start:stop].tolist(), strict=True)
        for sample, index, draw in due:
            try:
                if self._seed is None:
                    result = self.function(sample)
                else:
                    result = self.function(sample, generator_for(self._key, index, draw))
                if result is None:
                    raise TypeError(f"{self.function!r} returned None. It must return the sample: a map drops none.")
            except Exception as error:
                error.add_note(f"While mapping sample {index} of {self._source.info.description.text}.")
                raise
            yield result
