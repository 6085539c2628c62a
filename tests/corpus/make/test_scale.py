"""A build's work follows its input and the CPUs that it may use."""

import cProfile
import multiprocessing
import pstats

from corpus_support import jsonl

from guideloom.corpus import build


def test_the_work_for_each_file_does_not_grow_with_their_number(tmp_path):
    def calls(count):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            (folder / f"{number}.txt").write_text("warp")
        profile = cProfile.Profile()
        assert profile.runcall(build, folder, tmp_path / f"out-{count}", workers=1).documents == count
        return pstats.Stats(profile).total_calls

    calls(1)  # Imports count too.
    assert calls(600) < 11 * calls(60)


def test_by_default_a_build_starts_the_default_number_of_workers(tmp_path, monkeypatch):
    start, started = multiprocessing.process.BaseProcess.start, []
    monkeypatch.setattr("guideloom.corpus.jobs._options.default_workers", lambda: 3)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda self: started.append(start(self)))
    assert build(jsonl(tmp_path / "a.jsonl", ["warp"] * 8), tmp_path / "out", shard_bytes=17).shards == 8
    assert len(started) == 3
