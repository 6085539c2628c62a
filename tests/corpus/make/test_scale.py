"""A build's work follows its input and the CPUs that it may use."""

import cProfile
import multiprocessing
import os
import pstats
from pathlib import Path

import pytest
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


V2 = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = "31 25 0:27 /docker/c0ffee /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
IN_DOCKER = "5:cpuset:/\n4:cpu,cpuacct:/docker/c0ffee\n0::/\n"


def version_1(quota):
    return {"cpu,cpuacct/cpu.cfs_quota_us": f"{quota}\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "mounts", "limits", "workers"),
    [
        ("0::/\n", V2, {"cpu.max": "150000 100000\n"}, 3),
        ("0::/pod/box\n", V2, {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "50000 100000\n"}, 2),
        ("0::/\n", V2, {"cpu.max": "6400000 100000\n"}, 5),
        (IN_DOCKER, V1, version_1(200000), 3),
        (IN_DOCKER, V1, version_1(-1), 5),
        (None, None, {}, 5),
    ],
    ids=["version 2", "a parent's", "above the affinity", "version 1", "unlimited", "not Linux"],
)
def test_default_workers_follow_the_quota(tmp_path, monkeypatch, groups, mounts, limits, workers):
    """The machine has 64 cores, of which this process may use 4. There are a quarter more workers than CPUs."""
    files = {"/proc/self/cgroup": groups, "/proc/self/mountinfo": mounts}
    files |= {f"/sys/fs/cgroup/{name}": content for name, content in limits.items()}
    read_bytes, start, started = Path.read_bytes, multiprocessing.process.BaseProcess.start, []

    def read(path):
        if not str(path).startswith(("/proc/", "/sys/")):
            return read_bytes(path)
        if files.get(str(path)) is None:
            raise FileNotFoundError(path)
        return files[str(path)].encode()

    monkeypatch.setattr(Path, "read_bytes", read)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)), raising=False)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda self: started.append(start(self)))
    assert build(jsonl(tmp_path / "a.jsonl", ["warp"] * 8), tmp_path / "out", shard_bytes=17).shards == 8
    assert len(started) == workers
