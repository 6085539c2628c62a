"""`bench` from Python. The tests of the command try every backend."""

import pytest
from support import counting_storage

import guideloom as gl


@pytest.mark.slow
def test_for_a_view_only_the_workers_vary(tmp_path):
    view = gl.StreamDataset(counting_storage(tmp_path, [400]), 8)
    calls = []
    trials = gl.bench(view, batch_size=4, seconds=0, progress=lambda *call: calls.append(call))
    rates = [trial.samples_per_second for trial in trials]
    assert rates == sorted(rates, reverse=True) and min(rates) > 0
    assert {trial.backend for trial in trials} == {"default"}
    assert sorted(trial.options.get("num_workers", 0) for trial in trials) == [0, 0, 2, 2, 8]
    assert calls == [(done, 15) for done in range(1, 16)]


def test_mistakes(tmp_path):
    view = gl.StreamDataset(counting_storage(tmp_path, [400]), 8)
    with pytest.raises(TypeError, match="open_storage"):
        gl.bench(tmp_path)
    with pytest.raises(ValueError, match="for a storage"):
        gl.bench(view, sequence_length=8)
    with pytest.raises(ValueError, match="batch_size"):
        gl.bench(view, batch_size=0)
    with pytest.raises(ValueError, match="seconds must"):
        gl.bench(view, seconds=float("nan"))
