"""A storage as a value: it cannot be changed, it compares by what it reads, and it shows what it is."""

import copy
import pickle
import uuid
from unittest import mock

import pytest
from support import token_storage

import guideloom as gl


class Prefixed(gl.DocumentStorageFormat):
    def __init__(self, prefix):
        self.prefix = prefix

    def pack(self, data):
        return data

    def unpack(self, encoded_data, shard):
        return self.prefix + bytes(encoded_data)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return token_storage(tmp_path_factory.mktemp("data"), [[[1, 2], [3]], [[4]]])


@pytest.mark.parametrize("name", ["storage_dir", "storage_format", "read_interface", "missing", "check"])
def test_attributes_are_read_only(storage, name):
    for each in (storage, storage.take([0])):
        with pytest.raises(AttributeError):
            setattr(each, name, None)


def test_storages_are_equal_if_they_read_the_same_in_the_same_way(storage, tmp_path):
    path = storage.storage_dir
    storage.take([2, 0]).save(tmp_path / "saved")
    url = "s3://bucket/data"
    groups = [
        [storage, gl.open_storage(path), gl.open_storage(path, decode=False)],
        [gl.open_storage(path, check=False)],
        [gl.open_storage(path, read_interface=gl.PosixPreadIO()) for _ in range(2)],
        [gl.open_storage(path, columns_dir=tmp_path)],
        [gl.StreamStorage(path, gl.StreamNumpyFormat("u2"))],
        [gl.StreamStorage(tmp_path, storage.storage_format)],
        [storage.take([2, 0]), storage.take([0, 2]).take([1, 0]), gl.open_storage(tmp_path / "saved")],
        [storage.take([0, 2])],
        [gl.DocumentStorage(path, gl.DocumentJsonFormat()) for _ in range(2)],
        [gl.DocumentStorage(path, gl.DocumentMsgpackFormat())],
        [gl.StreamStorage(url, storage.storage_format, storage_options={"profile": "a"}) for _ in range(2)],
        [gl.StreamStorage(url, storage.storage_format, storage_options={"profile": "b"})],
    ]
    for group in groups:
        group += [pickle.loads(pickle.dumps(group[0])), copy.copy(group[0]), copy.deepcopy(group[0])]
        assert len(set(group)) == 1
    assert len({each for group in groups for each in group}) == len(groups)
    assert storage != path and gl.DocumentStorage(path, Prefixed(b"a")) != gl.DocumentStorage(path, Prefixed(b"b"))


@pytest.mark.parametrize("kind", [gl.Storage, gl.Selection])
def test_the_base_and_selections_are_not_made_directly(storage, kind):
    with pytest.raises(TypeError, match="not made directly"):
        kind(storage.storage_dir, storage.storage_format)


@pytest.mark.parametrize("storage_format", [gl.DocumentPickleFormat(), Prefixed(b"")])
def test_without_decoding_any_data_can_be_counted_and_selected(tmp_path, storage_format):
    with gl.DocumentStorage(tmp_path, storage_format).sync_writer() as writer:
        writer.extend(0, [b"a", b"b"])
    storage = gl.open_storage(tmp_path, decode=False)
    assert len(storage) == 2 and storage.take([1]).column("record").tolist() == [1]
    with pytest.raises(gl.SchemaError, match="decode=False"):
        storage[0]


def test_a_repr_gives_the_sizes_as_they_are(tmp_path):
    storage = gl.StreamStorage(tmp_path / "data", gl.StreamNumpyFormat([("tokens", "u2")]))
    rows = "format StreamNumpyFormat, dtype [('tokens', '<u2')]"
    assert repr(storage) == f"<StreamStorage '{tmp_path}/data': {rows}>"
    with storage.sync_writer(attributes={"tokenizer": "bytes"}) as writer:
        writer.extend(0, [{"tokens": [1] * 1000}, {"tokens": [2]}])
        assert "records" not in repr(storage)
    rows += ", tokenizer bytes"
    assert repr(storage) == f"<StreamStorage '{tmp_path}/data': 2 records, 1,001 tokens, 1 shard, {rows}>"
    assert repr(storage.take([1])) == f"<Selection from '{tmp_path}/data': 1 record, 1 token, {rows}, made by take>"
    assert "1,001" in storage._repr_html_()
    (tmp_path / "data" / "manifest.json").write_text("damaged")
    assert "records" not in repr(storage) + storage._repr_html_()


def test_a_repr_asks_no_store_and_shows_no_secret(storage):
    url = "https://user:SECRET@127.0.0.1:1/data?token=SECRET"
    remote = gl.StreamStorage(url, storage.storage_format, storage_options={"headers": {"Key": "SECRET"}})
    in_a_bucket = token_storage(f"memory://{uuid.uuid4().hex}", [[[1]]])
    with mock.patch("guideloom.storage.shards.Location.directory") as directory:
        shown = [show(each) for each in (remote, in_a_bucket) for show in (repr, gl.Storage._repr_html_)]
    assert not directory.called and "127.0.0.1:1/data" in shown[0] and "SECRET" not in "".join(shown)


def test_a_condition_stays_text(storage):
    selection = storage.where("length > 0 AND '<script>\x1b[2J'\n != ''")
    assert "\x1b" not in repr(selection) and "\n" not in repr(selection)
    assert "<script>" not in selection._repr_html_() and "&lt;script&gt;" in selection._repr_html_()
