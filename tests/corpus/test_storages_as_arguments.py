"""A storage can be iterated, but is never taken for a list of paths or of datasets."""

import pytest
from corpus_support import records

import guideloom as gl


@pytest.fixture
def storage(tmp_path):
    gl.corpus.build(iter(["a", "b", "a"]), tmp_path / "data", workers=1)
    return gl.open_storage(tmp_path / "data")


def test_dedup_takes_a_storage_for_one_dataset(storage):
    pytest.importorskip("duckdb")
    (report,) = gl.corpus.dedup(storage, workers=1)
    assert (report.documents, report.marked_documents) == (3, 1)


def test_build_and_overlap_refuse_a_storage_in_the_place_of_texts(storage, tmp_path):
    with pytest.raises(TypeError, match=r"storage\.texts\(\)"):
        gl.corpus.build(storage, tmp_path / "out")
    with pytest.raises(TypeError, match="texts must name files"):
        gl.corpus.overlap(storage, storage, column="seen")


@pytest.mark.parametrize("workers", [1, 2])
def test_write_goes_through_the_records_of_a_storage(tmp_path, workers):
    gl.corpus.write(range(3), tmp_path / "bytes", _bytes, workers=1)
    source = gl.open_storage(tmp_path / "bytes")
    gl.corpus.write(source, tmp_path / "sizes", _size, workers=workers)
    assert [record["size"] for record in records(tmp_path / "sizes")] == [1, 2, 3]
    assert gl.corpus.write(source, tmp_path / "sizes", _size).shards_kept == 3


def _bytes(number):
    return [{"data": bytes(number + 1)}]


def _size(record):
    return [{"size": len(record["data"])}]
