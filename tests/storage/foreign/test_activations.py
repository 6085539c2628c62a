""".npy files of several dimensions, as caches of activations are kept."""

import ml_dtypes
import numpy as np
import pytest

import guideloom as gl


def activations(shape, dtype="f4"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("row", [(6,), (2, 3), (1, 1, 1)])
def test_records_of_rows_that_are_arrays(tmp_path, row):
    first, second = activations((3, 4, *row)), activations((2, 5, *row))
    for name, array in {"0": first, "1": first[:0], "2": second}.items():
        np.save(tmp_path / name, array)
    storage = gl.open_storage(tmp_path)
    np.testing.assert_equal(list(gl.DocumentDataset(storage)), [{"tokens": each} for each in (*first, *second)])
    (batch,) = gl.BatchLoader.from_storage(storage, sequence_length=1, local_batch_size=22)
    np.testing.assert_equal(batch["tokens"][:, 0], np.concatenate([*first, *second]))
    assert gl.verify(tmp_path) == []
    gl.convert(tmp_path, tmp_path / "ours")
    np.testing.assert_equal(gl.DocumentDataset(gl.open_storage(tmp_path / "ours"))[4]["tokens"], second[1])


def test_files_must_have_the_same_rows(tmp_path):
    np.save(tmp_path / "a", activations((2, 2, 2, 3)))
    np.save(tmp_path / "b", activations((2, 2, 3, 2)))
    with pytest.raises(gl.SchemaError, match=r"b\.npy has the shape \(2, 2, 3, 2\)"):
        gl.open_storage(tmp_path)


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 5)])
@pytest.mark.parametrize(
    ("name", "saved_as"),
    [("bfloat16", each) for each in ("bfloat16", "u2", "i2", "V2")]
    + [("float8_e4m3fn", "float8_e4m3fn"), ("float8_e5m2", "float8_e5m2"), ("float8_e5m2", "u1")],
)
def test_small_floats_open_through_dtype(tmp_path, shape, name, saved_as):
    values = activations(shape, getattr(ml_dtypes, name))
    np.save(tmp_path / "a", values.view(saved_as))
    (batch,) = gl.BatchLoader.from_storage(gl.open_storage(tmp_path, dtype=name), local_batch_size=3)
    assert (batch["tokens"].dtype, batch["tokens"].shape) == (values.dtype, shape)
    assert batch["tokens"].tobytes() == values.tobytes() and gl.verify(tmp_path) == []


def test_a_field_of_small_floats(tmp_path):
    rows = np.array([(7, [0.5, 1.5])], [("tokens", "u2"), ("x", ml_dtypes.bfloat16, (2,))])
    np.save(tmp_path / "a", rows)
    assert gl.StreamDataset(gl.open_storage(tmp_path, dtype=rows.dtype), 1)[0]["x"].tolist() == [[0.5, 1.5]]


@pytest.mark.parametrize(
    ("saved_as", "dtype", "message"),
    [
        ("V2", None, "raw values of 16 bits.*'bfloat16'"),
        ("V2", "float8_e5m2", "small float of that size"),
        ("V2", "float16", "small float of that size"),
        ("f2", "bfloat16", "holds float16, but dtype is bfloat16"),
        (">u2", "bfloat16", "holds >u2"),
        (">u2", None, "big-endian"),
    ],
)
def test_a_type_that_is_unknown_or_wrong_is_refused(tmp_path, saved_as, dtype, message):
    np.save(tmp_path / "a", np.zeros((2, 2, 2), saved_as))
    with pytest.raises(gl.SchemaError, match=message):
        gl.open_storage(tmp_path, dtype=dtype)
