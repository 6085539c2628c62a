"""bfloat16 and the float8 types keep every bit, whoever made them and wherever they are stored."""

import ml_dtypes
import numpy as np
import pytest
from support import python

import guideloom as gl
from guideloom.data import DataLoader, Pack

IN_TORCH = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NAMES = [*IN_TORCH, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def every_value(name):
    """All bit patterns, so also each NaN, as rows of 16."""
    size = np.dtype(name).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(name).reshape(-1, 16)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def written(storage, records):
    with storage.sync_writer() as writer:
        writer.extend(0, records)
    return gl.open_storage(storage.storage_dir)


def in_every_format(folder, name, values):
    """Store two records of rows of 16 in each format, and yield the storages."""
    rows, row = len(values), [("x", name, (16,)), ("n", "u1")]
    record = {"x": values, "n": np.zeros(rows, "u1")}
    yield written(gl.StreamStorage(folder / "stream", gl.StreamNumpyFormat(row)), [record] * 2)
    spans = gl.StreamWithMetaStorage(folder / "spans", gl.StreamSpanFormat(row))
    yield written(spans, [{**record, "spans": [(rows, None)]}] * 2)
    yield written(gl.DocumentStorage(folder / "arrays", gl.DocumentNumpyFormat()), [record] * 2)
    yield written(gl.DocumentStorage(folder / "fields", gl.DocumentFieldsFormat()), [record] * 2)


@pytest.mark.parametrize("name", NAMES)
def test_every_bit_comes_back(tmp_path, name):
    values = every_value(name)
    for storage in in_every_format(tmp_path, name, values):
        assert_same_bits(gl.DocumentDataset(storage)[1]["x"], values)
        (batch,) = gl.BatchLoader.from_storage(storage, local_batch_size=2)
        assert_same_bits(batch["x"], np.stack([values] * 2))
    plain = written(gl.StreamStorage(tmp_path / "plain", gl.StreamNumpyFormat(name)), [values.ravel()])
    options = {"local_batch_size": len(values), "num_workers": 1, "parallel_method": "process"}
    (batch,) = gl.BatchLoader.from_storage(plain, sequence_length=16, **options)
    assert_same_bits(batch, values)


@pytest.mark.parametrize("name", IN_TORCH)
def test_tensors_go_in_and_come_out(tmp_path, name):
    torch = pytest.importorskip("torch")
    values = every_value(name)
    tensor = torch.frombuffer(bytearray(values.T.tobytes()), dtype=getattr(torch, name)).reshape(16, -1).T
    for storage in in_every_format(tmp_path, name, tensor.requires_grad_()):
        (batch,) = gl.StatefulDataLoader.from_storage(storage, local_batch_size=2, device="cpu")
        assert batch["x"].dtype == tensor.dtype and batch["x"].shape == (2, *tensor.shape)
        assert batch["x"][1].view(torch.uint8).numpy().tobytes() == values.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_record_loader_and_the_pipeline_keep_every_bit(tmp_path, name):
    values = every_value(name)
    for storage in in_every_format(tmp_path, name, values):
        (batch,) = DataLoader(storage, operations=[Pack(2 * len(values), keys="x")], batch_size=1, worker_count=1)
        assert_same_bits(batch["x"], np.concatenate([values] * 2)[None])
    rows = [{"input_ids": [1], "score": value} for value in values[1]]
    (batch,) = gl.DataPipeline(rows, batch_size=16, max_length=1, label_column="score")
    assert_same_bits(batch["labels"], values[1])


@pytest.mark.parametrize("name", IN_TORCH)
def test_the_config_loader_keeps_every_bit(name, tmp_path):
    torch = pytest.importorskip("torch")
    values, config = every_value(name), gl.DataConfig(micro_batch_size=2, vocab_size=2)
    ragged = [{"tokens": values[:-1]}, {"tokens": values}]
    views = list(map(gl.DocumentDataset, in_every_format(tmp_path, name, values)))
    stored = written(gl.DocumentStorage(tmp_path / "ragged", gl.DocumentFieldsFormat()), ragged)
    for dataset in (*views, views[0].map(dict), ragged, stored):
        (batch,) = gl.build_dataloader(config, dataset=dataset)
        found = batch.get("x", batch.get("tokens"))
        assert found.dtype == getattr(torch, name) and found.shape == (2, *values.shape)
        assert found[1].view(torch.uint8).numpy().tobytes() == values.tobytes()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_padded_labels_are_marked_exactly(name):
    torch = pytest.importorskip("torch")
    for ones in (np.ones(2, name), torch.ones(2).to(getattr(torch, name))):
        assert gl.config.collate_batch([{"labels": ones[:1]}, {"labels": ones}])["labels"].tolist() == [
            [1, -100],
            [1, 1],
        ]
        rows = [{"input_ids": [7] * n, "labels": ones[:n]} for n in (1, 2)]
        (batch,) = gl.DataPipeline(rows, batch_size=2, max_length=2, label_column="labels")
        assert batch["labels"].tolist() == [[1, -100], [1, 1]]


def test_other_tensors_and_lists_of_them(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[0.5, 2.0]], requires_grad=True) * 2
    storage = gl.StreamStorage(tmp_path, gl.StreamNumpyFormat([("a", "f4", (2,)), ("b", "i2", (2,))]))
    record = gl.DocumentDataset(written(storage, [{"a": list(tensor.bfloat16()), "b": tensor}]))[0]
    assert record["a"].tolist() == record["b"].tolist() == [[1, 4]]
    (batch,) = DataLoader([{"x": tensor.bfloat16()}] * 2, batch_size=2)
    assert_same_bits(batch["x"], np.array([[[1, 4]]] * 2, BFLOAT16))
    for unreadable in (tensor.to("meta"), tensor.to_sparse()):
        with pytest.raises(gl.RecordError, match="Field 'a'"):
            storage.storage_format.pack({"a": unreadable, "b": tensor})
        with pytest.raises(gl.RecordError, match=r"record\['a'\]"):
            gl.DocumentFieldsFormat().pack({"a": unreadable})


