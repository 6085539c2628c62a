"""The import rules refuse what they should."""

import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, run


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("from guideloom.io._plan import run", "imports guideloom.io._plan"),
        ("from guideloom.loader import BatchLoader", "not allowed to import guideloom.loader"),
    ],
)
def test_a_reach_into_another_package_is_refused(tmp_path, line, words):
    pytest.importorskip("importlinter")
    for folder in ("guideloom", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "guideloom" / "dataset" / "_reach.py").write_text(line)
    result = run(Path(sys.executable).with_name("lint-imports"), cwd=tmp_path, check=False, env={"COLUMNS": "200"})
    assert result.returncode == 1 and words in result.stdout and "1 kept, 1 broken" in result.stdout
