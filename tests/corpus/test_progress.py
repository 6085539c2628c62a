"""Every job shows its progress from Python."""

import multiprocessing
import os
import pty
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stderr

import pytest
from corpus_support import jsonl, prose

import guideloom as gl


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "classes/cat/a.txt", ["a cat"])
    return jsonl(tmp_path / "texts.jsonl", prose(50))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"progress": False}], ids=["default", "off"])
def test_a_terminal_gets_a_bar_for_each_job_unless_that_is_turned_off(inputs, monkeypatch, options):
    """A real bar would not appear for jobs this short."""
    pytest.importorskip("duckdb")
    bars = {}

    def drawn_bar(screen, label, *, in_bytes):
        return nullcontext(lambda done, total: bars.update({label: (done, total)}))

    monkeypatch.setattr("guideloom._core._progress_bar.drawn_bar", drawn_bar)
    reading_end, terminal = pty.openpty()
    with open(reading_end), open(terminal, "w") as stderr, redirect_stderr(stderr):
        monkeypatch.setenv("TERM", "xterm")
        gl.corpus.build(inputs, "built", shard_bytes=2000, workers=2, **options)
        gl.corpus.write([inputs], "written", _one_record, **options)
        gl.convert("classes", "converted", layout="folders", keep=(), **options)
        gl.corpus.dedup("built", workers=2, **options)
        gl.corpus.overlap("built", inputs, column="seen", short="skip", workers=2, **options)
    assert list(bars) == ([] if options else ["Building", "Writing", "Converting", "Finding copies", "Searching"])
    assert all(done == total > 0 for done, total in bars.values())


def test_nothing_is_drawn_without_a_terminal(inputs, capfd):
    gl.corpus.build(inputs, "built", workers=1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("where", ["here", "in processes", "on an executor"])
def test_only_the_caller_reports_and_an_array_task_counts_its_own_bytes(inputs, where):
    def report(done, total):
        with open("calls", "a") as log:
            print(os.getpid(), done, total, file=log)

    totals = []
    for task in range(2):
        with ThreadPoolExecutor(2) as pool:
            options = {"here": {"workers": 1}, "in processes": {"workers": 2}, "on an executor": {"executor": pool}}
            gl.corpus.build(inputs, "built", shard_bytes=1000, task=task, tasks=2, progress=report, **options[where])
        with open("calls") as log:
            processes, done, total = zip(*(map(int, line.split()) for line in log), strict=True)
        os.remove("calls")
        assert set(processes) == {os.getpid()}
        assert list(done) == sorted(done) and done[0] == 0 and {done[-1]} == set(total)
        totals.append(total[0])
    assert sum(totals) == inputs.stat().st_size


def test_no_thread_is_started_before_the_workers_are_forked(inputs, monkeypatch):
    def start(process, real=multiprocessing.process.BaseProcess.start):
        new_threads.append(set(threading.enumerate()) - before)
        real(process)

    before, new_threads = set(threading.enumerate()), []
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", start)
    gl.corpus.write(range(4), "written", _one_record, workers=2, progress=lambda done, total: None)
    assert new_threads == [set(), set()]


def _one_record(given):
    return [{"input": str(given)}]
