import io
import json
from collections import namedtuple

import numpy as np
import psutil
import pytest
import torch
from support import counting_storage, token_storage, torchrun

from guideloom import BatchLoader, CausalLMDataset, StatefulDataLoader, StreamDataset, StreamNumpyFormat, StreamStorage

Pair = namedtuple("Pair", ["inputs", "names"])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.filterwarnings("error")
def test_tensors_are_ready_for_an_embedding(tmp_path):
    kinds = {"u2": torch.int64, "i2": torch.int64, "u4": torch.int64, "i4": torch.int64}
    kinds |= {"u1": torch.uint8, "?": torch.bool, "f2": torch.float16, "i8": torch.int64}
    storage = StreamStorage(tmp_path, StreamNumpyFormat([(kind, kind) for kind in kinds]))
    with storage.sync_writer() as writer:
        writer.append(0, {**dict.fromkeys(kinds, (0, 1, 1, 0)), "u4": [2**32 - 1] * 4})
    options = {"sequence_length": 2, "local_batch_size": 2, "device": "cpu", "pin_memory": True}
    (batch,) = StatefulDataLoader.from_storage(storage, **options)
    assert {name: tensor.dtype for name, tensor in batch.items()} == kinds
    assert all(tensor.is_contiguous() for tensor in batch.values())
    assert (batch["u4"].min(), batch["u1"].tolist()) == (2**32 - 1, [[0, 1], [1, 0]])


def test_ragged_samples_and_collated_batches_are_left_as_they_are(tmp_path):
    storage = token_storage(tmp_path, [[[1], [2, 3]]])
    (ragged,) = StatefulDataLoader.from_storage(storage, local_batch_size=2)
    assert [sample["tokens"].tolist() for sample in ragged] == [[1], [2, 3]]
    collated = StatefulDataLoader.from_storage(storage, lambda _: torch.ones(1, dtype=torch.int32))
    assert next(iter(collated)).dtype == torch.int32


def test_tensors_anywhere_in_a_batch_are_moved():
    def collate(samples):
        return {"pair": Pair([torch.tensor(samples)], ["a"]), "count": len(samples)}

    batch = next(iter(StatefulDataLoader(range(4), collate, device="meta")))
    assert (batch["pair"].inputs[0].device.type, batch["pair"].names, batch["count"]) == ("meta", ["a"], 1)


def test_the_state_passes_through_torch_save_and_into_either_loader():
    loader, file = StatefulDataLoader(range(9), shuffle=True, shuffle_seed=np.int64(3)), io.BytesIO()
    next(batches := iter(loader))
    torch.save(loader.state_dict(), file)
    resumed = BatchLoader(range(9), shuffle=True, shuffle_seed=3)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [batch.item() for batch in resumed] == [batch.item() for batch in batches]


@pytest.mark.slow
def test_tensors_from_worker_processes_hold_no_descriptors():
    before = psutil.Process().num_fds()
    kept = list(StatefulDataLoader(range(300), torch.tensor, num_workers=2, parallel_method="process", device="cpu"))
    assert torch.cat(kept).tolist() == list(range(300))
    assert psutil.Process().num_fds() <= before


UNDER_TORCHRUN = """
import json, os, sys
import psutil, torch, torch.distributed as dist
from guideloom import StatefulDataLoader, open_storage

loader = StatefulDataLoader.from_storage(
    open_storage(sys.argv[1]), sequence_length=1, local_batch_size=4, shuffle=True, device="cpu", num_workers=2
)
rank, world_size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=world_size)
agent = psutil.Process().parent()
sockets = agent.net_connections() + psutil.Process().net_connections()
assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} <= {"127.0.0.1", "::1"}
steps = []
for batch in loader:
    gathered = [torch.empty_like(batch["tokens"]) for _ in range(2)]
    dist.all_gather(gathered, batch["tokens"])
    steps.append(torch.cat(gathered, dim=1).flatten().tolist())
if dist.get_rank() == 0:
    print(json.dumps(steps))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_under_torchrun_ranks_are_disjoint_and_in_step(tmp_path):
    storage = counting_storage(tmp_path / "data", [50, 30, 20, 1])
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    result = torchrun(2, tmp_path / "script.py", tmp_path / "data", timeout=600)
    alone = BatchLoader.from_storage(storage, sequence_length=1, local_batch_size=8, shuffle=True)
    assert json.loads(result.stdout.splitlines()[-1]) == [batch["tokens"].ravel().tolist() for batch in alone]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_cuda_without_it_says_so():
    with pytest.raises(ValueError, match="no CUDA device"):
        list(StatefulDataLoader(range(3), device="cuda"))


@needs_cuda
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("prefetch", [0, 8])
def test_batches_on_cuda_are_right_while_the_gpu_is_busy(tmp_path, pin_memory, prefetch):
    storage, work = counting_storage(tmp_path, [60_000]), torch.ones(2048, 2048, device="cuda")
    options = {"sequence_length": 100, "local_batch_size": 4, "pin_memory": pin_memory, "prefetch": prefetch}
    loader, copies = StatefulDataLoader.from_storage(storage, **options), []
    for step, batch in enumerate(loader, 1):
        work = work @ work / 2048
        copies.append(batch["tokens"].clone())
        assert loader.state_dict()["observation_offset"] == 4 * step % 600
    assert torch.equal(torch.cat(copies).flatten(), torch.arange(60_000, device="cuda"))


@needs_cuda
def test_pinned_batches_can_stay_on_the_host():
    assert next(iter(StatefulDataLoader(range(3), device="cpu", pin_memory=True))).is_pinned()


@pytest.mark.parametrize("masked", [False, True])
def test_threads_give_the_same_tensors(tmp_path, masked):
    storage = counting_storage(tmp_path, [700, 501])
    view = (
        CausalLMDataset(storage, 5, shift_labels=True, document_masking=True) if masked else StreamDataset(storage, 5)
    )
    options = {"local_batch_size": 7, "shuffle": True, "drop_last": False, "device": "cpu"}
    threaded, inline = (list(StatefulDataLoader(view, num_workers=workers, **options)) for workers in (2, 0))
    torch.testing.assert_close(threaded, inline, rtol=0, atol=0)
    assert all(tensor.is_contiguous() for batch in threaded for tensor in batch.values())
