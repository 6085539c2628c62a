"""The inputs of `write`, cut into shards, and the calls of the user's function on them."""

import pickle
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from guideloom._core.workers import pickled
from guideloom._ingest.files import NOTHING, Records
from guideloom._io import without_secrets
from guideloom.corpus.jobs import Advance
from guideloom.corpus.make.common import FileSplit, ShardInput
from guideloom.corpus.make.from_function._fingerprint import input_digest
from guideloom.errors import RecordError

_DEFAULT_SHARDS = 32
_MAX_DEFAULT_INPUTS = 8192
_NO_MEMORY = re.compile("OutOfMemory|DefaultCPUAllocator|RESOURCE_EXHAUSTED")  # As CuPy, torch and JAX say it.


class ValueSplit:
    """Consecutive inputs that are not files. Each is pickled at once, since their iterable may reuse an object."""

    file = None

    def __init__(self, first_number: int) -> None:
        self.first_number = first_number  # Inputs count from 1.
        self.pickles: list[bytes] = []
        self.paths: list[str] = []
        self.size = 0
        self._digests = bytearray()

    @property
    def key(self) -> str:
        return f"{self.first_number}:{xxhash.xxh3_128_hexdigest(self._digests)}"

    def append(self, value: Any) -> None:
        try:
            data = pickled(value)
            digest, paths = input_digest(value)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise TypeError(
                f"Input {self.first_number + len(self.pickles):,} cannot be sent to a worker ({error}). Pass what "
                "names it, such as a path or a number, and open it in the function."
            ) from None
        self.pickles.append(data)
        self.paths += paths
        self.size += len(data)
        self._digests += digest


def default_shard_inputs(expected: int) -> Callable[[int], int]:
    """Return the default `max_inputs` of `shards_of_values`, for this many inputs (0 if that is not known).

    Nothing says how much an input will yield, or how long that takes. Up to 32 shards keep a machine busy, and are few
    files. Without a count, each shard takes three times as many inputs as all shards before it.
    """
    if expected:
        # With a power of two, a few more inputs rarely move the cuts.
        power_of_two = 1 << ((expected - 1) // _DEFAULT_SHARDS).bit_length()
        return lambda first: min(_MAX_DEFAULT_INPUTS, power_of_two)
    return lambda first: min(_MAX_DEFAULT_INPUTS, max(1, 3 * (first - 1)))


def shards_of_values(values: Iterable[Any], shard_bytes: int, max_inputs: Callable[[int], int]) -> Iterator[ShardInput]:
    """Cut values into shards. The shard that begins with input number n has at most `max_inputs(n)` inputs."""
    shard_number = 0
    split = ValueSplit(first_number=1)
    for number, value in enumerate(values, 1):
        if split.size >= shard_bytes or len(split.pickles) >= max_inputs(split.first_number):
            yield ShardInput(shard_number, [split])
            shard_number += 1
            split = ValueSplit(first_number=number)
        split.append(value)
    yield ShardInput(shard_number, [split])


def records_of_calls(function: Callable[[Any], Any], split: FileSplit | ValueSplit, advance: Advance) -> Records:
    """Yield each record with its "line": its number within its file or, for any other input, the input's number."""
    if isinstance(split, FileSplit):
        source = split.source
        yield from enumerate(_call(function, source.address if source.url else Path(source.address)), 1)
        advance(split.size)
    else:
        for number, data in enumerate(split.pickles, split.first_number):
            yield from ((number, record) for record in _call(function, pickle.loads(data)))


def _call(function: Callable[[Any], Any], value: Any) -> Iterator[Any]:
    """Yield one input's records. If the function raises by that input's fault, the last item is a `RecordError`."""
    count = 0
    try:
        records = function(value)
        is_collection = _is_collection(records)
        for record in records if is_collection else ():
            count += 1
            yield record
    except Exception as error:
        if _is_machines_fault(error):
            raise
        rest = ", which ends this input" if count else ""
        failure = RecordError(f"the function raised {type(error).__name__} ({without_secrets(str(error))}){rest}")
        failure.add_note(without_secrets("".join(traceback.format_exception(error)).rstrip()))
        yield failure
        return
    if not is_collection:
        raise TypeError(
            f"function must yield its records, or return a list of them, but it returned {type(records).__name__}."
        )
    if not count:
        yield NOTHING


def _is_collection(returned: Any) -> bool:
    """Tell several records from one record, which may be iterable too."""
    is_one_record = isinstance(returned, Mapping | str | bytes) or hasattr(returned, "shape")
    return isinstance(returned, Iterable) and not is_one_record


def _is_machines_fault(error: Exception) -> bool:
    """Say whether another run might not fail. Skipping such an input would lose good data, and by chance."""
    if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
        return True
    is_memory = bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))
    return is_memory or isinstance(error, MemoryError | ImportError | ConnectionError | TimeoutError)
