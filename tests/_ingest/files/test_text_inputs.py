"""Separators, files that are not what they seem, explicit encodings, and what a build refuses to misread."""

import bz2
import csv
import gzip
import json
import lzma
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from corpus_support import jsonl, origins, prose, texts
from hypothesis import given, settings
from hypothesis import strategies as st

from guideloom.corpus import build
from guideloom.errors import RecordError, ShardExistsError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

END = "<|endoftext|>"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 4096\n"
CRAWL = "WARC/1.1\r\nWARC-Type: conversion\r\nContent-Length: 4\r\n\r\nwarp\r\n\r\n"


@pytest.fixture
def built(tmp_path):
    """Build from one file with this name and content, and return its documents."""

    def built(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        built.summary = build(tmp_path / name, built.out, **{"workers": 1, "overwrite": True, **options})
        return texts(built.out)

    built.out = tmp_path / "out"
    return built


def lines(folder):
    return [line for _, line, _ in origins(folder)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_split_on(built, encoding, newline):
    content = f"{END}\nOne.\n\nStill one.\n{END} \n Two.{END}Three.\n{END}\n\n{END}\nFour.\n"
    documents = built("a.txt", content.replace("\n", newline).encode(encoding), split_on=END)
    assert documents == ["One.\n\nStill one.", " Two.", "Three.", "Four."]
    assert lines(built.out) == [2, 6, 6, 10]


@pytest.mark.slow
@settings(max_examples=25, derandomize=True)
@given(
    documents=st.lists(st.text("aé\n<|", max_size=8).map("[{}]".format), min_size=1, max_size=4),
    separator=st.sampled_from([END, "\n=\n", "§"]),
    shift=st.integers(0, 40),
)
def test_a_separator_is_found_wherever_a_read_ends(documents, separator, shift):
    documents = ["x" * (2**18 - shift), *documents]
    content = separator.join(documents)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.txt").write_bytes(content.replace("\n", "\r\n").encode())
        build(f"{folder}/a.txt", f"{folder}/out", split_on=separator)
        assert texts(f"{folder}/out") == documents
        assert lines(f"{folder}/out")[1:] == [
            1 + content.count("\n", 0, at) for at, c in enumerate(content) if c == "["
        ]


def test_a_bad_story_spoils_no_other(built):
    stories = [b"first", b"long\n" * 200_000, b"caf\xe9", b"x" * 100, b"y" * 101, b"last"]
    data = f"\n{END}\n".encode().join(stories)
    assert built("a.txt", data, split_on=END, max_record_bytes=100, on_error="skip") == ["first", "x" * 100, "last"]
    assert [bad.line for bad in built.summary.bad_records] == [3, 200_005, 200_009]
    assert lines(built.out) == [1, 200_007, 200_011]


@pytest.mark.parametrize(
    "options", [{"split_on": ""}, {"split_on": b"x"}, {"split_text": "line"}, {"format": "jsonl"}, {"chat": True}]
)
def test_split_on_refuses_what_it_cannot_do(built, options):
    with pytest.raises((ValueError, TypeError), match="split_on"):
        built("a.txt", "a", **{"split_on": END, **options})


def test_split_on_is_a_setting_of_the_build_only_when_given(built):
    built("a.txt", "a---b", split_on="---")
    with pytest.raises(ShardExistsError, match="split_on was '---'"):
        build(built.out.parent / "a.txt", built.out)
    built("a.txt", "a---b")
    assert "split_on" not in json.loads((built.out / "build/settings.json").read_text())


def test_a_separator_that_no_file_has_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("a---b")
    inputs = [tmp_path / "a.txt", jsonl(tmp_path / "b.jsonl", ["c===d"] * 9)]
    build(inputs, tmp_path / "some", split_on="---")
    with pytest.raises(RecordError, match="nothing was split"):
        build(inputs, tmp_path / "none", split_on="===", shard_bytes=60, workers=1)


@pytest.mark.parametrize(
    ("content", "marker"),
    [(f"a\nb\n{END}\nc", END), (f"a\n\nThe end.{END}Once", END), ("a\nb\n</s>\nc", "</s>")],
)
@pytest.mark.parametrize("unit", ["file", "paragraph", "line"])
def test_a_separator_is_not_learned_as_text_unless_the_user_says_so(built, content, marker, unit):
    with pytest.raises(RecordError, match=re.escape(f"a.txt, line 3: {marker} would") + ".*--split-on.*--format text"):
        built("a.txt", content, split_text=unit, on_error="skip")
    with pytest.warns(UserWarning, match=re.escape(f"--split-on '{marker}'")):
        assert marker in "".join(built("a.txt", content, split_text=unit, format="text"))


def test_text_that_only_mentions_a_separator_gets_no_warning(built):
    content = f'eos = "{END}"\nThe token {END} ends a text.\n<s>struck out</s>\n'
    assert built("a.txt", content) == [content]


@pytest.mark.parametrize("how", ["processes", "executor", "tasks"])
def test_workers_warn_the_user_once(tmp_path, how):
    inputs = [tmp_path / f"{number}.txt" for number in range(4)]
    for path in inputs:
        path.write_text(f"a\n{END}\nb")
    with ProcessPoolExecutor(1) as pool:
        options = {"processes": {"workers": 2}, "executor": {"executor": pool}, "tasks": {"task": 1, "tasks": 2}}[how]
        if how == "tasks":
            with pytest.warns(UserWarning, match="1 more"):
                build(inputs, tmp_path / "out", shard_bytes=1, workers=1, task=0, tasks=2, format="text")
        with pytest.warns(UserWarning, match=r"0\.txt, line 2: .*--split-on.* 3 more") as caught:
            build(inputs, tmp_path / "out", shard_bytes=1, format="text", **options)
    assert [warning.filename for warning in caught if warning.category is UserWarning] == [__file__]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.json", "a.parquet", "a.jsonl.zst"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "Git LFS"),
        (POINTER.replace("\n", "\r\n"), "Git LFS"),
        ("/annex/objects/MD5E-s9--0f.txt\n", "git-annex"),
    ],
    ids=["lfs", "crlf", "annex"],
)
def test_a_pointer_is_named(built, name, content, message):
    with pytest.raises(RecordError, match=f"{name} is a {message} pointer"):
        built(name, content, on_error="skip")


