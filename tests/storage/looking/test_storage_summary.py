"""`storage.describe()`."""

import json
import pickle
from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pytest
from remote.servers import Front
from support import cli, token_storage

import guideloom as gl

MARKUP = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("described") / "data"
    gl.corpus.build(iter(["a", "ab", "abc", "a" * 20]), folder)
    return gl.open_storage(folder)


def test_a_summary_is_a_frozen_value_that_shows_what_inspect_prints(storage):
    summary = storage.describe()
    assert (summary.documents, summary.rows, summary.tokenizer["name"]) == (4, 30, "bytes")
    assert [(each.shortest, each.longest, each.documents) for each in summary.lengths.histogram[:2]] == [
        (2, 3, 2),
        (4, 7, 1),
    ]
    assert f"{summary}\n" == f"{summary!r}\n" == cli("inspect", storage.storage_dir).stdout
    assert summary.to_dict() == json.loads(cli("inspect", storage.storage_dir, "--json").stdout)
    assert pickle.loads(pickle.dumps(summary)) == summary
    assert "16 - 31" in summary._repr_html_() and "50.0%" in summary._repr_html_()
    with pytest.raises(FrozenInstanceError):
        summary.rows = 0


def test_a_selection_is_described_by_its_own_records(storage, tmp_path):
    summary = storage.take([3, 0, 3]).describe()
    assert (summary.path, summary.documents, summary.rows, summary.lengths.min) == (storage.storage_dir, 3, 44, 2)
    assert (summary.selection.documents, summary.selection.made_by) == (4, "take")
    storage.take([3]).save(tmp_path / "saved")
    assert gl.open_storage(tmp_path / "saved").describe().path == str(tmp_path / "saved")


def test_only_a_whole_dataset_has_a_validation_split(tmp_path):
    gl.corpus.build(map(str, range(20)), tmp_path, validation=0.5)
    summary = gl.open_storage(tmp_path).describe()
    assert summary.documents + summary.validation.documents == 20
    assert gl.open_storage(tmp_path).take([0]).describe().validation is None


@pytest.mark.slow
def test_columns_and_users_text(tmp_path):
    pytest.importorskip("duckdb")
    storage = token_storage(tmp_path / MARKUP.replace("/", ""), [[[1], [2], [3]]])
    storage.add_column("score", [1.0, None, 2.0])
    storage.add_column("note", [MARKUP, MARKUP, "plain"])
    summary = storage.where(f"note = '{MARKUP}'").describe()
    columns = {column.name: column for column in summary.columns}
    assert (columns["score"].missing, columns["score"].max, columns["note"].commonest) == (1, 1.0, {MARKUP: 2})
    html = summary._repr_html_()
    assert "&lt;script&gt;" in html and "<script" not in html and "\x1b" not in html + str(summary)


def test_other_tools_files_and_urls(storage, tmp_path):
    np.arange(13, dtype="<u2").tofile(tmp_path / "train.bin")
    summary = gl.open_storage(tmp_path / "train.bin", dtype="uint16").describe()
    assert (summary.rows, summary.documents) == (13, None) and "not marked" in summary._repr_html_()
    with Front(folder=Path(storage.storage_dir).parent) as front:
        remote = gl.open_storage(f"http://127.0.0.1:{front.port}/data?token=secret")
        summary, hits = remote.describe(), remote.find("abc")
    assert (summary.fingerprint, [hit.record for hit in hits]) == (storage.describe().fingerprint, [2])
    assert "secret" not in f"{summary} {summary._repr_html_()} {summary.to_dict()} {hits} {hits.to_dict()}"
