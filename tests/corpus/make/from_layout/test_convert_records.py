"""`convert` from tars, class folders and Arrow files, as webdataset, Pillow, datasets and tar itself write them."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import random
import shutil
import tarfile
from functools import partial

import fsspec
import numpy as np
import pytest
import zstandard
from corpus_support import origins, records, texts, tree
from support import cli, python, run

import guideloom as gl
from guideloom.corpus import build
from guideloom.errors import DatasetNotFoundError, RecordError, SchemaError, ShardExistsError

pa = pytest.importorskip("pyarrow")
pytest.importorskip("duckdb")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:guideloom", f"error::UserWarning:{__name__}")


def picture(seed, format="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 12, 3), np.uint8)
    pytest.importorskip("PIL.Image").fromarray(pixels).save(encoded := io.BytesIO(), format)
    return encoded.getvalue()


def attributes(path):
    with gl.open_storage(path).sync_reader() as reader:
        return reader.attributes


def tar_of(members, **options):
    """`members` are (name, bytes), or (name, the target of a link)."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", **options) as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


@pytest.fixture
def tars(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    (tmp_path / "tars").mkdir()
    with webdataset.ShardWriter(str(tmp_path / "tars/part-%03d.tar"), maxcount=4, verbose=0) as writer:
        for n in range(14):
            about = {"json": {"size": {"width": n}, "tags": ["a"]}, "txt": f"Café {n}", "seg.png": picture(n, "PNG")}
            writer.write({"__key__": f"v1.0/é{'x' * 120}{n}", "jpg": picture(n), "cls": n % 3, **about})
    return tmp_path / "tars"


def test_tars_give_what_webdataset_reads(tmp_path, tars):
    import webdataset

    summary = gl.convert(tars, tmp_path / "out", shard_bytes=1, workers=2)
    theirs = list(webdataset.WebDataset(sorted(map(str, tars.iterdir())), shardshuffle=False))
    assert (summary.documents, summary.shards) == (14, 4)
    for ours, raw in zip(records(tmp_path / "out"), theirs, strict=True):
        decoded = {"cls": int(raw["cls"]), "txt": raw["txt"].decode(), "json": json.loads(raw["json"])}
        assert ours == {name: raw[name] for name in ("__key__", "jpg", "seg.png")} | decoded
    assert origins(tmp_path / "out")[5] == (str(tars / "part-001.tar"), 2, theirs[5]["__key__"])
    assert gl.open_storage(tmp_path / "out").where("cls = 2").column("record").tolist() == [2, 5, 8, 11]
    with pytest.raises(DatasetNotFoundError, match="layout webdataset.*guideloom convert"):
        gl.open_storage(tars)


@pytest.mark.slow
def test_tars_by_command_as_array_jobs_and_again(tmp_path, tars):
    options = {"keep": ["json.size.width"], "shard_bytes": 1, "validation": 0.3}
    gl.convert(tars / "*.tar", tmp_path / "clean", layout="webdataset", workers=1, **options)
    command = ["convert", tars / "part-{000..003}.tar", "-o", tmp_path / "out", "--keep=json.size.width"]
    command += ["--shard-bytes=1", "--validation=0.3", "--tasks=2"]
    assert "Finished task 1" in cli(*command, "--task=1").stdout
    assert json.loads(cli(*command, "--task=0", "--json").stdout)["complete"]
    assert tree(tmp_path / "out") == tree(tmp_path / "clean")
    assert gl.open_storage(tmp_path / "out").column_names[-1] == "width"
    assert gl.convert(tars, tmp_path / "out", **options).shards_kept == 4
    (tars / "part-003.tar").unlink()
    with pytest.raises(ShardExistsError, match="have changed"):
        gl.convert(tars, tmp_path / "out", **options)
    (tars / "stats.json").write_text("{}")
    assert gl.convert(tars, tmp_path / "out", overwrite=True, **options).shards_kept == 3


@pytest.mark.parametrize("flag", ["", "z", "j", "J"])
def test_what_the_tar_command_packs(tmp_path, flag):
    for name in ["a.JPG", "a.cls", "._a.JPG", "deep/b.JPG", "deep/b.cls", "README"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(b"\xef\xbb\xbf7\r\n" if name == "a.cls" else b"7\r\n")
    names = ["./a.JPG", "./._a.JPG", "./a.cls", "./README", "./deep"]
    run("tar", f"-c{flag}f", tmp_path / "packed", "-C", tmp_path / "in", *names)
    gl.convert(tmp_path / "packed", tmp_path / "out", layout="webdataset")
    assert records(tmp_path / "out") == [{"__key__": key, "jpg": b"7\r\n", "cls": 7} for key in ("./a", "./deep/b")]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstandard)])
