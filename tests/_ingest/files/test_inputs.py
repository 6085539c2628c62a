"""Every way in which a corpus can arrive gives the same documents, and every bad one says where it is bad."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from corpus_support import column, jsonl, origins, prose, texts
from hypothesis import given, settings
from hypothesis import strategies as st

from guideloom import open_storage
from guideloom.corpus import build
from guideloom.errors import RecordError

TEXTS = prose(60)
COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def parquet(columns, **options):
    data = io.BytesIO()
    pq.write_table(pa.table(columns), data, **options)
    return data.getvalue()


def written(format, documents):
    records = [{"id": f"d{number}", "text": text} for number, text in enumerate(documents)]
    if format == "parquet":
        return parquet(pa.Table.from_pylist(records), row_group_size=7)
    if format == "json":
        return json.dumps(records, indent=1).encode()
    if format == "jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    return table([("id", "text"), *map(dict.values, records)], "," if format == "csv" else "\t").encode()


@pytest.fixture
def built(tmp_path):
    """Build from one file with this name and content, and return the summary."""

    def built(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return build(tmp_path / name, tmp_path / "out", **{"workers": 1, "overwrite": True, **options})

    built.out = tmp_path / "out"
    return built


@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("shard_bytes", [None, 700])
def test_formats(built, format, shard_bytes):
    summary = built(f"a.{format}", written(format, TEXTS), shard_bytes=shard_bytes)
    assert texts(built.out) == TEXTS
    assert (summary.shards > 1) == bool(shard_bytes and format in ("jsonl", "parquet"))
    assert (summary.documents, summary.tokens) == (60, sum(len(text.encode()) + 1 for text in TEXTS))
    before = np.cumsum([0, *(text.count("\n") + 1 for text in TEXTS[:-1])])
    lines = {"json": range(2, 242, 4), "csv": before + 2, "tsv": before + 2}.get(format, range(1, 61))
    file = str(built.out.parent / f"a.{format}")
    assert origins(built.out) == [(file, line, f"d{number}") for number, line in enumerate(lines)]


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("format", ["jsonl", "json", "csv"])
def test_compressed_in_several_members(built, suffix, format):
    data = written(format, TEXTS)
    built(f"a.{format}.{suffix}", COMPRESS[suffix](data[:999]) + COMPRESS[suffix](data[999:]), shard_bytes=100)
    assert texts(built.out) == TEXTS


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("kept", [1, 12, 400, -1])
@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_truncation_is_always_reported(built, suffix, kept, on_error):
    with pytest.raises(RecordError, match=rf"a\.jsonl\.{suffix} is (truncated|cut short)"):
        built(f"a.jsonl.{suffix}", COMPRESS[suffix](written("jsonl", TEXTS))[:kept], on_error=on_error)


def test_truncated_parquet_and_json(built):
    with pytest.raises(RecordError, match="a.parquet is truncated"):
        built("a.parquet", written("parquet", TEXTS)[:-9], on_error="skip")
    whole = '[{"text": "a"},\n{"text": "b"}]'
    for size in range(1, len(whole)):
        with pytest.raises(RecordError, match=r"a\.json, line [12]"):
            built("a.json", whole[:size], on_error="skip")


@pytest.mark.parametrize("kind", [pa.large_string(), pa.string_view(), pa.binary(), "dictionary"], ids=str)
@pytest.mark.parametrize("row_group_size", [1, 1000])
def test_the_size_limit_counts_one_row_of_any_parquet_column(built, kind, row_group_size):
    if str(kind) == "string_view":
        pytest.importorskip("pyarrow", "21", reason="pyarrow cannot write string views to Parquet before version 21")
    values = [*TEXTS, None, "long" * 300]
    text = pa.array(values).dictionary_encode() if kind == "dictionary" else pa.array(values, kind)
    data = parquet({"text": text}, row_group_size=row_group_size)
    summary = built("a.parquet", data, max_record_bytes=1000, on_error="skip")
    assert texts(built.out) == TEXTS
    assert [(bad.line, bad.reason[:17]) for bad in summary.bad_records] == [
        (61, "its 'text' is nul"),
        (62, "it is larger than"),
    ]


def test_fields_in_a_parquet_map(built):
    pages = pa.array([{"body": "a", "url": "u"}], pa.map_(pa.string(), pa.string()))
    built("a.parquet", parquet({"page": pages}), text_field="page.body", id_field="page.url")
    assert (texts(built.out), origins(built.out)[0][2]) == (["a"], "u")


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_column_that_is_declared_as_json_is_decoded(built, suffix):
    def save(scores):
        declared = {"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""}
        item = pa.field("item", pa.string(), metadata=declared)
        schema = pa.schema([("pages", pa.list_(item)), item.with_name("meta")])
        rows = pa.table({"pages": [['{"body": "a"}'], ['{"body": "b"}']], "meta": scores}, schema)
        if suffix == "parquet":
            return parquet(rows)
        with pa.ipc.new_stream(data := io.BytesIO(), schema) as file:
            file.write(rows)
        return data.getvalue()

    options = {"text_field": "pages.0.body", "keep": "meta.score"}
    built(f"a.{suffix}", save(['{"score": 1}', '{"score": 2, "note": "x"}']), **options)
    assert (texts(built.out), open_storage(built.out).column("score").tolist()) == (["a", "b"], [1, 2])
    with pytest.raises(RecordError, match="line 2: its 'meta' is declared as JSON"):
        built(f"a.{suffix}", save(['{"score": 1}', "{"]), **options)


def test_parquet_that_cannot_be_read_names_the_cause(built):
    checked = parquet({"text": ["warp"]}, compression="none", write_page_checksum=True)
    for data, message in [
        (checked.replace(b"warp", b"weft"), "damaged.*checksum"),
        (gzip.compress(checked), "Decompress it first"),
        (parquet(pa.table([["a"], ["b"]], names=["text", "text"])), "two columns"),
        (parquet({"text": ["a", "b"], "id": pa.array([0, 2**60], pa.timestamp("us"))}), "line 2: it cannot be read"),
    ]:
        with pytest.raises(RecordError, match=rf"a\.parquet.*{message}"):
            built("a.parquet", data)


SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_files_as_people_save_them(built, name, saved):
    clean = {
        "a.jsonl": '{"text": "één"}\n{"text": "two, 🧵"}\n',
        "a.json": '[\n{"text": "één"},\n"two, 🧵"\n]\n',
        "a.csv": 'id,text\n1,één\n2,"two, 🧵"\n',
        "a.txt": "één\ntwo, 🧵\n",
    }
    built(name, SAVED[saved](clean[name]), split_text="line", shard_bytes=9)
    assert texts(built.out) == ["één", "two, 🧵"]


@pytest.mark.parametrize(
    "content",
    [
        "id;text\n1;a, b\n  \n2;c\n",
        "id\ttext\n1\ta, b\n2\tc\n",
        'Export of the text, 2025\n\nid,text\n1,"a, b"\n,\n2,c\n',
        "sep=;\nID; Text ;\n1;a, b;\n2;c;\n",
        'id, text\n1, "a, b"\nid, text\n2, c\n',
        'text\n"a, b"\nc\n',
        'Our export\ntext\n"a, b"\nc\n',
        'Export, May\nid,text\n1,"a, b"\n2,c\n',
        'Export,\nid,text\n1,"a, b"\n2,c\n',
    ],
)
def test_tables_as_spreadsheets_save_them(built, content):
    built("a.csv", content)
    assert texts(built.out) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,body\n1,a\n", r"no header with a column 'text'.*\['id', 'body'\]"),
        ("id,type,body\n1,text,a\n2,image,b\n", r"line 1: .*\['id', 'type', 'body'\] has no column 'text'"),
        (",type\n0,Text\n1,image\n", "line 1: this seems to be the header"),
        ("word\nloom\ntext\nwarp\n", "line 1: this seems to be the header"),
        ("text,text\na,b\n", "line 1: two columns"),
        ("id,text\n1,a\n2,b,c\n", "line 3: it has 3 cells, but the header has 2"),
        ('id,text\n1,"a\n2,b\n', "line 2: its quotes"),
        (b"id,text\n1,a\n2,caf\xe9\n", "line 3: .*byte 0xE9.*--encoding"),
    ],
)
def test_ambiguous_tables_name_the_cause(built, content, message):
    with pytest.raises(RecordError, match=message):
        built("a.csv", content)


def test_options_settle_what_is_ambiguous(built):
    built("a.csv", "text\ncafé €\n".encode("cp1252"), encoding="cp1252")
    assert texts(built.out) == ["café €"]
    built("a.tsv", 'id\ttext\n1\t"Go," he said\n', format="tsv-unquoted")
    assert texts(built.out) == ['"Go," he said']
    built("part-00000", '{"text": "a"}\n')
    assert texts(built.out) == ["a"]
    built("part-00000", '{"text": "a"}\n', format="text")
    assert texts(built.out) == ['{"text": "a"}\n']


def test_json_lines_without_the_text_field_are_not_taken_for_text(built):
    with pytest.raises(RecordError, match=r"line 1: it has no 'text' \(its keys are \['content'\]"):
        built("part-00000", '{"content": "a"}\r\n{"content": "b"}\r\n')
    built("notes", '{"a": 1}\nis an object.')
    assert texts(built.out) == ['{"a": 1}\nis an object.']


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow(built, writer):
    data, rows = io.BytesIO(), pa.table({"text": TEXTS})
    with writer(data, rows.schema) as file:
        file.write(rows)
    built("a.arrow", data.getvalue())
    assert texts(built.out) == TEXTS
    built("part-0", data.getvalue(), format="arrow")
    assert [line for _, line, _ in origins(built.out)] == list(range(1, 61))


def test_plain_text(built):
    content = "\ufeffone\r\n two\r\n \r\n\r\nthree\r\n"
    for unit, expected in {
        "file": [(1, "one\n two\n \n\nthree\n")],
        "paragraph": [(1, "one\n two"), (5, "three")],
        "line": [(1, "one"), (2, " two"), (5, "three")],
    }.items():
        built("a.txt", content, split_text=unit)
        assert list(zip([line for _, line, _ in origins(built.out)], texts(built.out), strict=True)) == expected
    with pytest.raises(RecordError, match="line 3: .*0xFF"):
        built("a.txt", b"a\nb\n\xff")


BAD = [
    (b'{"text": "cut', "not valid JSON"),
    (b'{"text": "a"}{"text": "b"}', "more follows"),
    (b'{"text": null}', "'text' is null"),
    (b'{"body": "a", "url": 1}', r"no 'text' \(its keys are \['body', 'url'\]"),
    (b'{"text": "a\xffb"}', "byte 0xFF"),
    (rb'{"text": "a\ud800b"}', "lone surrogate U.D800"),
    (b'{"text": 7}', "must be text or a list of token ids, not 7"),
    (b'{"text": [1, 2.5]}', "must be text or a list"),
    (b'{"text": [1, 300]}', "the id 300"),
    (b'{"messages": []}', "--chat"),
    (b"[1]", "must be a JSON object"),
    (b'{"text": "a", "x": ' + b"[" * 100 + b"]" * 100 + b"}", "nested more than 100"),
    (b'{"text": "a", "x": ' + b"[" * 40_000, "nested more than 100"),
    (b'{"text": "' + b"a" * 50_000 + b'"}', "larger than 50,000 bytes"),
]


@pytest.mark.parametrize(("line", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_record_stops_the_build(built, line, message):
    with pytest.raises(RecordError, match=rf"a\.jsonl, line 3: .*{message}.*--on-error skip"):
        built("a.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}', max_record_bytes=50_000)


@pytest.mark.parametrize("shard_bytes", [None, 9000])
def test_skipped_records_are_counted_and_listed(built, shard_bytes):
    data = b"".join(line + b'\n{"text": "good"}\n' for line, _ in BAD)
    summary = built("a.jsonl", data, on_error="skip", max_record_bytes=50_000, shard_bytes=shard_bytes)
    assert texts(built.out) == ["good"] * len(BAD)
    assert summary.skipped == len(BAD)
    assert [record.line for record in summary.bad_records] == list(range(1, 2 * len(BAD), 2))


def test_the_list_of_bad_records_is_bounded(built):
    summary = built("a.jsonl", "{}\n" * 1500 + '{"text": "a"}', on_error="skip")
    assert (summary.skipped, len(summary.bad_records)) == (1500, 1000)


def test_invalid_unicode_spoils_only_its_record(built):
    data = '{"text": "a"}\n{"text": "\ud800b"}\n{"text": "c"}\n'.encode("utf-16", "surrogatepass")
    assert [bad.line for bad in built("a.jsonl", data, on_error="skip").bad_records] == [2]
    assert texts(built.out) == ["a", "c"]
    data = parquet({"text": pa.array([b"a", b"\xff", None, b"c"]).view(pa.string())})
    assert [bad.line for bad in built("a.parquet", data, on_error="skip").bad_records] == [2, 3]
    assert texts(built.out) == ["a", "c"]


@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "parquet", "txt"])
def test_the_size_limit_can_be_raised(built, format):
    long = "long " * 200_000
    data = long if format == "txt" else written(format, [long])
    with pytest.raises(RecordError, match="larger than 1,000 bytes .raise --max-record-bytes"):
        built(f"a.{format}", data, max_record_bytes=1000)
    built(f"a.{format}", data, max_record_bytes=1_000_100)
    assert texts(built.out) == [long]


@pytest.mark.parametrize("wrap", ["{}", "[{}]"])
def test_the_depth_limit_is_exact(built, wrap):
    data = wrap.format('{"text":"a","x":[[[]]]}')
    assert built("a.json", data, max_depth=4).documents == 1
    with pytest.raises(RecordError, match="nested more than 3 levels deep .raise --max-depth"):
        built("a.json", data, max_depth=3)


def test_json_that_python_writes(built):
    built("a.jsonl", json.dumps({"text": "🧵", "score": float("nan"), "id": 2**70}))
    assert (texts(built.out), origins(built.out)[0][2]) == (["🧵"], 2**70)
    built("a.json", json.dumps({"text": "one\nfile"}, indent=2))
    assert texts(built.out) == ["one\nfile"]
    many = prose(5000)  # Several chunks of the parser, on one line.
    built("a.json", json.dumps([{"text": text} for text in many]))
    assert texts(built.out) == many


def test_nested_fields(built):
    records = [{"page": {"body": "a", "url": "u"}}]
    data = parquet(pa.Table.from_pylist(records))
    for name, content in {"a.jsonl": json.dumps(records[0]), "a.parquet": data}.items():
        built(name, content, text_field="page.body", id_field="page.url")
        assert (texts(built.out), origins(built.out)[0][2]) == (["a"], "u")
        with pytest.raises(RecordError, match=r"keys of 'page' are \['body', 'url'\]"):
            built(name, content, text_field="page.text")


def test_pretokenized_ids_end_in_one_eos(built):
    data = '{"ids": [5, 69999]}\n{"ids": [5, 7]}\n{"ids": []}\n'
    summary = built("a.jsonl", data, text_field="ids", tokenizer="ids:70000", eos_token=7)
    assert (column(built.out), summary.empty) == ([[5, 69999, 7], [5, 7]], 1)
    with pytest.raises(RecordError, match="line 1: .*takes lists of ids"):
        built("a.txt", "text", tokenizer="ids:70000", eos_token=7)


def test_empty_texts_and_files(tmp_path):
    jsonl(tmp_path / "in/a.jsonl", ["", "a", " "])
    for name in ("b.jsonl", "c.txt", "d.csv"):
        (tmp_path / "in" / name).touch()
    summary = build(tmp_path / "in", tmp_path / "out", workers=8, shard_bytes=20)
    assert (texts(tmp_path / "out"), summary.empty, summary.skipped) == (["a", " "], 4, 0)


def test_folders_and_globs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/b.jsonl", "in/a/[x].jsonl", "in/.git/c.jsonl", "more.jsonl"):
        jsonl(Path(name), [name])
    Path("in/README.md").write_text("About")
    Path("in/a/loop").symlink_to(tmp_path / "in")
    for _ in range(2):  # The second run must not take the first one's output for input.
        build(["more.jsonl", "in", "in/b*"], "in/out")
        expected = ["more.jsonl", "in/a/[x].jsonl", "in/b.jsonl"]
        assert texts("in/out") == [file for file, _, _ in origins("in/out")] == expected
    build(Path("in").glob("*.jsonl"), "other")
    assert texts("other") == ["in/b.jsonl"]
    with pytest.raises(FileNotFoundError, match=r"in/\*.csv"):
        build("in/*.csv", "nothing")
    with pytest.raises(FileNotFoundError, match=r"iter\(texts\)"):
        build(["A text, not a path."], "nothing")
    assert not Path("nothing").exists()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("given", ["in", "in/*", "in/**"])
def test_what_describes_the_records_is_no_document(tmp_path, given):
    jsonl(tmp_path / "in/data/readmes.jsonl", ["a"])
    notes = "readme.md README_zh.md LICENSE-APACHE LICENSE-2.0.txt NOTICE CITATION.cff CHANGELOG.md"
    for name in (*notes.split(), "SHA256SUMS", "checksums.txt", "a.jsonl.md5", "_committed_4711"):
        (tmp_path / "in" / name).write_text("About")
    jsonl(tmp_path / "in/license_en.jsonl", ["b"])
    (tmp_path / "in/notice-7.txt").write_text("c")
    build(tmp_path / given, tmp_path / "out")
    assert texts(tmp_path / "out") == ["a", "b", "c"]


@pytest.mark.parametrize("spelling", ["~", "file://{}"])
def test_tokens_are_never_read_as_text(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    jsonl(tmp_path / "a.jsonl", ["some text"])
    for kept in (0, 1):
        assert build(tmp_path, f"{spelling.format(tmp_path)}/out").shards_kept == kept
    with pytest.raises(ValueError, match=r"out.0000000\.\w+\.rows belongs to a GuideLoom dataset"):
        build(tmp_path, tmp_path / "other", on_error="skip")


def test_iterables(tmp_path):
    def items():
        reused = {"unrelated": lambda: None}
        for number, text in enumerate(TEXTS):
            reused.update(text=text, id=number)
            yield reused
        yield from ("bare", np.array([104, 105]), b"bytes", None, "\ud800", {"body": 1}, object())

    summary = build(items(), tmp_path, shard_bytes=1000, workers=2, on_error="skip")
    assert texts(tmp_path) == [*TEXTS, "bare", "hi", "bytes"]
    assert origins(tmp_path)[:60] == [(None, number + 1, number) for number in range(60)]
    assert [(bad.file, bad.line) for bad in summary.bad_records] == [(None, line) for line in range(64, 68)]
    assert summary.shards > 3


@pytest.mark.slow
@settings(max_examples=25)
@given(
    documents=st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1, max_size=6),
    format=st.sampled_from(["jsonl", "json", "csv", "tsv", "parquet"]),
    shard_bytes=st.integers(20, 200),
)
def test_any_unicode_survives_any_cut(documents, format, shard_bytes):
    documents.append("\ufeff \u2028\x85\r\n\x00\x1a\uffff ")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"a.{format}")).write_bytes(written(format, documents))
        build(file, f"{folder}/out", shard_bytes=shard_bytes, workers=1, encoding="utf-8")
        assert texts(f"{folder}/out") == documents


def test_a_cut_at_every_byte_keeps_lines_and_their_numbers(built):
    built("a.txt", "\ufeffa\n\nbc\nd\r\nefg\nh", split_text="line", shard_bytes=1)
    assert texts(built.out) == ["a", "bc", "d", "efg", "h"]
    assert [line for _, line, _ in origins(built.out)] == [1, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "options",
    [
        {"validation": 1},
        {"validation": float("nan")},
        {"workers": 0},
        {"task": 1},
        {"task": 2, "tasks": 2},
        {"on_error": "ignore"},
        {"format": "xml"},
        {"encoding": "rot13"},
        {"max_depth": 10_000},
        {"eos_token": 257},
        {"text_field": ""},
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(built, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        built("a.txt", "a", **options)
    assert not built.out.exists()