def test_a_text_about_pointers_is_a_document(built):
    assert built("a.txt", POINTER + "That is what one looks like.")


@pytest.mark.parametrize(
    ("name", "data"), [("a.warc", CRAWL), ("a.wet.gz", gzip.compress(CRAWL.encode()))], ids=["warc", "wet"]
)
def test_a_web_archive_is_named(built, name, data):
    with pytest.raises(RecordError, match=f"{name} is a WARC or WET archive"):
        built(name, data, on_error="skip")
    assert built(name, data, format="text") == [CRAWL.replace("\r", "")]


def test_rows_that_stray_quotes_join_are_refused(built):
    rows = ["plain", '"Beat it evenly.', "Change the shed.", 'Stop at 12"', "last"]
    content = "id\ttext\n" + "".join(f"r{number}\t{row}\n" for number, row in enumerate(rows))
    for format in (None, "tsv"):
        with pytest.raises(RecordError, match="a.tsv, line 3: quotes join.*tsv-unquoted.*--format csv"):
            built("a.tsv", content, format=format, on_error="skip")
    with pytest.warns(UserWarning, match="line 3: with --format csv"):
        assert len(built("a.tsv", content, format="csv")) == 3
    assert built("a.tsv", content, format="tsv-unquoted") == rows
    with pytest.raises(RecordError, match="a.csv, line 2: quotes join"):
        built("a.csv", 'id,text\n1,"Beat it\n2,Stop at 12"\n')
    with pytest.raises(RecordError, match="line 2: its quotes.*tsv-unquoted"):
        built("a.tsv", 'id\ttext\n1\t"Beat it\n2\tand "stop" there\n')


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_texts_of_several_lines_in_a_table_get_no_warning(tmp_path, name, delimiter):
    documents = ["def weave():\n\treturn 1", "Dear Ann\nwell, it tore", "one\n\ntwo"]
    with (tmp_path / name).open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(documents)])
    build(tmp_path / name, tmp_path / "out")
    assert texts(tmp_path / "out") == documents