def test_every_stream_of_a_compressed_tar_is_read(tmp_path, suffix, library):
    first, second = (library.compress(tar_of([(f"{key}.bin", b"1")])) for key in "ab")
    (path := tmp_path / f"a.tar.{suffix}").write_bytes(first + second)
    assert gl.convert(path, tmp_path / "whole").documents == 2
    path.write_bytes(first + second[:-4])
    with pytest.raises(RecordError, match="truncated"):
        gl.convert(path, tmp_path / "cut")


def test_names_never_become_paths(tmp_path):
    (secret := tmp_path / "secret").write_text("Mine")
    members = [("../up.bin", b"1"), (f"{tmp_path}/root.bin", b"2"), ("link.bin", str(secret)), ("\udcff.bin", b"3")]
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    with pytest.raises(RecordError, match="a.tar, line 3: its 'bin' is a link"):
        gl.convert(tmp_path / "a.tar", tmp_path / "out")
    assert gl.convert(tmp_path / "a.tar", tmp_path / "out", on_error="skip").skipped == 1
    assert [record["__key__"] for record in records(tmp_path / "out")] == ["../up", f"{tmp_path}/root", "\\xff"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "out", "secret"]


def test_a_damaged_tar_never_passes_for_a_shorter_one(tmp_path):
    data = tar_of([(f"{n}.bin", random.Random(n).randbytes(600)) for n in range(4)])
    packed = gzip.compress(data, 0)
    damaged = [data[:size] for size in (0, 100, 512, 700, 1536, 1600, 3072, 6144)]
    damaged += [data[:1536] + fill * 512 + data[2048:] for fill in (b"\0", b"x")]
    damaged += [packed[:-4], packed[:600] + bytes([packed[600] ^ 1]) + packed[601:], b"Not a tar" * 100]
    for number, content in enumerate(damaged):
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(RecordError, match="a.tar is truncated(,| or) damaged"):
            gl.convert(tmp_path / "a.tar", tmp_path / str(number), on_error="skip")
    (tmp_path / "a.tar").write_bytes(data + tar_of([("4.bin", b"")]))  # As `cat` joins them.
    assert gl.convert(tmp_path / "a.tar", tmp_path / "joined").documents == 5


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"1")], "do not follow one another"),
        ([("a.jpg", b""), ("a.JPG", b"")], "twice"),
        ([("a.cls", b"cat")], "line 1: its 'cls' must be an integer"),
        ([("a.txt", b"\xff")], "must be UTF-8"),
        ([("a.json", b"[" * 100_000)], "must be JSON"),
    ],
)
def test_bad_samples(tmp_path, members, words):
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    with pytest.raises(RecordError, match=words):
        gl.convert(tmp_path / "a.tar", tmp_path / "out")


PICTURES = ["cat/1.jpg", "cat/indoors/2.png", "great dane/10.JPEG", "great dane/9.jpg", "Zèbre/1.jpg"]


@pytest.fixture
def folders(tmp_path):
    clutter = ["cat/.DS_Store", "cat/thumbs.db", "cat/1.jpg:Zone.Identifier", ".ipynb_checkpoints/1.jpg"]
    for seed, name in enumerate([*PICTURES, *clutter, "cat/@eaDir/1.jpg/small.jpg", "@eaDir/cat/small.jpg"]):
        (path := tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(seed))
    return tmp_path / "train"


