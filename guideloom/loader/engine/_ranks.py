"""Which process of how many this is. Every loader asks here."""

import os
import sys
from typing import TypeAlias

from guideloom._core import whole_number
from guideloom.loader.engine._meshes import data_parallel_ranks

RankArguments: TypeAlias = tuple[str, str]  # What a loader calls its arguments for the rank and the world size.

# The variables in which launchers that set no RANK give a process its rank, and the number of processes.
_LAUNCHERS = (
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("MPI", "PMI_RANK", "PMI_SIZE"),
    ("Slurm", "SLURM_PROCID", "SLURM_NTASKS"),
)


def check_ranks(rank: int | None, world_size: int | None) -> tuple[int | None, int | None]:
    """Check a loader's arguments. Nothing is looked up yet."""
    if world_size is not None:
        world_size = whole_number("world_size", world_size, 1)
    if rank is not None:
        rank = whole_number("rank", rank, 0, None if world_size is None else world_size - 1)
    return rank, world_size


def resolve_ranks(
    rank: int | None, world_size: int | None, names: RankArguments = ("rank", "world_size")
) -> tuple[int, int]:
    """Fill in what was not given: from torch.distributed, else from RANK and WORLD_SIZE, else from JAX."""
    if world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found_rank, found_size = _ranks_of_the_job(names)
        if world_size not in (None, found_size):
            raise ValueError(f"world_size is {world_size}, but this job has {found_size} processes. Pass rank too.")
        rank = found_rank if rank is None else rank
        world_size = found_size
    if rank >= world_size:
        raise ValueError(f"rank is {rank}, but the world size is {world_size}. Pass both rank and world_size.")
    return rank, world_size


def _other_launcher() -> tuple[str, str, str] | None:
    """If Slurm or MPI started several processes, return its name and its variables for the rank and the world size."""
    for name, rank_variable, size_variable in _LAUNCHERS:
        rank = os.environ.get(rank_variable, "")
        size = os.environ.get(size_variable, "")
        # A batch script is rank 0 too, and has the SLURM_NTASKS that were reserved, though it runs alone.
        may_be_alone = size_variable == "SLURM_NTASKS" and rank == "0"
        if rank.isdecimal() and size.isdecimal() and int(size) > 1 and not may_be_alone:
            return name, rank_variable, size_variable
    return None


def undivided_flaws(way_out: str) -> tuple[str, ...]:
    """Return the flaw of a loader that does not divide its source, if this job has several processes."""
    processes = _count_processes()
    if processes == 1:
        return ()
    return (
        f"This job has {processes} processes, and the loader cannot tell whether each has a source of its own, or all "
        f"would train on the same samples. {way_out}",
    )


def ranks_wait_for_each_other() -> bool:
    """Say whether this job has collectives, at which a rank with a step too many would wait for ever."""
    return bool(_torch_ranks() or jax_ranks())


def _count_processes() -> int:
    if found := _torch_ranks():
        return found[1]
    size = os.environ.get("WORLD_SIZE")
    if not size and (found := jax_ranks()):
        return found[1]
    if not size and (launcher := _other_launcher()):
        size = os.environ[launcher[2]]
    return int(size) if size and size.isdecimal() else 1


def _torch_ranks(names: RankArguments = ("rank", "world_size")) -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return data_parallel_ranks(distributed, names)


def jax_ranks() -> tuple[int, int] | None:
    """Ask JAX, if it runs on several hosts. Asking before it has started would start it, and take the devices."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is None:
        return None
    jax = sys.modules["jax"]
    is_distributed = hasattr(jax.distributed, "is_initialized") and jax.distributed.is_initialized()
    if not (is_distributed or bridge.backends_are_initialized()) or jax.process_count() == 1:
        return None
    return jax.process_index(), jax.process_count()


def _ranks_of_the_job(names: RankArguments) -> tuple[int, int]:
    if found := _torch_ranks(names):
        return found
    rank, size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank and not size and (found := jax_ranks()):
        return found
    if not rank and not size and (launcher := _other_launcher()):
        name, rank_variable, size_variable = launcher
        raise ValueError(
            f"{name} started {os.environ[size_variable]} processes, but torch.distributed is not initialised and RANK "
            "is not set, so the loader cannot tell whether they share one run. Initialise torch.distributed before "
            f"the loader is used, or pass {names[0]}=int(os.environ['{rank_variable}']) and "
            f"{names[1]}=int(os.environ['{size_variable}']). If each should load everything, pass {names[1]}=1."
        )
    if (rank or "0", size or "1") == ("0", "1"):
        return 0, 1
    if not rank:
        raise ValueError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={size!r}. Lightning's processes are like that until "
            "`fit` makes their group: in place of an early len(loader), use self.trainer.estimated_stepping_batches "
            "in configure_optimizers. Elsewhere, set RANK, initialise torch.distributed before the loader is used, "
            f"or pass {names[0]} and {names[1]}."
        )
    if not (size and rank.isdecimal() and size.isdecimal()):
        raise ValueError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={size!r}. Set both to whole numbers, initialise "
            f"torch.distributed before the loader is used, or pass {names[0]} and {names[1]}."
        )
    return int(rank), int(size)
