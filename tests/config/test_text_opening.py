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
    def read(name, data):
        (tmp_path / name).write_bytes(data)
        (batch,) = build_dataloader(DataConfig(text_path=tmp_path / name, block_size=10**6))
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
        ("unmarked.txt", lambda text: text.encode("utf-16-le")),
        ("unmarked-be.txt", lambda text: text.encode("utf-32-be")),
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
        ("a.lzma", lambda data: lzma.compress(data, lzma.FORMAT_ALONE)),
        ("a.zip", lambda data: zipped(a=data)),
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
        (b"a\0b\0 and a few more words", "a\0b\0 and a few more words"),
        (b"a\rb\r\nc\n\r", "a\nb\nc\n\n"),
        ("\ufeff\ufeffab".encode(), "\ufeffab"),
        (b"x" * (2**18 - 1) + b"\r\ny", "x" * (2**18 - 1) + "\ny"),
    ],
    ids=["nuls", "line ends", "two marks", "a line end across reads"],
)
def test_texts_keep_their_tokens(read, data, text):
    assert read("a.txt", data) == text


def test_what_is_not_the_text_is_named(read):
    with pytest.raises(RecordError, match="Git LFS pointer"):
        read("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0f" * 32 + b"\nsize 9\n")
    with pytest.raises(RecordError, match="line 2: a damaged character is not UTF-16"):
        read("a.txt", "a\nb\ud800c".encode("utf-16", "surrogatepass"))
    with pytest.warns(UserWarning, match="WARC"):
        read("a.wet", b"WARC/1.0\r\nWARC-Type: conversion\r\n\r\nwarp")
    with pytest.warns(UserWarning, match="only 'first' is read, and not 'second'"):
        assert read("a.zip", zipped(first="warp", second="weft")) == "warp"