@pytest.mark.parametrize("spelling", ["train", "./train/", "../{}/train", "train/**/*.*", "link", "memory"])
def test_class_folders(tmp_path, folders, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("train")
    if spelling == "memory":
        fsspec.filesystem("memory").put(str(folders), spelling := f"memory://{folders}", recursive=True)
    gl.convert(spelling.format(tmp_path.name), "out", layout="folders", workers=1)
    classes = ["Zèbre", "cat", "great dane"]
    assert attributes("out") == {"classes": {"label": classes}}
    assert records("out") == [
        {"data": (folders / id).read_bytes(), "label": classes.index(name := id.split("/")[0]), "class": name, "id": id}
        for id in sorted(PICTURES)
    ]
    storage = gl.open_storage("out")
    assert storage.where("class = 'cat'").column("id").tolist() == PICTURES[:2]
    assert storage.group_by("label")[2].column("class").tolist() == ["great dane"] * 2


def test_what_else_lies_in_class_folders(tmp_path, folders):
    (folders / "ant").mkdir()
    for name, text in {"labels.txt": "a", "cat/metadata.jsonl": "{}", "cat/empty.jpg": ""}.items():
        (folders / name).write_text(text)
    with pytest.raises(RecordError, match="empty.jpg, line 1: it must have from 1"):
        gl.convert(folders, folders / "out", layout="folders", keep=[])
    assert gl.convert(folders, folders / "out", layout="folders", keep=[], on_error="skip").documents == 5
    assert attributes(folders / "out")["classes"]["label"] == ["Zèbre", "ant", "cat", "great dane"]
    assert "label" not in gl.open_storage(folders / "out").column_names


@pytest.mark.parametrize("splits", [["photos"], ["seg_pred", "seg_train"], ["day1", "day2"]])
def test_the_folder_above_the_classes(tmp_path, folders, splits):
    for name in splits:
        shutil.copytree(folders, tmp_path / "above" / name)
    with pytest.raises(SchemaError, match=f"hold only more folders.*If the classes are {', '.join(splits)}, name"):
        gl.convert(tmp_path / "above", tmp_path / "out", layout="folders")
    gl.convert(tmp_path / "above/*/**/*.jpg", tmp_path / "out", layout="folders", workers=1)
    assert attributes(tmp_path / "out") == {"classes": {"label": splits}}


def test_a_new_class_changes_every_label(tmp_path, folders):
    gl.convert(folders, tmp_path / "out", layout="folders", shard_bytes=1, task=0, tasks=2)
    shutil.copytree(folders / "cat", folders / "dog")
    with pytest.raises(ShardExistsError, match="classes"):
        gl.convert(folders, tmp_path / "out", layout="folders", shard_bytes=1, task=1, tasks=2)


def test_mistakes(tmp_path, folders):
    shutil.copytree(folders, tmp_path / "val")
    pytest.importorskip("pyarrow.parquet").write_table(pa.table({"label": [1]}), tmp_path / "a.parquet")
    for source, options, error, words in [
        (tmp_path, {"layout": "folders"}, SchemaError, "splits, not classes"),
        (folders / "great dane", {"layout": "folders"}, DatasetNotFoundError, "holds the classes"),
        (folders, {"layout": "webdataset"}, DatasetNotFoundError, "no tar files"),
        (folders, {"layout": "arrow"}, DatasetNotFoundError, "no Arrow files"),
        (tmp_path / "a.parquet", {"layout": "arrow"}, RecordError, "Parquet, not Arrow"),
        (folders, {"layout": "folders", "eos_id": 0}, ValueError, "eos_id is for token files"),
        (folders, {"layout": "folders", "to": "megatron"}, ValueError, "to is for token files"),
        (folders, {"workers": 2}, ValueError, "workers is for the layouts"),
        (folders, {"layout": "folder"}, ValueError, "'folders'"),
    ]:
        with pytest.raises(error, match=words):
            gl.convert(source, tmp_path / "out", **options)
    assert "needs --layout folders" in cli("convert", folders, "-o", tmp_path / "out", check=False).stderr
    assert not (tmp_path / "out").exists()


@pytest.fixture
def saved(tmp_path):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "first.jpg").write_bytes(picture(0))
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "text": datasets.Value("string"),
        "score": datasets.Value("float32"),
        "ids": datasets.List(datasets.Value("int16")),
        "grid": datasets.Array2D((2, 3), "float32"),
        "boxes": {"corners": datasets.List(datasets.List(datasets.Value("uint8"))), "name": datasets.Value("string")},
        "day": datasets.Value("date32"),
    }
    rows = [
        {
            "image": {"bytes": picture(n), "path": None} if n else str(tmp_path / "first.jpg"),
            "label": n % 2,
            "text": f"Row {n}",
            "score": n / 10,
            "ids": [1, None] if n == 8 else None if n == 9 else list(range(n)),
            "grid": np.full((2, 3), n),
            "boxes": {"corners": [[n, 1], [2]], "name": None},
            "day": datetime.date(2020, 1, n + 1),
        }
        for n in range(10)
    ]
    datasets.Dataset.from_list(rows, datasets.Features(features)).save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.load_from_disk(tmp_path / "saved").map(lambda _: {"text": "cached"})
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    return tmp_path / "saved"


