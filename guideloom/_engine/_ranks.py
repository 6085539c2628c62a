"""Which process of how many this is."""

import os
import sys
import warnings

from guideloom._util import whole_number

# The variables in which launchers that set no RANK give a process its rank, and the number of processes.
_LAUNCHERS = (
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("MPI", "PMI_RANK", "PMI_SIZE"),
    ("Slurm", "SLURM_PROCID", "SLURM_NTASKS"),
)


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


def _other_launcher() -> tuple[str, str, str] | None:
    """If Slurm or MPI started several processes, return its name and its variables for the rank and the world size."""
    for name, rank_variable, size_variable in _LAUNCHERS:
        rank, size = os.environ.get(rank_variable, ""), os.environ.get(size_variable, "")
        # A batch script is rank 0 too, and has the SLURM_NTASKS that were reserved, though it runs alone.
        may_be_alone = size_variable == "SLURM_NTASKS" and rank == "0"
        if rank.isdecimal() and size.isdecimal() and int(size) > 1 and not may_be_alone:
            return name, rank_variable, size_variable
    return None


def count_processes() -> int:
    """Count this job's processes, whatever started them."""
    if found := _torch_ranks():
        return found[1]
    launcher = _other_launcher()
    size = os.environ.get("WORLD_SIZE") or (os.environ[launcher[2]] if launcher else "")
    return int(size) if size.isdecimal() else 1


def _torch_ranks() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def _surroundings() -> tuple[int, int]:
    if found := _torch_ranks():
        return found
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank and not size and (launcher := _other_launcher()):
        name, rank_variable, size_variable = launcher
        warnings.warn(
            f"{name} started {os.environ[size_variable]} processes, but torch.distributed is not initialised and RANK "
            "is not set, so each of them loads all the data as rank 0 of 1. Initialise torch.distributed before the "
            f"loader is used, or pass rank=int(os.environ['{rank_variable}']) and "
            f"world_size=int(os.environ['{size_variable}']). If each should load everything, pass world_size=1.",
            stacklevel=1,
        )
    if (rank or "0", size or "1") == ("0", "1"):
        return 0, 1
    if not rank:
        raise ValueError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={size!r}. Lightning's processes are like that until "
            "`fit` makes their group: in place of an early len(loader), use self.trainer.estimated_stepping_batches "
            "in configure_optimizers. Elsewhere, set RANK, initialise torch.distributed before the loader is used, "
            "or pass rank and world_size."
        )
    if not (size and rank.isdecimal() and size.isdecimal()):
        raise ValueError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={size!r}. Set both to whole numbers, initialise "
            "torch.distributed before the loader is used, or pass rank and world_size."
        )
    return int(rank), int(size)
