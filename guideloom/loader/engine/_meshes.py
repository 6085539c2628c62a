"""Finding the data-parallel ranks of a torch job in which several processes may share one copy of the model."""

import math
import re
import sys
from typing import Any

from guideloom.loader.engine._frameworks import lightnings_ranks

# Words in the names of mesh dimensions along which processes share one copy of the model, and so need one batch.
_MODEL_PARALLEL = frozenset({"tp", "cp", "sp", "pp", "mp", "etp", "tensor", "context", "sequence", "pipeline", "model"})
_DATA_PARALLEL = frozenset({"dp", "data_parallel"})


def is_model_parallel(dimension: str) -> bool:
    """Say whether the processes along a mesh dimension of this name need the same batch."""
    return bool(_MODEL_PARALLEL.intersection(re.findall("[a-z]+", dimension.lower())))


def data_parallel_ranks(distributed: Any, names: tuple[str, str]) -> tuple[int, int]:
    """Return this process's rank among the processes that must see different data, and their number."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    if mesh := _accelerates_mesh():
        # Accelerate's own loaders give one batch to these peers, whose ranks follow each other.
        sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
        peers = math.prod(sizes.get(name, 1) for name in ("tp", "cp"))
        return rank // peers, size // peers
    if not _has_a_model_parallel_mesh(distributed):
        return rank, size
    if ranks := lightnings_ranks():
        return ranks
    raise ValueError(
        "This job has a device mesh in which several processes share one copy of the model, and so need the same "
        f"batch. Pass the data-parallel {names[0]} and {names[1]}, or give StatefulDataLoader group=mesh['dp']."
    )


def _has_a_model_parallel_mesh(distributed: Any) -> bool:
    groups = _mesh_groups(distributed)
    if any(is_model_parallel(name) and group.size() > 1 for name, group in groups.items()):
        return True
    # A dimension that spans the whole job has no group of its own. It shows by leaving the data a size of 1.
    has_data_dimension = not _DATA_PARALLEL.isdisjoint(groups)
    return has_data_dimension and distributed.get_world_size() > 1 and all(each.size() == 1 for each in groups.values())


def _accelerates_mesh() -> Any:
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    return state.get("ds_device_mesh") or state.get("device_mesh")


def _mesh_groups(distributed: Any) -> dict[str, Any]:
    """Return the process groups that device meshes have made, by dimension. Torch keeps no list of the meshes."""
    groups = {group.group_desc: group for group in distributed.distributed_c10d._world.pg_map}
    groups.pop("mesh_default", None)  # That group is the whole job.
    return {name.removeprefix("mesh_"): group for name, group in groups.items() if name.startswith("mesh_")}