def test_tensors_on_a_gpu(tmp_path):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("This needs a GPU.")
    tensor = torch.randn(4, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for storage in in_every_format(tmp_path, "bfloat16", tensor):
        (batch,) = gl.StatefulDataLoader.from_storage(storage, local_batch_size=2, pin_memory=True)
        assert torch.equal(batch["x"][0], tensor)


@pytest.mark.slow
def test_jax_arrays_go_in_and_a_jitted_function_takes_the_batches(tmp_path):
    pytest.importorskip("jax")
    program = """
        import pathlib, sys, jax, numpy as np, guideloom as gl
        from storage.formats.test_small_floats import NAMES, assert_same_bits, every_value, in_every_format
        for name in NAMES:
            values = every_value(name)
            for storage in in_every_format(pathlib.Path(sys.argv[1], name), name, jax.numpy.asarray(values)):
                (batch,) = gl.BatchLoader.from_storage(storage, local_batch_size=2)
                assert_same_bits(np.asarray(jax.jit(lambda x: x)(batch["x"]))[1], values)
    """
    python(program, tmp_path)  # JAX's threads would make it unsafe for later tests to fork.


def test_single_values_are_stacked(tmp_path):
    records = [{"scalar": ml_dtypes.bfloat16(n / 2), "array": np.array(n, BFLOAT16)} for n in range(3)]
    storage = written(gl.DocumentStorage(tmp_path, gl.DocumentFieldsFormat()), records)
    for (batch,) in (gl.BatchLoader.from_storage(storage, local_batch_size=3), DataLoader(storage, batch_size=3)):
        assert_same_bits(batch["scalar"], np.array([0, 0.5, 1], BFLOAT16))
        assert_same_bits(batch["array"], np.array([0, 1, 2], BFLOAT16))
    assert gl.DocumentJsonFormat().pack(records[1]) == b'{"scalar":0.5,"array":1.0}'


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0.1, -np.inf, np.nan], "bfloat16", [0.10009765625, -np.inf, np.nan]),
        ([256, 2**62, -(2**63), True], "bfloat16", [256, 2**62, -(2**63), 1]),
        (np.array([447, -0.5], BFLOAT16), "float8_e4m3fn", [448, -0.5]),
        (np.array([0.5], "float8_e5m2"), "f4", [0.5]),
        (np.array([3], BFLOAT16), "u2", [3]),
    ],
)
def test_casts_may_round_a_float(values, dtype, expected):
    rows = gl.StreamNumpyFormat(dtype).pack(values)
    assert rows.dtype == dtype
    np.testing.assert_array_equal(rows.astype("f8"), expected)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([257], "bfloat16"),
        ([2**62 + 1], "bfloat16"),
        ([2**63 - 1], "bfloat16"),
        ([1e39], "bfloat16"),
        ([1j], "bfloat16"),
        (["1"], "bfloat16"),
        ([500.0], "float8_e4m3fn"),
        ([np.inf], "float8_e4m3fn"),
        ([1e6], "float8_e5m2"),
        ([-1.0], "float8_e8m0fnu"),
        (np.array([1e30], BFLOAT16), "f2"),
        (np.array([0.5], BFLOAT16), "u2"),
    ],
)
def test_other_changes_are_refused(values, dtype):
    with pytest.raises(gl.RecordError, match="cannot store"):
        gl.StreamNumpyFormat(dtype).pack(values)


