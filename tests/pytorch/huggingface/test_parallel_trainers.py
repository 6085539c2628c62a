import pytest

pytest.importorskip("lightning")
pytest.importorskip("accelerate")

from support import ROOT, token_storage, torchrun
from test_docs import BLOCK
from views_support import numbered_view

pytestmark = pytest.mark.slow


def test_meshes_schedules_and_accumulation_under_lightning_and_accelerate(tmp_path):
    for block in BLOCK.finditer("".join((ROOT / f"docs/{page}.md").read_text() for page in ("frameworks", "trainer"))):
        if block["name"]:
            (tmp_path / block["name"]).write_text(block["code"])
    token_storage(tmp_path / "data", [[list(range(250))] * 2])
    numbered_view(tmp_path / "numbered", 19)
    torchrun(2, ROOT / "tests/pytorch/programs/with_parallel_trainers.py", cwd=tmp_path)
