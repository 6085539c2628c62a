"""The import rules refuse what they should. One copy of the package breaks them all, and is checked once."""

import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, run

pytestmark = pytest.mark.slow

# Each case has the files to add, and words that the report must hold.
BREACHES = {
    "a package imports a higher one": (
        {"views/_upward.py": "from guideloom.loader import BatchLoader"},
        "guideloom.views is not allowed to import guideloom.loader",
    ),
    "a folder imports a higher one": (
        {"storage/formats/_upward.py": "from guideloom.storage.columns import ColumnStore"},
        "guideloom.storage.formats is not allowed to import guideloom.storage.columns",
    ),
    "two modules import each other": (
        {
            "corpus/jobs/_hen.py": "from guideloom.corpus.jobs._egg import Egg",
            "corpus/jobs/_egg.py": "def lay():\n    from guideloom.corpus.jobs._hen import Hen",
        },
        "No cycles are allowed in guideloom.corpus.jobs",
    ),
    "a reach into another package": (
        {"views/_reach.py": "from guideloom._io._plan import run"},
        "guideloom.views._reach imports guideloom._io._plan",
    ),
    "a reach into another folder": (
        {"views/mix/_reach.py": "from guideloom.views.tokens._causal import CausalLMDataset"},
        "guideloom.views.mix._reach imports guideloom.views.tokens._causal",
    ),
    "a module imports its own folder": (
        {"_io/local/_own.py": "from guideloom._io.local import LocalBackend"},
        "guideloom._io.local._own imports its own folder",
    ),
    "a private attribute": (
        {"corpus/_peek.py": "def peek(view):\n    return view._open()"},
        "guideloom/corpus/_peek.py:2 uses _open",
    ),
    "a private attribute by name": (
        {"config/_peek.py": "def peek(storage):\n    return getattr(storage, '_spec')"},
        "guideloom/config/_peek.py:2 uses _spec",
    ),
    "the command line imports a private name": (
        {"cli/_private.py": "from guideloom.storage import spec_of"},
        "imports guideloom.storage.spec_of, which is not a public name",
    ),
    "the command line imports a whole module": (
        {"cli/_whole.py": "import guideloom"},
        "guideloom/cli/_whole.py:1 imports guideloom.*",
    ),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    pytest.importorskip("importlinter")
    copy = tmp_path_factory.mktemp("checkout")
    for folder in ("guideloom", "tools"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    for files, _ in BREACHES.values():
        for name, code in files.items():
            (copy / "guideloom" / name).write_text(code)
    result = run(Path(sys.executable).with_name("lint-imports"), cwd=copy, check=False, env={"COLUMNS": "200"})
    assert result.returncode == 1
    return result.stdout


def test_each_breach_is_reported(report):
    assert [case for case, (_, words) in BREACHES.items() if words not in report] == []
