"""A run that stops, changes its mix, resumes on another number of processes, and is then questioned."""

import json
from pathlib import Path

import pytest
from support import cli, torchrun

import guideloom as gl

pytestmark = pytest.mark.slow

pytest.importorskip("torch")

PROGRAM = Path(__file__).parent / "programs" / "with_recipe.py"


def test_under_torchrun(tmp_path):
    for name, count in (("web", 16), ("new", 15)):
        gl.corpus.build((f"{name} {n:03}" for n in range(count)), tmp_path / name)  # One window each.
    recipe = {
        "version": 2,
        "sequence_length": 8,
        "shift_labels": False,
        "num_samples": 16,
        "sources": {"web": "web"},
        "weights": {"web": 1},
    }
    (tmp_path / "run.json").write_text(json.dumps(recipe))
    torchrun(2, PROGRAM, tmp_path)
    recipe["amendments"] = [{"at": 12, "add": {"new": "new"}, "weights": {"web": 4, "new": 14}, "num_samples": 30}]
    (tmp_path / "run.json").write_text(json.dumps(recipe))
    torchrun(3, PROGRAM, tmp_path)
    seen = {
        at: bytes(ids[:-1]).decode() for file in tmp_path.glob("seen-*") for at, ids in json.loads(file.read_text())
    }
    assert sorted(seen) == list(range(30)) and len(set(seen.values())) == 30
    assert sum(text.startswith("web") for text in seen.values()) == 16
    for at in (5, 23):
        found = json.loads(cli("find", "run.json", seen[at], "--until", "state.json", "--json", cwd=tmp_path).stdout)
        assert [each["position"] for each in found["documents"][0]["seen"]] == [at]
