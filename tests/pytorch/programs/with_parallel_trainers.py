"""The meshes of Lightning and Accelerate, and the lines that the manual gives for those two."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from common import example, numbered
from lightning.fabric.strategies.model_parallel import _setup_device_mesh
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh

from guideloom import StatefulDataLoader

os.environ["ACCELERATE_USE_CPU"] = "true"
rank = dist.get_rank()


def share(group):
    return [batch.item() for batch in StatefulDataLoader(range(4), group=group)]


def assert_refused(group, dimension):
    with pytest.raises(ValueError, match=f"'{dimension}'.*need the same batch"):
        share(group)


ran = example("accumulate.py")
whole, rest = divmod(len(ran["loader"]), 4)
assert rest > 0 and ran["updates"] == 2 * (whole + 1)
weights = [None, None]
dist.all_gather_object(weights, ran["model"].module.weight.tolist())
assert weights[0] == weights[1] and ran["model"].module.weight.grad is None

mesh = _setup_device_mesh(1, 2, 2, torch.device("cpu"))
assert_refused(mesh, "tensor_parallel")
assert_refused(mesh["tensor_parallel"], "tensor_parallel")
assert_refused(mesh._flatten("everyone"), "tensor_parallel")
assert share(mesh["data_parallel"]) == [0, 1, 2, 3]

mesh = ParallelismConfig(cp_size=2).build_device_mesh("cpu")
assert_refused(mesh["dp_shard_cp"], "cp")
assert_refused(mesh["dp_cp"], "cp")
mesh = ParallelismConfig(dp_shard_size=2).build_device_mesh("cpu")
assert share(mesh["dp_shard_cp"]) == share(mesh["dp"]) == [rank, rank + 2]  # It has that name, but no cp.

for name in "dp_shard_cp", "TP", "pipeline_parallel", "context", "model":
    assert_refused(init_device_mesh("cpu", (2,), mesh_dim_names=(name,)), name)
for name in "fsdp", "ddp", "data", "dp_replicate", "ep":
    assert share(init_device_mesh("cpu", (2,), mesh_dim_names=(name,))) == [rank, rank + 2]


class Scheduled(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def configure_model(self):
        pass

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        self.expected_steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def steps_under(strategy):
    model = Scheduled()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet)
    trainer.fit(model, StatefulDataLoader(numbered(), local_batch_size=3, drop_last=True))
    assert model.expected_steps == trainer.global_step
    return trainer.global_step


assert steps_under("auto") == 6  # The meshes above are not this trainer's, so each rank has half of the data.
assert steps_under(ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)) == 12