@pytest.mark.slow
def test_what_datasets_saves(tmp_path, saved):
    gl.convert(saved, tmp_path / "out")
    rows = records(tmp_path / "out")
    assert [row["image"] for row in rows] == [picture(n) for n in range(10)] and rows[0]["image.path"] == "first.jpg"
    expected = {"image": rows[3]["image"], "label": 1, "text": "Row 3", "score": np.float32(0.3)}
    expected |= {"ids": np.arange(3, dtype="i2"), "grid": np.full((2, 3), 3, "f4"), "day": datetime.date(2020, 1, 4)}
    expected["boxes"] = {"corners": [np.array([3, 1], "u1"), np.array([2], "u1")], "name": None}
    assert {name: repr(value) for name, value in rows[3].items()} == {k: repr(v) for k, v in expected.items()}
    assert (rows[0]["ids"].shape, rows[8]["ids"], rows[9]["ids"]) == ((0,), [1, None], None)
    assert attributes(tmp_path / "out") == {"classes": {"label": ["cat", "dog"]}}
    assert gl.open_storage(tmp_path / "out").column("label").tolist() == [0, 1] * 5
    python("import sys, guideloom; guideloom.convert(*sys.argv[1:])", saved, tmp_path / "without datasets")
    assert tree(tmp_path / "without datasets") == tree(tmp_path / "out")
    gl.convert(saved, tmp_path / "scored", layout="arrow", keep="score")
    assert gl.open_storage(tmp_path / "scored").where("score >= 0.7").column("record").tolist() == [7, 8, 9]


def test_build_reads_what_datasets_saves(tmp_path, saved):
    build(saved, tmp_path / "out", keep="score")
    assert texts(tmp_path / "out") == [f"Row {n}" for n in range(10)]
    assert origins(tmp_path / "out")[5] == (str(saved / "data-00001-of-00003.arrow"), 2, None)
    assert gl.open_storage(tmp_path / "out").column("score")[7] == 0.7
    (saved / "data-00001-of-00003.arrow").unlink()
    for job in (build, gl.convert):
        with pytest.raises(FileNotFoundError, match="00001-of-00003.arrow' is missing"):
            job(saved, tmp_path / "other")


def test_splits_and_images_that_are_only_named(tmp_path):
    datasets = pytest.importorskip("datasets")
    one = datasets.Dataset.from_dict({"text": ["a"]})
    datasets.DatasetDict(train=one, test=one).save_to_disk(tmp_path / "both")
    with pytest.raises(SchemaError, match="several datasets or splits"):
        gl.convert(tmp_path / "both", tmp_path / "out")
    datasets.DatasetDict(train=one).save_to_disk(tmp_path / "one")
    assert gl.convert(tmp_path / "one", tmp_path / "out").documents == 1
    named = pa.array([{"bytes": None, "path": __file__}], datasets.Image.pa_type)
    with pytest.raises(RecordError, match="only names a file"):
        gl.convert(arrow_file(tmp_path / "a.arrow", pa.table({"image": named})), tmp_path / "named")


