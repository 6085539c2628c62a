"""Pinning and moving every kind of batch. Without a GPU, the meta device and stand-ins for torch.cuda serve."""

import dataclasses
from collections import UserDict, defaultdict, deque
from contextlib import contextmanager, nullcontext
from types import MappingProxyType
from typing import Any

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from guideloom import StatefulDataLoader  # noqa: E402


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: Any
    name: str = "kept"


class Graph:
    """A batch that looks after its own tensors."""

    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        self.nodes = self.nodes.to(device)

    def pin_memory(self):
        return Graph(self.nodes.pin_memory())


# How to put a tensor into each kind of batch, and how to take it out again.
KINDS = {
    "BatchEncoding": (lambda x: transformers.BatchEncoding({"x": x}), lambda batch: batch.x),
    "ModelOutput": (transformers.modeling_outputs.BaseModelOutput, lambda batch: batch.last_hidden_state),
    "UserDict": (lambda x: UserDict(x=x), lambda batch: batch["x"]),
    "defaultdict": (lambda x: defaultdict(list, x=x), lambda batch: batch["x"]),
    "read-only mapping": (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "dataclass": (Frozen, lambda batch: batch.value),
    "nested": (lambda x: [Frozen(UserDict(x=deque([x])))], lambda batch: batch[0].value["x"][0]),
    "PackedSequence": (lambda x: torch.nn.utils.rnn.pack_sequence([x]), lambda batch: batch.data),
    "sparse": (lambda x: {"x": x.to_sparse()}, lambda batch: batch["x"]),
    "own methods": (Graph, lambda batch: batch.nodes),
}
every_kind = pytest.mark.parametrize(("wrap", "unwrap"), KINDS.values(), ids=KINDS)


def first_batch(wrap, **options):
    loader = StatefulDataLoader(range(1, 7), lambda samples: wrap(torch.tensor(samples)), local_batch_size=2, **options)
    batch = next(iter(loader))
    assert type(batch) is type(wrap(torch.ones(2)))
    return batch


@pytest.fixture
def cuda(monkeypatch):
    """Pretend that there are four GPUs, and that pinning a tensor multiplies it by 10, so that it shows."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor * 10)


@every_kind
def test_every_kind_of_batch_is_moved(wrap, unwrap):
    assert unwrap(first_batch(wrap, device="meta")).is_meta


@every_kind
def test_every_kind_of_batch_is_pinned(cuda, wrap, unwrap):
    assert unwrap(first_batch(wrap, device="cpu", pin_memory=True)).to_dense().tolist() == [10, 20]


def test_the_batch_sizes_of_a_packed_sequence_stay_as_they_are(cuda):
    batch = first_batch(KINDS["PackedSequence"][0], device="meta", pin_memory=True)
    assert batch.batch_sizes.tolist() == [1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_kind
def test_every_kind_of_batch_reaches_a_gpu(wrap, unwrap):
    tensor = unwrap(first_batch(wrap, pin_memory=True))
    assert tensor.is_cuda and tensor.to_dense().tolist() == [1, 2]


class Stream:
    """Stands in for CUDA's streams, and notes whether work goes to the side one."""

    on_side = False

    def __enter__(self):
        self.on_side = True

    def __exit__(self, *_):
        self.on_side = False

    def record_event(self):
        pass

    def wait_event(self, event):
        pass


@pytest.fixture
def copies(cuda, monkeypatch):
    """Leave tensors on the CPU. Return the ids of those that were copied on each stream, and of those recorded."""
    stream, seen = Stream(), {"side": set(), "main": set(), "recorded": set()}
    kept = []

    def to(tensor, *_, **__):
        kept.append(tensor.clone())
        seen["side" if stream.on_side else "main"].add(id(kept[-1]))
        return kept[-1]

    for name in "Stream", "stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, lambda _: stream)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, _: seen["recorded"].add(id(tensor)))
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_only_memory_that_can_be_recorded_is_copied_on_the_side_stream(copies, kind):
    wrap, unwrap = KINDS[kind]
    ready = [wrap(torch.ones(2))]
    tensor = unwrap(next(iter(StatefulDataLoader(range(1), lambda _: ready[0]))))
    expected = {"main"} if kind in ("sparse", "own methods") else {"side", "recorded"}
    assert {name for name, ids in copies.items() if id(tensor) in ids} == expected


@pytest.fixture
def calls(copies, monkeypatch):
    """Note the devices that are entered, those that streams are made for, and the entering of a stream."""
    noted, stream = [], torch.cuda.stream(None)

    @contextmanager
    def enter(device):
        noted.append(f"enter {device}")
        yield
        noted.append("leave")

    monkeypatch.setattr(torch.cuda, "device", enter)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: noted.append(f"new stream on {device}") or stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: noted.append("copy") or stream)
    return noted


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("local_rank", "current", "visible", "device", "expected"),
    [
        (2, 0, 4, None, 2),
        (2, 0, 4, "cuda", 2),
        (0, 0, 4, None, 0),
        (1, 3, 4, None, 3),
        (2, 0, 1, None, 0),
        (2, 0, 4, "cuda:0", 0),
    ],
)
def test_a_rank_takes_its_own_gpu_until_one_is_chosen(
    calls, monkeypatch, local_rank, current, visible, device, expected
):
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert next(iter(StatefulDataLoader(range(1), device=device))).tolist() == [0]
    assert calls[-3:] == [f"enter cuda:{expected}", "copy", "leave"]


def test_all_passes_and_loaders_share_one_stream_for_a_device(calls):
    for loader in StatefulDataLoader(range(1), device="cuda:7"), StatefulDataLoader(range(1), device="cuda:7"):
        list(loader)
        list(loader)
    assert (calls.count("new stream on cuda:7"), calls.count("copy")) == (1, 4)


@pytest.mark.parametrize(("workers", "threads"), [(0, 2), (2, 1)])
def test_a_worker_pins_on_one_thread_and_the_caller_keeps_all(cuda, monkeypatch, workers, threads):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: torch.tensor(torch.get_num_threads()))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        seen = {
            int(batch) for batch in StatefulDataLoader(range(9), pin_memory=True, device="cpu", num_workers=workers)
        }
        assert (seen, torch.get_num_threads()) == ({threads}, 2)
    finally:
        torch.set_num_threads(before)
