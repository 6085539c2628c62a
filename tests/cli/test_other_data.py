"""The commands on data that is not text."""

import json

import ml_dtypes
import numpy as np
import pytest
from support import cli, counting_storage

import guideloom as gl


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    storage = gl.DocumentStorage(tmp_path_factory.mktemp("images"), gl.DocumentFieldsFormat())
    depth = np.full((30, 40), 0.5, ml_dtypes.bfloat16)
    depth[0, :2] = np.nan, 2
    with storage.sync_writer() as writer:
        for label in range(40):
            image = {"bytes": b"\x1b[2J" + bytes(50_000), "path": None}
            writer.append(0, {"image": image, "depth": depth, "boxes": [np.arange(4)], "label": label})
    return storage.storage_dir


def test_show_describes_bytes_and_arrays(images):
    shown = cli("show", images, 7).stdout
    assert r"'bytes': <50,004 bytes: b'\x1b[2J\x00" in shown and len(shown) < 500
    assert "'depth': <bfloat16 array of shape (30, 40), from 0.5 to 2, 1 not finite>" in shown
    assert "'boxes': [<int64 array of shape (4,): [0, 1, 2, 3]>]" in shown and "'label': 7" in shown


@pytest.mark.slow
def test_inspect_verify_and_bench(images):
    facts = json.loads(cli("inspect", images, "--json").stdout)
    assert (facts["format"], facts["documents"]) == ("fields", 40)
    cli("verify", images)
    trials = json.loads(cli("bench", images, "--seconds", 0, "--json").stdout)
    assert min(trial["samples_per_second"] for trial in trials) > 0


def test_activations(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 30, 512), ml_dtypes.bfloat16))
    assert "tokens bfloat16 (512,)" in cli("inspect", tmp_path, "--dtype", "bfloat16").stdout
    shown = cli("show", tmp_path, 1, "--dtype", "bfloat16").stdout
    assert shown == "document 1, rows 0 to 30\n  'tokens': <bfloat16 array of shape (30, 512), from 1 to 1>\n"
    assert len(cli("show", tmp_path, 1, "--dtype", "bfloat16", "--json").stdout) < 1000


def test_inspect_names_a_missing_checksums_file(tmp_path):
    storage = counting_storage(tmp_path / "data", [5, 6, 7])
    storage.take([1]).save(tmp_path / "some")
    (lost,) = (tmp_path / "data").glob("0000001.*.checksums")
    lost.unlink()
    shown = cli("inspect", tmp_path / "data").stdout
    assert f"in 2 of 3 shards; {lost} is missing" in shown and "guideloom upgrade" in shown and "5 to 7 tokens" in shown
    assert "6 to 6 tokens" in cli("inspect", tmp_path / "some").stdout
    next((tmp_path / "data").glob("0000002.*.offsets")).unlink()
    assert ".offsets is missing" in cli("inspect", tmp_path / "data", check=False).stderr