def arrow_file(path, table, new=pa.ipc.new_stream):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, 2)
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_of_other_tools(tmp_path, new):
    columns = {
        "id": pa.array(["c", "b", "a"]).dictionary_encode(),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12, dtype="i1").reshape(3, 2, 2)),
        "pair": pa.array([[1, 2], None, [5, 6]], pa.list_(pa.uint32(), 2)),
        "time": pa.array([1, None, 3], pa.timestamp("ns")),
    }
    with pytest.warns(UserWarning, match="1 of 3 documents have no 'time'"):
        gl.convert(arrow_file(tmp_path / "a.arrow", pa.table(columns), new), tmp_path / "out", keep="time")
    _, second, third = records(tmp_path / "out")
    assert (second["pair"], second["time"], third["time"]) == (None, None, np.datetime64(3, "ns"))
    assert (third["id"], third["tensor"].tolist(), third["pair"].tolist()) == ("a", [[8, 9], [10, 11]], [5, 6])
    storage = gl.open_storage(tmp_path / "out")
    assert storage.column("time")[2] == np.datetime64(3, "ns")
    storage.join_columns(arrow_file(tmp_path / "b.arrow", pa.table({"id": ["b", "a", "c"], "rank": [1, 2, 3]}), new))
    assert storage.column("rank").tolist() == [3, 1, 2]


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("job", [build, gl.convert])
def test_damaged_arrow_never_passes_for_less(tmp_path, new, job):
    file = arrow_file(tmp_path / "a.arrow", pa.table({"text": ["abc", "de", "fgh", "ij"]}), new)
    data = file.read_bytes()
    wild = data.replace(np.array([0, 3, 5], "<i4").tobytes(), np.array([0, 2**30, 5], "<i4").tobytes())
    for content in [*(data[:size] for size in range(8, len(data), 40)), data[:-8], wild]:
        file.write_bytes(content)
        with pytest.raises(RecordError, match="a.arrow is truncated, damaged or not Arrow"):
            job(file, tmp_path / "out", on_error="skip")


def class_folders(root, images):
    for name, seed in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture(seed))
    return root


def test_copies_of_an_image_are_found_and_held_out_together_whatever_their_names(tmp_path):
    images = {f"cat/{'x' * copy}{seed}.jpg": seed for seed in range(12) for copy in range(3)} | {"dog/0.jpg": 0}
    source = class_folders(tmp_path / "photos", images)
    gl.convert(source, tmp_path / "all", layout="folders")
    assert gl.corpus.dedup(tmp_path / "all")[0].marked_documents == 24
    cli("dedup", tmp_path / "all", "--fields", "data", "--column", "same")
    assert gl.open_storage(tmp_path / "all").column("same").sum() == 25
    assert gl.corpus.dedup(tmp_path / "all", fields="data, class", column="spaced")[0].marked_documents == 24
    with pytest.raises(SchemaError, match=r"No record .* has \['jpg'\]"):
        gl.corpus.dedup(tmp_path / "all", fields="jpg", column="misspelt")
    gl.convert(source, tmp_path / "split", layout="folders", validation=0.5)
    training, held_out = (
        {bytes(each["data"]) for each in records(tmp_path / name) if each["class"] == "cat"}
        for name in ("split", "split/validation")
    )
    assert training and held_out and not training & held_out


@pytest.mark.parametrize("in_a_store", [False, True])
@pytest.mark.parametrize(
    ("training", "held_out"), [("train", "val"), ("Train", "Test"), ("train2017", "val2017"), ("seg_train", "testing")]
)
def test_a_held_out_folder_takes_the_classes_of_training(tmp_path, training, held_out, in_a_store):
    names = [f"{training}/cat", f"{training}/dog", f"{training}/owl", f"{held_out}/cat", f"{held_out}/owl"]
    root = class_folders(tmp_path / "photos", {f"{name}/a.jpg": seed for seed, name in enumerate(names)})
    if in_a_store:
        fsspec.filesystem("memory").put(str(root), root := f"memory://{root}", recursive=True)
    for split in (training, held_out):
        gl.convert(f"{root}/{split}", tmp_path / split, layout="folders", keep=[], workers=1)
    assert [(each["class"], each["label"]) for each in records(tmp_path / held_out)] == [("cat", 0), ("owl", 2)]
    assert attributes(tmp_path / held_out) == attributes(tmp_path / training)


def test_held_out_classes_that_training_lacks(tmp_path):
    class_folders(tmp_path, {"train/cat/a.jpg": 0, "val/cat/a.jpg": 1, "val/ant/a.jpg": 2, "test/elk/a.jpg": 3})
    with pytest.raises(SchemaError, match="val has the classes ant, which train beside it lacks"):
        gl.convert(tmp_path / "val", tmp_path / "a", layout="folders")
    gl.convert(tmp_path / "test", tmp_path / "b", layout="folders")
    assert attributes(tmp_path / "b") == {"classes": {"label": ["elk"]}}


def test_held_out_files_that_are_not_sorted_by_class_get_no_label(tmp_path):
    class_folders(tmp_path, {"train/cat/a.jpg": 0, "train/dog/a.jpg": 1, "val/images/a.jpg": 2})
    with pytest.raises(SchemaError, match="val has none of the classes of train beside it, only images"):
        gl.convert(tmp_path / "val", tmp_path / "out", layout="folders")


