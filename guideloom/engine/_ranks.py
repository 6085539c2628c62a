"""Which process of how many this is."""

import os
import sys

from guideloom._support import whole_number


def check_ranks(rank: int | None, world_size: int | None) -> tuple[int | None, int | None]:
    if world_size is not None:
        world_size = whole_number("world_size", world_size, 1)
    if rank is not None:
        rank = whole_number("rank", rank, 0, None if world_size is None else world_size - 1)
    return rank, world_size


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what was not given: from torch.distributed if it is initialised, else from RANK and WORLD_SIZE."""
    if world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found_rank, found_size = _surroundings()
        if world_size not in (None, found_size):
            raise ValueError(f"world_size is {world_size}, but this job has {found_size} processes. Pass rank too.")
        rank, world_size = found_rank if rank is None else rank, found_size
    if rank >= world_size:
        raise ValueError(f"rank is {rank}, but the world size is {world_size}. Pass both rank and world_size.")
    return rank, world_size


def _surroundings() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if (rank or "0", size or "1") == ("0", "1"):
        return 0, 1
    if not (rank and size and rank.isdecimal() and size.isdecimal()):
        raise ValueError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={size!r}. Set both to whole numbers, initialise "
            "torch.distributed before the loader is used, or pass rank and world_size."
        )
    return int(rank), int(size)
