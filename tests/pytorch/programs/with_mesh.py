from unittest import mock

import pytest
import torch.distributed as dist
from common import example, numbered, unbroken
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources, init_device_mesh
from views_support import numbers

from guideloom import BatchLoader, StatefulDataLoader


def seen(group, batch_size):
    return numbers(StatefulDataLoader(numbered(), local_batch_size=batch_size, shuffle=True, group=group))


def forget(mesh):
    for name in mesh.mesh_dim_names:
        if mesh[name].size() < 4:
            dist.destroy_process_group(mesh.get_group(name))


def found():
    return next(iter(BatchLoader(range(8), local_batch_size=2))).tolist()


# Meshes that a loader is not given. Nothing says that the model which it feeds is the one on that mesh.
for names in ("dp", "tp"), ("data_parallel", "tensor_parallel"):
    for shape in (2, 2), (1, 4):
        own = init_device_mesh("cpu", shape, mesh_dim_names=names)
        with pytest.raises(ValueError, match="share one copy of the model.*group="):
            found()
        forget(own)
sharded = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
assert found() == [dist.get_rank(), dist.get_rank() + 4]
forget(sharded)

ran, rank, expected = example("mesh.py"), dist.get_rank(), unbroken(1, 8, drop_last=True)
mesh, first = ran["mesh"], [None] * 4
dist.all_gather_object(first, next(iter(ran["loader"]))["input_ids"].tolist())
assert first[0] == first[1] != first[2] == first[3]

assert seen(mesh["dp"], 4) == seen(mesh.get_group("dp"), 4) == [batch[rank // 2 :: 2] for batch in expected]
hybrid = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("replicate", "shard", "tp"))
assert seen(hybrid["replicate", "shard"], 2) == [batch[rank::4] for batch in expected]
with pytest.raises(ValueError, match="data-parallel"):
    seen(mesh, 2)
with pytest.raises(ValueError, match="not both"):
    StatefulDataLoader(range(8), group=mesh["dp"], rank=0)
with pytest.raises(TypeError, match="ProcessGroup"):
    seen("dp", 2)

# Before torch 2.10, a mesh could not give its root.
with mock.patch.object(_mesh_resources, "get_root_mesh", DeviceMesh._get_root_mesh):
    data_parallel = mesh["dp"]
    del DeviceMesh._get_root_mesh
    assert seen(data_parallel, 4) == [batch[rank // 2 :: 2] for batch in expected]