@pytest.mark.parametrize(
    ("data", "stray"), [("flac", "1.trans.txt"), ("webp", "boxes.jsonl"), ("npy", "1.json"), ("mp3", "cover.jpg")]
)
def test_files_of_another_kind_in_class_folders_are_refused(tmp_path, data, stray):
    root = class_folders(tmp_path / "in", {f"a/1.{data}": 0, f"b/1.{data}": 1, f"b/{stray}": 2})
    with pytest.raises(SchemaError, match=rf"hold .*b/{stray}, and each file .*\*\.{data}'"):
        gl.convert(root, tmp_path / "out", layout="folders")
    assert gl.convert(root / f"**/*.{{{data},{data}}}", tmp_path / "out", layout="folders", keep=[]).documents == 2


def test_an_image_in_no_class_is_refused(tmp_path):
    root = class_folders(tmp_path / "in", {"a/1.jpg": 0, "2.png": 1})
    with pytest.raises(SchemaError, match=r"2\.png lies in no class"):
        gl.convert(root, tmp_path / "out", layout="folders")
    assert gl.convert(root / "*/*", tmp_path / "out", layout="folders", keep=[]).documents == 1


def keys(path):
    return [record["__key__"] for record in records(path)]


def put_tars(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(tar_of([(f"{name.partition('.')[0]}.bin", b"1")]))


@pytest.mark.parametrize("pattern", ["{b,a}/{08..09}.tar", "{b..a}/0{8,9}.tar", "{b,a}", "{b/*,a/{08,09}}.tar"])
def test_braces_are_expanded(tmp_path, pattern):
    put_tars(tmp_path, ["a/08.tar", "a/09.tar", "b/08.tar", "b/09.tar", "c/08.tar"])
    gl.convert(tmp_path / pattern, tmp_path / "out", workers=1)
    assert keys(tmp_path / "out") == ["b/08", "b/09", "a/08", "a/09"]


@pytest.mark.parametrize("pattern", ["in", "in/*.tar"])
def test_tars_of_two_splits_are_not_merged(tmp_path, pattern):
    put_tars(tmp_path / "in", ["x-train-0.tar", "x-validation-0.tar"])
    with pytest.raises(ValueError, match=r"x-validation-0\.tar beside"):
        gl.convert(tmp_path / pattern, tmp_path / "out")


def test_a_tar_that_is_still_being_fetched_is_not_left_out(tmp_path):
    put_tars(tmp_path / "in", ["0.tar", "1.tar.part"])
    with pytest.raises(SchemaError, match=r"1\.tar\.part, which may hold records"):
        gl.convert(tmp_path / "in", tmp_path / "out")
    (tmp_path / "in/1.tar.part").rename(tmp_path / "in/1")
    assert gl.convert(tmp_path / "in/*", tmp_path / "out", layout="webdataset", workers=1).documents == 2


def test_the_cache_folder_of_datasets_gives_one_split_without_its_caches(tmp_path):
    arrow_file(tmp_path / "rows-train.arrow", pa.table({"text": ["lesson"]}))
    arrow_file(tmp_path / "cache-0123456789abcdef.arrow", pa.table({"indices": [0]}))
    gl.convert(tmp_path, tmp_path / "out", workers=1)
    assert records(tmp_path / "out") == [{"text": "lesson"}]
    arrow_file(tmp_path / "rows-test.arrow", pa.table({"text": ["exam"]}))
    with pytest.raises(ValueError, match=r"rows-test\.arrow beside"):
        gl.convert(tmp_path / "*.arrow", tmp_path / "both")


@pytest.mark.parametrize("pages", [(0, 1), (1, 2), (4, 5), (2, 4), (5, 10)])
@pytest.mark.parametrize("size", [3, 3584])
def test_zeroed_pages_of_a_tar_are_refused(tmp_path, pages, size):
    data = bytearray(tar_of([(f"{n}.bin", b"x" * size) for n in range(36 if size == 3 else 9)]))
    data[pages[0] * 4096 : pages[1] * 4096] = bytes((pages[1] - pages[0]) * 4096)
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(RecordError, match="a.tar is truncated or damaged: it has zeros"):
        gl.convert(tmp_path / "a.tar", tmp_path / "out", on_error="skip")


def test_no_sample_of_a_tar_is_left_out_for_its_name(tmp_path):
    members = [("__meta__", b"1"), ("__background__/a.jpg", b"2"), ("cat/b.jpg", b"3"), ("cat/c", b"4")]
    (tmp_path / "a.tar").write_bytes(tar_of(members))
    with pytest.raises(RecordError, match="KEY.FIELD, not 'cat/c'"):
        gl.convert(tmp_path / "a.tar", tmp_path / "out")
    assert gl.convert(tmp_path / "a.tar", tmp_path / "out", on_error="skip").skipped == 1
    assert keys(tmp_path / "out") == ["__background__/a", "cat/b"]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 2, 1)])
