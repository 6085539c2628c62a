"""Ranks from a process group or a device mesh."""

from typing import Any

import torch.distributed as dist

_MODEL_PARALLEL = frozenset({"tp", "cp", "sp", "pp"})  # The names that torchtitan and Accelerate use.


def ranks_in(group: Any) -> tuple[int, int]:
    """Return this process's rank among those that must see different data, and their number."""
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if not isinstance(group, dist.device_mesh.DeviceMesh):
        raise TypeError(f"group must be a ProcessGroup or a DeviceMesh that this process is part of, not {group!r}.")
    if shared := sorted(_MODEL_PARALLEL.intersection(group.mesh_dim_names or ())):
        raise ValueError(
            f"group has the dimensions {shared}, along which processes need the same batch. Pass only the "
            "data-parallel ones, such as mesh['dp']."
        )
    coordinate = group.get_coordinate()
    if coordinate is None:
        raise ValueError(f"This process is not part of {group!r}.")
    rank = 0
    for place, size in zip(coordinate, group.shape, strict=True):
        rank = rank * size + place
    return rank, group.size()
