"""Runs the programs in programs/, and with them the scripts in the manual, on the real libraries."""

from pathlib import Path

import pytest
from support import ROOT, python, token_storage, torchrun
from test_docs import BLOCK
from views_support import numbered_view

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def folder(tmp_path):
    for block in BLOCK.finditer("".join((ROOT / f"docs/{page}.md").read_text() for page in ("frameworks", "trainer"))):
        if block["name"]:
            (tmp_path / block["name"]).write_text(block["code"])
    token_storage(tmp_path / "data", [[[*f"{n} times 7 is {7 * n}.".encode(), 256] for n in range(40)]])
    numbered_view(tmp_path / "numbered", 19)
    return tmp_path


def test_a_distributed_checkpoint_resumes_on_another_process_count(folder):
    torchrun(2, PROGRAMS / "with_checkpoints.py", 1, cwd=folder)
    torchrun(3, PROGRAMS / "with_checkpoints.py", 2, cwd=folder)


def test_tensor_parallel_peers_get_the_same_batch(folder):
    torchrun(4, PROGRAMS / "with_mesh.py", cwd=folder)


@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "trainer"])
def test_a_trainer_sees_each_sample_once_and_resumes_at_any_step_without_replay(folder, trainer):
    torchrun(2, PROGRAMS / f"with_{trainer}.py", cwd=folder)


def test_jax_gets_sharded_arrays_without_torch(folder):
    code = """
        import runpy, sys
        import guideloom
        ran = runpy.run_path("sharded.py")
        labels, loader = ran["batch"]["labels"], ran["loader"]
        assert [shard.data.shape for shard in labels.addressable_shards] == [(2, 8)] * 4
        assert labels.tolist() == ran["local"]["labels"].tolist()
        loader.set_epoch(0)
        assert ran["targets"] == sum((batch["labels"] != -100).sum() for batch in loader) > 0
        for helper in guideloom.segment_ids, guideloom.block_causal_mask:
            assert ran["jax"].jit(helper)(ran["batch"]).tolist() == helper(ran["local"]).tolist()
        assert "torch" not in sys.modules
    """
    python(code, cwd=folder, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=4"})
