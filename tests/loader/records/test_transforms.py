from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guideloom.data import (
    ApplyTemplate,
    BatchMap,
    Compose,
    DataLoader,
    Filter,
    FlatMap,
    IndexMap,
    Map,
    MapFields,
    Pack,
    RandomMap,
)


def through(source, *operations, **options):
    return list(DataLoader(source, operations=operations, **options))


def packs(records, length=4, **options):
    packed = Pack(length, **{"keys": "x", **options}).pack(records)
    return [{key: value.tolist() for key, value in pack.items()} for pack in packed]


def test_operations_run_in_the_order_given():
    odd, triple_plus_one = Filter(lambda n: n % 2), Map(lambda n: 3 * n + 1)
    assert through(range(4), odd, triple_plus_one) == [4, 10]
    assert through(range(4), triple_plus_one, odd) == [1, 7]
    assert through(["7 "], Compose(str.strip, Map(int), Compose(triple_plus_one))) == [22]


def test_map_fields_makes_a_shallow_copy():
    record = {"yarn": "wool", "plies": [2]}
    (result,) = through([record], MapFields({"yarn": str.upper}))
    assert (result["yarn"], record["yarn"]) == ("WOOL", "wool")
    assert result["plies"] is record["plies"]
    with pytest.raises(KeyError, match=r"'colour'.*'yarn'"):
        MapFields({"colour": str})(record)
    with pytest.raises(TypeError, match="mappings"):
        MapFields({"yarn": str})("wool")


@pytest.mark.parametrize("operation", [Filter(bool), RandomMap(max), IndexMap(max), Pack(2, keys="x"), 3])
def test_compose_takes_only_plain_maps(operation):
    with pytest.raises(TypeError, match="Compose"):
        Compose(abs, operation)


@pytest.mark.parametrize(
    "make",
    [Map, Filter, IndexMap, RandomMap, MapFields, lambda f: MapFields({"a": f}), lambda f: BatchMap(f, 2)],
)
def test_functions_must_be_callable(make):
    with pytest.raises(TypeError):
        make("len")


def test_flat_map():
    assert through([2, 0, 3], FlatMap(range, max_fan_out=3)) == [0, 1, 0, 1, 2]
    with pytest.raises(ValueError, match="max_fan_out"):
        through([0], FlatMap(count, max_fan_out=3))
    for single in ("ab", b"ab", {"a": 1}, None):
        with pytest.raises(TypeError, match="list of records"):
            through([single], FlatMap(lambda record: record, max_fan_out=3))


def test_batch_map_gets_raw_rows_and_gives_single_ones():
    assert through(["a", "b", "c"], BatchMap(lambda rows: [rows] * len(rows), 2)) == [["a", "b"], ["a", "b"], ["c"]]
    columns = BatchMap(lambda rows: {"n": rows, "half": np.array(rows) / 2}, batch_size=2, drop_remainder=True)
    assert through([1, 4, 9], columns) == [{"n": 1, "half": 0.5}, {"n": 4, "half": 2}]
    for wrong in (lambda rows: rows[1:], lambda rows: {"a": rows, "b": rows * 2}, lambda rows: {}):
        with pytest.raises(ValueError, match="for 2 records"):
            through([1, 2], BatchMap(wrong, 2))


def test_templates():
    record = {"city": "Lyon", "n": 7, "template": "old"}
    assert ApplyTemplate("{city}-{n:03}")(record) == {**record, "template": "Lyon-007"}
    assert record["template"] == "old"
    nested = ApplyTemplate({"{n}": ["{city}", ("{n}", 5)]}, return_key="out")
    assert through([record], nested) == [{**record, "out": {"{n}": ["Lyon", ("7", 5)]}}]
    assert ApplyTemplate(["{city}", "{n}"], format_fn="/".join)(record)["template"] == "Lyon/7"
    with pytest.raises(KeyError, match="river"):
        ApplyTemplate("{river}")(record)


def test_pack_keeps_fields_aligned_and_drops_the_rest():
    records = [
        {"audio": np.full((n, 2), n, "f2"), "note": np.arange(n, dtype="u1"), "title": "t"} for n in (2, 0, 5, 1)
    ]
    pack = Pack(3, keys=["audio", "note"], padding_values={"note": 255}, position_key="at", mask_key="real")
    (batch,) = through(records, pack, batch_size=3)
    assert {key: str(value.dtype) for key, value in batch.items()} == {
        "audio": "float16",
        "note": "uint8",
        "at": "int32",
        "real": "int32",
    }
    assert batch["audio"].tolist() == [[[n, n] for n in row] for row in [[2, 2, 5], [5, 5, 5], [5, 1, 0]]]
    assert batch["note"].tolist() == [[0, 1, 0], [1, 2, 3], [4, 0, 255]]
    assert batch["at"].tolist() == [[0, 1, 0], [1, 2, 3], [4, 0, 0]]
    assert batch["real"].tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 0]]


