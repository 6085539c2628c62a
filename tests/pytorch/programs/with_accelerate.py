import os

from accelerate import Accelerator, ParallelismConfig
from common import Watched, example, numbered, own_share, unbroken
from views_support import numbers

from guideloom import StatefulDataLoader

os.environ["ACCELERATE_USE_CPU"] = "true"


def train(resume=None):
    accelerator, backend, seen = Accelerator(), Watched(), []
    assert accelerator.num_processes == 2
    loader = StatefulDataLoader(numbered(backend), local_batch_size=3, shuffle=True, drop_last=False, prefetch=4)
    loader = accelerator.prepare(loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(resume)
    while loader.epoch < 2:
        for batch in loader:
            seen += numbers([batch])
            if not resume:
                accelerator.save_state(f"step-{len(seen)}")
    accelerator.wait_for_everyone()
    return seen, backend.samples


expected = own_share(unbroken(2, 6))
assert train()[0] == expected
for step in range(1, len(expected)):
    assert train(f"step-{step}") == (expected[step:], [sample for batch in expected[step:] for sample in batch])

assert [example("accelerated.py")["loader"].state_dict()["observation_offset"] for _ in range(2)] == [24, 48]

# Tensor-parallel peers need the same batch. Accelerate makes its mesh only on GPUs, so that step is done here.
Accelerator().state.device_mesh = ParallelismConfig(tp_size=2).build_device_mesh("cpu")
assert numbers(StatefulDataLoader(numbered(), local_batch_size=6, shuffle=True, drop_last=False)) == unbroken(1, 6)
