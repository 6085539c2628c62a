"""What passes from a source to a writer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from guideloom._shards import Schema

Progress: TypeAlias = Callable[[int, int], None] | None


class Chunk(NamedTuple):
    """More of a shard. Rows, records and spans each go on where they stopped, and need add up only at its end."""

    rows: NDArray[Any]
    lengths: Sequence[int] = ()
    spans: Sequence[int] = ()
    payloads: Sequence[memoryview] = ()


class Source(NamedTuple):
    path: str
    schema: Schema
    identity: str  # Equal for two sources only if they give the same chunks, as far as can be told cheaply.
    sizes: list[int]  # About how many bytes each shard has.
    chunks: Callable[[int], Iterator[Chunk]]
    picked: str | None = None  # The field that the user picked to export, and so the leave to drop the others.
    options: Any = None  # What else the user asked for that decides the chunks, as JSON can hold it.

    def read(self, shard: int, progress: Progress) -> Iterator[Chunk]:
        """Give a shard's chunks, and report on the way."""
        done, end, total = sum(self.sizes[:shard]), sum(self.sizes[: shard + 1]), sum(self.sizes)
        for chunk in self.chunks(shard):
            yield chunk
            done = min(end, done + chunk.rows.nbytes)
            if progress:
                progress(done, total)
        if progress:
            progress(end, total)