def test_pack_overflow_and_remainders():
    records = [{"x": [1, 2, 3]}, {"x": []}, {"x": [4, 5, 6, 7, 8, 9]}, {"x": [10]}]
    assert packs(records, overflow="truncate") == [{"x": [1, 2, 3, 4]}, {"x": [10, 0, 0, 0]}]
    assert packs(records, drop_remainder=True) == [{"x": [1, 2, 3, 4]}, {"x": [5, 6, 7, 8]}]
    assert len(through(records, Pack(4, keys="x"), batch_size=2, drop_remainder=True)) == 1
    assert len(through(records, Pack(3, keys="x", drop_remainder=True), batch_size=2)) == 2
    assert len(list(islice(Pack(2, keys="x").pack({"x": [n]} for n in count()), 3))) == 3


def test_pack_along_other_axes():
    cube = np.arange(24).reshape(2, 4, 3)
    packer = Pack(5, keys=("cube", "line"), axis={"cube": -1, "line": 0})
    first, last = packer.pack([{"cube": cube, "line": [1, 2, 3]}] * 2)
    assert np.array_equal(first["cube"], np.concatenate([cube, cube[..., :2]], -1))
    assert (last["cube"].shape, last["line"].tolist()) == ((2, 4, 5), [3, 0, 0, 0, 0])


def test_an_existing_mask_selects_steps():
    records = [{"x": [1, 2, 3], "m": [2, 0, 1]}, {"x": [4], "m": [False]}, {"x": [5]}]
    assert packs(records, mask_key="m", position_key="p") == [{"x": [1, 3, 5, 0], "p": [0, 1, 0, 0], "m": [1, 1, 1, 0]}]


@pytest.mark.parametrize(
    ("records", "options", "error", "message"),
    [
        ([{"y": [1]}], {}, KeyError, "'x'"),
        ([[1]], {}, TypeError, "mappings"),
        ([{"x": [1], "y": [1, 2]}], {"keys": ["x", "y"]}, ValueError, "equal length"),
        ([{"x": [1]}, {"x": [1.0]}], {}, ValueError, "float64"),
        ([{"x": [[1]]}, {"x": [[1, 2]]}], {}, ValueError, r"\(2,\)"),
        ([{"x": [1]}], {"axis": 1}, ValueError, "axis 1"),
        ([{"x": 1}], {}, ValueError, "axis 0"),
        ([{"x": [1], "m": [[1]]}], {"mask_key": "m"}, ValueError, "one-dimensional"),
        ([{"x": np.ones(1, "u2")}], {"padding_values": {"x": -100}}, ValueError, "does not fit"),
        ([], {"mask_key": "x"}, ValueError, "differ"),
        ([], {"mask_key": "m", "position_key": "m"}, ValueError, "differ"),
        ([], {"keys": []}, ValueError, "keys"),
        ([], {"keys": ["x", "y"], "axis": {"x": 0}}, ValueError, "axis"),
        ([], {"padding_values": {"y": 0}}, ValueError, "'y'"),
        ([], {"padding_values": {"x": [0]}}, ValueError, "scalar"),
        ([], {"overflow": "wrap"}, ValueError, "overflow"),
        ([], {"length": 0}, ValueError, "length"),
    ],
)
def test_pack_errors(records, options, error, message):
    with pytest.raises(error, match=message):
        packs(records, **options)


@given(st.lists(st.integers(0, 20), max_size=12), st.integers(1, 9))
def test_splitting_keeps_every_step_once(sizes, length):
    records = [{"x": 100 * number + np.arange(size)} for number, size in enumerate(sizes)]
    result = packs(records, length, mask_key="m", position_key="p")
    steps = [(x, p) for pack in result for x, p, m in zip(pack["x"], pack["p"], pack["m"], strict=True) if m]
    assert steps == [(100 * number + step, step) for number, size in enumerate(sizes) for step in range(size)]
    assert [len(pack["x"]) for pack in result] == [length] * -(-sum(sizes) // length)
