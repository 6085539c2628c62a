"""Every long job draws a bar when somebody is watching. tests/_core/test_progress.py shows the bar itself."""

from contextlib import contextmanager
from functools import partial

import pytest

import guideloom as gl


@pytest.fixture
def bars(monkeypatch):
    """Record the label and the reports of each bar that would be drawn on a terminal."""
    drawn = []

    @contextmanager
    def drawn_bar(screen, label, *, in_bytes):
        reports = []
        drawn.append((label, reports))
        yield lambda done, total: reports.append((done, total))

    monkeypatch.setattr("guideloom._core._progress._on_terminal", lambda: True)
    monkeypatch.setattr("guideloom._core._progress_bar.TerminalLine", object)
    monkeypatch.setattr("guideloom._core._progress_bar.drawn_bar", drawn_bar)
    return drawn


def numbered(number):
    yield {"number": number}


JOBS = {
    "build": lambda data, out: partial(gl.corpus.build, "texts.txt", out, workers=1),
    "write": lambda data, out: partial(gl.corpus.write, [1, 2], out, numbered, workers=1),
    "convert": lambda data, out: partial(gl.convert, "data", out, to="megatron"),
    "dedup": lambda data, out: partial(gl.corpus.dedup, data, column=out, workers=1),
    "overlap": lambda data, out: partial(gl.corpus.overlap, data, "texts.txt", column=out, workers=1),
    "verify": lambda data, out: partial(gl.verify, "data"),
    "upgrade": lambda data, out: partial(gl.upgrade, "data"),
    "merge": lambda data, out: partial(gl.merge, ["data"], out),
    "copy": lambda data, out: partial(data.take([0]).save, out, copy=True),
    "join": lambda data, out: partial(data.join_columns, {"record": [0], out: [1]}, on="record"),
    "find": lambda data, out: partial(data.find, "weft"),
    "find in a view": lambda data, out: partial(gl.DocumentDataset(data).find, "weft"),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_job_draws_one_bar_unless_it_is_told_otherwise(tmp_path, monkeypatch, bars, job):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("The reed beats the weft home.")
    gl.corpus.build("texts.txt", "data", workers=1, progress=False)
    data = gl.open_storage("data")

    calls = []
    job(data, "hidden")(progress=False)
    job(data, "called")(progress=lambda done, total: calls.append((done, total)))
    assert bars == []
    job(data, "drawn")()
    ((label, reports),) = bars
    assert label and reports[-1] == calls[-1] and calls[-1][0] > 0
