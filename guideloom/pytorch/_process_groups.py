"""Ranks from a process group or a device mesh."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources

from guideloom.loader.engine import is_model_parallel


def ranks_in(group: Any) -> tuple[int, int]:
    """Return this process's rank among the processes that must see different data, and their number."""
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if not isinstance(group, DeviceMesh):
        raise TypeError(f"group must be a ProcessGroup or a DeviceMesh that this process is part of, not {group!r}.")
    coordinate = group.get_coordinate()
    if coordinate is None:
        raise ValueError(f"This process is not part of {group!r}.")
    if shared := _model_parallel_dimensions(group):
        raise ValueError(
            f"group has the dimensions {shared}, along which processes need the same batch. Pass only the "
            "data-parallel ones, such as mesh['dp'], or mesh['data_parallel'] under Lightning."
        )
    rank = 0
    for place, size in zip(coordinate, group.shape, strict=True):
        rank = rank * size + place
    return rank, group.size()


def _model_parallel_dimensions(mesh: DeviceMesh) -> list[str]:
    """Name the mesh's own model-parallel dimensions, and any that were flattened into it under any name."""
    # The method came with torch 2.10.
    root = mesh._get_root_mesh() if hasattr(mesh, "_get_root_mesh") else _mesh_resources.get_root_mesh(mesh)
    names = set(mesh.mesh_dim_names or ())
    root_names = root.mesh_dim_names or ()
    if {"dp_replicate", "dp_shard"}.intersection(root_names):
        names -= {"dp_shard_cp", "dp_cp"}  # Accelerate flattens into these even without a cp, so let the root decide.
    coordinates = torch.isin(root.mesh, mesh.mesh).nonzero()
    names.update(name for axis, name in enumerate(root_names) if len(coordinates[:, axis].unique()) > 1)
    return sorted(filter(is_model_parallel, names))
