import json

import pytest

from guideloom import BatchLoader
from guideloom.loader import _stats


def test_waiting_is_told_apart_from_working(monkeypatch):
    now = 0

    def spend(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr(_stats, "perf_counter", lambda: now)
    loader = BatchLoader(range(12), lambda samples: spend(2), local_batch_size=4)
    assert not any(loader.stats().values())
    for _ in range(2):
        for _ in loader:
            spend(3)
        spend(1000)
    # The work on an epoch's last batch is not followed by a request, so it lies between two loops.
    expected = {"batches": 6, "samples": 24, "seconds": 24, "wait_seconds": 12}
    assert json.loads(json.dumps(loader.stats(reset=True))) == {**expected, "samples_per_second": 1, "wait_share": 0.5}
    assert not any(loader.stats().values())


@pytest.mark.parametrize(("rank", "samples"), [(0, 5), (1, 4)])
def test_only_delivered_samples_count(rank, samples):
    loader = BatchLoader(range(9), local_batch_size=2, drop_last=False, rank=rank, world_size=2, prefetch=3)
    next(iter(loader))
    assert loader.stats(reset=True)["samples"] == 2
    list(loader)
    assert (loader.stats()["batches"], loader.stats()["samples"]) == (3, samples)