@pytest.mark.parametrize("carrier", ["u2", "i2", "V2"])
def test_bits_are_not_taken_for_numbers(carrier):
    with pytest.raises(gl.RecordError, match=r"array.view\(ml_dtypes.bfloat16\)"):
        gl.StreamNumpyFormat("bfloat16").pack(np.ones(3, BFLOAT16).view(carrier))  # 16,256 is a bfloat16 too.


def test_bits_that_were_stored_as_integers_open_as_what_they_are(tmp_path):
    values = every_value("bfloat16")[1000:1004]
    storage = gl.StreamStorage(tmp_path / "data", gl.StreamNumpyFormat([("x", "u2", (16,))]))
    written(storage, [{"x": values.view("u2")}] * 2)
    for dtype in ("bfloat16", [("x", "bfloat16", (16,))]):
        opened = gl.open_storage(tmp_path / "data", dtype=dtype)
        assert_same_bits(gl.DocumentDataset(opened)[0]["x"], values)
    opened.take([1]).save(tmp_path / "some")
    gl.save_recipe(gl.DocumentDataset(opened), tmp_path / "recipe.json")
    for view in (gl.DocumentDataset(gl.open_storage(tmp_path / "some")), gl.load_recipe(tmp_path / "recipe.json")):
        assert_same_bits(view[0]["x"], values)
    with pytest.raises(gl.ShardExistsError, match="leave dtype out"):
        opened.sync_writer()
    for dtype in ("float16", "float8_e5m2", [("x", "bfloat16", (8,))], [("y", "bfloat16", (16,))]):
        with pytest.raises(gl.SchemaError, match="Leave dtype out"):
            gl.open_storage(tmp_path / "data", dtype=dtype)


def test_a_mix_refuses_different_small_floats():
    sources = {name: gl.SequenceDataset([{"x": np.ones(2, name)}]) for name in ("float8_e4m3fn", "float8_e4m3fnuz")}
    mix = gl.MixedDataset(sources, dict.fromkeys(sources, 1), num_samples=2)
    with pytest.raises(gl.SchemaError, match="float8_e4m3fnuz"):
        list(gl.BatchLoader(mix, local_batch_size=2))


def test_a_loss_mask_of_small_floats_is_refused(tmp_path):
    storage = gl.StreamStorage(tmp_path, gl.StreamNumpyFormat([("tokens", "u2"), ("loss_mask", "float8_e5m2")]))
    with pytest.raises(gl.SchemaError, match="loss_mask of float8_e5m2"):
        gl.CausalLMDataset(written(storage, [{"tokens": [1, 2], "loss_mask": [1.0, 1.0]}]), 1, shift_labels=True)[0]


@pytest.mark.slow
def test_ml_dtypes_is_imported_only_for_such_data(tmp_path):
    for name in ("float16", "bfloat16"):
        list(in_every_format(tmp_path / name, name, np.ones((1, 16), name)))
    program = """
        import sys, guideloom as gl
        for name in ("float16", "bfloat16"):
            assert "ml_dtypes" not in sys.modules
            storage = gl.open_storage(f"{sys.argv[1]}/{name}/{sys.argv[2]}")
            assert gl.DocumentDataset(storage)[0]["x"].dtype.name == name
    """
    for kind in ("stream", "arrays", "fields"):
        python(program, tmp_path, kind)
