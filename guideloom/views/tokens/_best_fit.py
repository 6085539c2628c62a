"""Best-fit decreasing, worked on counts rather than items. Stored checkpoints depend on every result of this.

Items go in from the longest to the shortest, each into the fullest bin that has room for it. A bin that took an item
and has room for another of that length is the best fit again, and bins with equal room are alike. So a whole range of
bins can be served in one move, and the number of moves follows the capacity far more than the number of items.
"""

from bisect import bisect_left, insort
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, ranges, running_total


def best_fit(lengths: NDArray[Any], capacity: int) -> tuple[Ints, Ints]:
    """Pack items of lengths 1 to `capacity`. Return their numbers bin by bin, and where each bin starts and ends.

    Within a bin the longest item comes first, and bins are in the order of those items' numbers.
    """
    # Up to 16 bits, NumPy's stable sort is a radix sort.
    longest_first = (capacity - lengths).astype(np.min_scalar_type(capacity)).argsort(kind="stable")
    ordered = lengths[longest_first]
    firsts = np.diff(ordered, prepend=0).nonzero()[0]
    moves = _moves(ordered[firsts].tolist(), np.diff(firsts, append=len(ordered)).tolist(), capacity)
    first_bins, num_bins, each = np.array(moves, np.int64).reshape(-1, 3).T

    # A turn is one bin's share of one move: a run of `longest_first`.
    bins, sizes = ranges(first_bins, num_bins), each.repeat(num_bins)
    starts = running_total(sizes)[:-1]
    opening = np.diff(np.maximum.accumulate(bins), prepend=-1) > 0
    leaders = longest_first[starts[opening]][bins]
    turns = leaders.argsort(kind="stable")
    edges = running_total(sizes[turns])[np.append(opening[turns], True)]
    return longest_first[ranges(starts[turns], sizes[turns])], edges


def _moves(lengths: list[int], counts: list[int], capacity: int) -> list[tuple[int, int, int]]:
    """List the moves as (first bin, number of bins, items for each), in the order in which they take items."""
    moves = []
    rooms: list[int] = []  # Sorted: the keys of `waiting`.
    waiting: dict[int, list[tuple[int, int]]] = {}  # Ranges of bins, by the room that they have left.
    opened = 0

    def put_back(room: int, first: int, number: int) -> None:
        if room and number:
            if room not in waiting:
                insort(rooms, room)
            waiting.setdefault(room, []).append((first, number))

    for length, left in zip(lengths, counts, strict=True):
        while left:
            place = bisect_left(rooms, length)
            room = rooms[place] if place < len(rooms) else capacity
            each = min(room // length, left)
            if place == len(rooms):
                first, number = opened, left // each
                opened += number
            else:
                first, available = waiting[room].pop()
                if not waiting[room]:
                    del waiting[room], rooms[place]
                number = min(available, left // each)
                put_back(room, first + number, available - number)
            moves.append((first, number, each))
            put_back(room - each * length, first, number)
            left -= each * number
    return moves
