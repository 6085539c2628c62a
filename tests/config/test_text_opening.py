"""`text_path` opens a file as `build` does."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile

import pytest
from corpus_support import texts

from guideloom import DataConfig, build_dataloader
from guideloom.corpus import build
from guideloom.errors import RecordError

pytest.importorskip("torch")
zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT = "".join(f"Pick {number} of the café's cloth.\n" for number in range(10_000))


@pytest.fixture
def read(tmp_path):
    def read(name, data, **settings):
        (tmp_path / name).write_bytes(data)
        (batch,) = build_dataloader(DataConfig(text_path=tmp_path / name, block_size=10**6, **settings))
        return bytes([*batch["input_ids"][0].tolist(), batch["labels"][0, -1]]).decode()

    return read


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("marked-be.txt", lambda text: f"\ufeff{text}".encode("utf-32-be")),
        ("no-suffix", lambda text: gzip.compress(text.encode())),
        ("frames.zst", lambda text: zstd.compress(text[:99].encode()) + zstd.compress(text[99:].encode())),
        ("wide.txt.xz", lambda text: lzma.compress(text.replace("\n", "\r\n").encode("utf-16"))),
    ],
)
def test_both_read_the_same_text(read, tmp_path, name, save):
    assert read(name, save(TEXT)) == TEXT
    build(tmp_path / name, tmp_path / "out")
    assert texts(tmp_path / "out") == [TEXT]


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("a.zst", zstd.compress),
        ("a.bz2", bz2.compress),
        ("a.xz", lzma.compress),
    ],
)
def test_a_truncated_file_is_an_error(read, name, compress):
    data = compress(TEXT.encode())
    assert read(name, data) == TEXT
    with pytest.raises(RecordError, match=f"{name} is .*cut short"):
        read(name, data[:-20])


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"a\rb\r\nc\n\r", "a\nb\nc\n\n"),
        ("\ufeff\ufeffab".encode(), "\ufeffab"),
        (b"x" * (2**18 - 1) + b"\r\ny", "x" * (2**18 - 1) + "\ny"),
    ],
    ids=["line ends", "two marks", "a line end across reads"],
)
def test_texts_keep_their_tokens(read, data, text):
    assert read("a.txt", data) == text


def test_what_is_not_the_text_is_named(read):
    with pytest.raises(RecordError, match="Git LFS pointer"):
        read("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0f" * 32 + b"\nsize 9\n")
    with pytest.raises(RecordError, match="line 2: a damaged character is not UTF-16"):
        read("a.txt", "a\nb\ud800c".encode("utf-16", "surrogatepass"))
    with pytest.raises(RecordError, match="a.txt.gz has no bytes"):
        read("a.txt.gz", b"")


@pytest.mark.parametrize(("text", "encoding"), [("Ткач спит", "utf-16-le"), ("loom", "utf-32-be"), ("a\0b", "utf-8")])
def test_a_file_with_nuls_needs_its_encoding(read, text, encoding):
    with pytest.raises(RecordError, match="a.txt has NUL bytes.*`encoding`"):
        read("a.txt", text.encode(encoding))
    assert read("a.txt", text.encode(encoding), encoding=encoding) == text


@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_other_packings_are_never_read_as_text(read, encoding):
    for name, data in ("a.zip", zipped(a=TEXT)), ("a.LZMA", lzma.compress(b"warp", lzma.FORMAT_ALONE)), ("a.lz4", b"x"):
        with pytest.raises(RecordError, match=f"{name} is packed.*Unpack it"):
            read(name, data, encoding=encoding)
    with pytest.raises(RecordError, match="zip or tar archive"):
        read("a.txt", zipped(a=TEXT), encoding=encoding)


def test_a_run_that_began_on_a_zip_goes_on_from_the_unpacked_file(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    first, resumed = (build_dataloader(DataConfig(text_path=tmp_path / "a.txt", block_size=50_000)) for _ in range(2))
    batches = iter(first)
    next(batches)
    with pytest.warns(UserWarning, match="text_bytes"):
        resumed.load_state_dict(first.state_dict() | {"text_bytes": len(zipped(a=TEXT))}, strict=False)
    assert next(iter(resumed))["input_ids"].equal(next(batches)["input_ids"])


@pytest.mark.parametrize(
    ("name", "data", "text", "message"),
    [
        ("a.wet", b"WARC/1.0\nWARC-Type: conversion\n", "WARC/1.0\nWARC-Type: conversion\n", "WARC or WET"),
        ("a.txt", b"<html><p>Sign in", "<html><p>Sign in", "web page"),
        ("a.jsonl", b'{"text": "warp"}', '{"text": "warp"}', "holds records"),
    ],
    ids=["warc", "html", "records"],
)
def test_a_file_that_would_be_misread_starts_no_run_but_an_old_run_goes_on(tmp_path, name, data, text, message):
    (tmp_path / name).write_bytes(data)
    loader = build_dataloader(DataConfig(text_path=tmp_path / name, block_size=99))
    for fresh in (loader, loader.dataset):
        with pytest.raises(ValueError, match=f"{message}.*guideloom build"):
            next(iter(fresh))
    loader.load_state_dict(loader.state_dict() | {"token_offset": 2})
    assert bytes(next(iter(loader))["labels"][0].tolist()).decode() == text[3:]
