import pytest
import torch.distributed as dist
from common import example, numbered, unbroken
from torch.distributed.device_mesh import init_device_mesh
from training_support import numbers

from guideloom import StatefulDataLoader


def seen(group, batch_size):
    return numbers(StatefulDataLoader(numbered(), local_batch_size=batch_size, shuffle=True, group=group))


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
