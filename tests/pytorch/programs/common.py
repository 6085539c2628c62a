"""What the programs in this folder share. Each runs under torchrun, and asserts on every rank."""

import os
import runpy
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist
from views_support import numbers

from guideloom import BatchLoader, CausalLMDataset, MmapIO, open_storage

dist.init_process_group(
    "gloo", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
)


class Watched(MmapIO):
    """Notes which samples of a `numbered_view` were read."""

    def __init__(self):
        self.samples = []

    def read(self, paths, starts, sizes):
        self.samples += [start // 4 for start in starts]
        return super().read(paths, starts, sizes)


def numbered(backend=None):
    storage = open_storage("numbered", read_interface=backend, check=backend is None)  # Checks read whole blocks.
    return CausalLMDataset(storage, 2, shift_labels=False)


def unbroken(epochs, global_batch, **options):
    """Return the global batches of a run on one process."""
    options = {"shuffle": True, "drop_last": False, "world_size": 1, **options}
    loader = BatchLoader(numbered(), local_batch_size=global_batch, **options)
    return [batch for _ in range(epochs) for batch in numbers(loader)]


def own_share(global_batches):
    return [batch[dist.get_rank() :: dist.get_world_size()] for batch in global_batches]


@contextmanager
def in_this_group():
    """Keep an example from making a process group of its own, which would listen on every interface."""
    with mock.patch.object(dist, "init_process_group"), mock.patch.object(dist, "destroy_process_group"):
        yield


def example(name):
    """Run an example from the manual, and return its variables."""
    with in_this_group():
        variables = runpy.run_path(name, run_name="__main__")
    dist.barrier()
    return variables