def test_permuted_tensors_keep_their_values(tmp_path, axes):
    values = np.arange(1030 * 24, dtype="i2").reshape(1030, 2, 3, 4).transpose(axes)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    table = pa.table({"x": pa.concat_arrays([tensors, tensors.take(pa.array([None, 1], "i4"))])})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    gl.convert(tmp_path / "a.arrow", tmp_path / "out", workers=1)
    *found, missing, last = (record["x"] for record in records(tmp_path / "out"))
    assert np.array_equal(found, values) and missing is None and np.array_equal(last, values[1])


def test_tensors_whose_permutation_is_ambiguous_are_refused(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(48).reshape(2, 2, 3, 4).transpose(0, 2, 3, 1))
    with pytest.raises(RecordError, match="permutation.*ascontiguousarray"):
        gl.convert(arrow_file(tmp_path / "a.arrow", pa.table({"x": tensors})), tmp_path / "out", on_error="skip")


def test_a_conversion_that_did_not_decode_is_not_kept(tmp_path, monkeypatch):
    pages = pa.array([[{"bytes": b"1", "path": "a.jpg"}]])
    again = partial(gl.convert, arrow_file(tmp_path / "a.arrow", pa.table({"pages": pages})), tmp_path / "out")
    with monkeypatch.context() as earlier:
        earlier.setattr("guideloom.corpus.make.from_layout._layouts.needs_decoding", lambda _: False)
        again()
    with pytest.raises(ShardExistsError, match="--overwrite"):
        again()
    assert again(overwrite=True).shards_kept == 0


def test_json_and_media_are_decoded_at_any_depth(tmp_path):
    datasets = pytest.importorskip("datasets", "5.0")
    image, named = {"bytes": picture(0), "path": None}, {"bytes": picture(1), "path": "b.jpg"}
    features = {"meta": datasets.Json(), "turns": datasets.List(datasets.Json())}
    features |= {"pages": datasets.List(datasets.Image()), "book": {"cover": datasets.Image()}}
    row = {"meta": {"score": 2}, "turns": [{"a": [1]}, 5], "pages": [image, named], "book": {"cover": named}}
    datasets.Dataset.from_list([row], datasets.Features(features)).save_to_disk(tmp_path / "saved")
    gl.convert(tmp_path / "saved", tmp_path / "out", keep="meta.score", workers=1)
    media = {"pages": [picture(0), picture(1)], "pages.path": [None, "b.jpg"]}
    assert records(tmp_path / "out") == [row | media | {"book": {"cover": picture(1), "cover.path": "b.jpg"}}]
    assert gl.open_storage(tmp_path / "out").column("score").tolist() == [2]


def test_classes_that_are_too_many_to_store_still_differ(tmp_path, monkeypatch):
    monkeypatch.setattr("guideloom.corpus.make.from_layout._convert._MAX_CLASS_BYTES", 1)
    for name in ("cat", "dog"):
        source = class_folders(tmp_path / f"{name}s", {f"{name}/a.jpg": 0})
        gl.convert(source, tmp_path / name, layout="folders", keep=[])
    assert attributes(tmp_path / "cat")["classes"]["label"] != attributes(tmp_path / "dog")["classes"]["label"]


def test_the_glob_that_leaves_out_held_out_tars_can_be_converted(tmp_path):
    for name in ("a-train-0", "a-train-1", "a-val-0"):
        (tmp_path / f"{name}.tar").write_bytes(tar_of([(f"{name}.txt", b"text")]))
    with pytest.raises(ValueError, match="Give the input as") as refusal:
        gl.convert(tmp_path, tmp_path / "out")
    assert gl.convert(str(refusal.value).split("'")[1], tmp_path / "out", workers=1).documents == 2
