"""The inputs of `write`, cut into shards, and the calls of the user's function on them."""

import pickle
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from guideloom._core import pickled
from guideloom._ingest.files import NOTHING, Records
from guideloom._io import without_secrets
from guideloom.corpus.make._fingerprint import input_digest
from guideloom.corpus.make._splits import FileSplit, ShardInput
from guideloom.errors import RecordError

_SHARDS, _MOST_INPUTS = 32, 8192
_NO_MEMORY = re.compile("OutOfMemory|DefaultCPUAllocator|RESOURCE_EXHAUSTED")  # As CuPy, torch and JAX say it.


class ValueSplit(NamedTuple):
    """Inputs that are not files. They are pickled at once, since their iterable may reuse an object."""

    pickles: list[bytes]
    size: int
    first: int
    key: str
    paths: list[str]  # The files that the key covers.
    file: None = None


def default_shard_inputs(expected: int) -> Callable[[int], int]:
    """Return how many inputs go into the shard that begins with input number n, of this many (0 if that is not known).

    Nothing says how much an input will yield, or how long that takes. Up to 32 shards keep a machine busy, and are few
    files. Without a count, each shard takes three times as many inputs as all shards before it.
    """
    if expected:
        power_of_two = 1 << ((expected - 1) // _SHARDS).bit_length()  # So that a few more inputs rarely move the cuts.
        return lambda first: min(_MOST_INPUTS, power_of_two)
    return lambda first: min(_MOST_INPUTS, max(1, 3 * (first - 1)))


def shards_of_values(
    values: Iterable[Any], shard_bytes: int, shard_inputs: Callable[[int], int]
) -> Iterator[ShardInput]:
    """Cut values into shards. `shard_inputs(n)` is the most in the shard that begins with input number n."""
    pickles, paths = list[bytes](), list[str]()
    number, first, size, key = 0, 1, 0, xxhash.xxh3_128()

    def shard() -> ShardInput:
        return ShardInput(number, [ValueSplit(pickles, size, first, f"{first}:{key.hexdigest()}", paths)])

    for place, value in enumerate(values, 1):
        if size >= shard_bytes or len(pickles) >= shard_inputs(first):
            yield shard()
            pickles, paths, number, first, size, key = [], [], number + 1, place, 0, xxhash.xxh3_128()
        try:
            pickles.append(pickled(value))
            digest, named = input_digest(value)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise TypeError(
                f"Input {place:,} cannot be sent to a worker ({error}). Pass what names it, such as a path or a "
                "number, and open it in the function."
            ) from None
        key.update(digest)
        paths += named
        size += len(pickles[-1])
    yield shard()


def input_paths(shard: ShardInput) -> Iterator[str]:
    """Yield the files whose versions are part of a shard's key."""
    splits: Iterable[Any] = shard.splits
    for split in splits:
        yield from [split.source.address] if isinstance(split, FileSplit) else split.paths


def records_of_calls(
    function: Callable[[Any], Any], split: FileSplit | ValueSplit, advance: Callable[[int], None]
) -> Records:
    """The line of a record is its number within its file or, for any other input, that input's number."""
    if isinstance(split, FileSplit):
        source = split.source
        yield from enumerate(_call(function, source.address if source.url else Path(source.address)), 1)
        advance(split.size)
    else:
        for number, data in enumerate(split.pickles, split.first):
            yield from ((number, record) for record in _call(function, pickle.loads(data)))


def _call(function: Callable[[Any], Any], value: Any) -> Iterator[Any]:
    """Yield one input's records, and in the end the function's failure, if that is the input's fault."""
    count = 0
    try:
        records = function(value)
        is_several = isinstance(records, Iterable) and not isinstance(records, Mapping | str | bytes)
        if is_several := is_several and not hasattr(records, "shape"):
            for record in records:
                count += 1
                yield record
    except Exception as error:
        if _is_of_the_machine(error):
            raise
        rest = ", which ends this input" if count else ""
        failure = RecordError(f"the function raised {type(error).__name__} ({without_secrets(str(error))}){rest}")
        failure.add_note(without_secrets("".join(traceback.format_exception(error)).rstrip()))
        yield failure
        return
    if not is_several:
        raise TypeError(
            f"function must yield its records, or return a list of them, but it returned {type(records).__name__}."
        )
    if not count:
        yield NOTHING


def _is_of_the_machine(error: Exception) -> bool:
    """Say whether another run might not fail. Skipping such an input would lose good data, and by chance."""
    if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
        return True
    is_memory = bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))
    return is_memory or isinstance(error, MemoryError | ImportError | ConnectionError | TimeoutError)