@pytest.mark.parametrize(
    ("text", "saved_as", "given"),
    [
        ("a\0b\0c\0", "utf-8", "utf-8"),
        ("\0a\0é", "cp1252", "cp1252"),
        ("一一 loom", "utf-16-be", "utf-16-be"),
        ("a\0b\0", "utf-16-le", "utf-16-le"),
        ("織機", "utf-16-le", "utf-16-le"),
        ("loom", "utf-16", "utf-16"),
        ("loom", "utf-8-sig", "utf-8-sig"),
    ],
)
def test_a_given_encoding_is_used(built, text, saved_as, given):
    assert built("a.txt", text.encode(saved_as), encoding=given) == [text]


@pytest.mark.parametrize("saved_as", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "Ткач спит", {}),
        ("a.txt", "Ткач спит\n", {"split_text": "line", "on_error": "skip"}),
        ("a.csv", "text\nТкач спит\n", {}),
        ("a.jsonl", '{"text": "Ткач спит"}\n', {"on_error": "skip"}),
    ],
)
def test_a_wide_encoding_without_a_mark_must_be_named(built, saved_as, name, content, options):
    with pytest.raises(RecordError, match=f"{name}, line 1: it has NUL bytes.*--encoding"):
        built(name, content.encode(saved_as), **options)
    with pytest.raises(RecordError, match=f"must name the order of bytes: {saved_as[:6]}-le"):
        built(name, content.encode(saved_as), encoding=saved_as[:6], **options)
    assert built(name, content.encode(saved_as), encoding=saved_as, **options) == ["Ткач спит"]


@pytest.mark.parametrize(("name", "header"), [("a.txt", "warp"), ("a.csv", "text")])
def test_nuls_further_down_spoil_their_record(built, name, header):
    assert built(name, f"{header}\nweft\nlo\0\0\nend\n", split_text="line", on_error="skip")[-2:] == ["weft", "end"]
    assert [(bad.line, bad.reason[:16]) for bad in built.summary.bad_records] == [(3, "it has NUL bytes")]


@pytest.mark.parametrize(
    ("field", "cell"),
    [("input_ids", '"[7, 8]"'), ("input_ids", "[7]"), ("tokens", "7 8 9"), ("encoded", "[ 7  8 ... 10]")],
)
def test_ids_in_a_cell_are_not_tokenized_as_text(built, field, cell):
    with pytest.raises(RecordError, match=f"line 2: its '{field}' spells a list of ids.*JSON Lines"):
        built("a.csv", f"{field}\n{cell}\n", text_field=field, on_error="skip")
    assert built("a.csv", f"text\n{cell}\n") == [cell.strip('"')]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.zst", "a.parquet", "a.arrow"])
def test_a_download_without_bytes_is_refused(built, name):
    with pytest.raises(RecordError, match=f"{name} has no bytes"):
        built(name, "", on_error="skip")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "part-00003"])
@pytest.mark.parametrize(
    "page",
    ["\n<!DOCTYPE html>\n<p>Sign in", '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code>', "Entry not found"],
    ids=["html", "bucket", "hub"],
)
def test_a_servers_page_in_the_place_of_data_is_refused(built, name, page):
    with pytest.raises(RecordError, match=f"{name} is a web page.*--format text"):
        built(name, page, on_error="skip")


def test_a_web_page_that_is_meant_is_a_document(built):
    assert built("a.html", "<html>Hello") == built("a.txt", "<html>Hello", format="text") == ["<html>Hello"]


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_against_the_given_encoding_is_reported(built, saved_as):
    with pytest.warns(UserWarning, match="byte-order mark says utf-.*--encoding cp1252"):
        assert built("a.txt", "café".encode(saved_as), encoding="cp1252") == ["café"]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("at", [0, 20])
def test_damage_in_a_later_stream_does_not_pass_for_the_end(built, compress, at):
    first, second = compress(b"warp\n" * 100_000), bytearray(compress(" ".join(prose(20)).encode()))
    assert built("a", first + bytes(4) + second + bytes(4)) == ["warp\n" * 100_000 + " ".join(prose(20))]
    second[at] ^= 0xFF
    with pytest.raises(RecordError, match="truncated or damaged"):
        built("a", first + second)


def test_zstd_with_a_large_window(built):
    zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    data = compressor.compress(b"warp") + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.ZstdDecompressor().decompress(data, 1)
    assert built("a.txt.zst", data) == ["warp"]
