"""What downloads, uploads and other programs leave among the inputs."""

import gzip
import json
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from corpus_support import jsonl, prose, texts
from support import free_port

from guideloom.corpus import build
from guideloom.errors import RecordError

TEXTS = prose(100)
LINES = [json.dumps({"text": text}).encode() + b"\n" for text in TEXTS]
WHOLE = b"".join(LINES)


@pytest.fixture(scope="module")
def bucket():
    """A function that stores objects under their exact keys, and the options that reach them."""
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{port}"
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b")
    client.create_bucket(Bucket="markers")

    def put(objects):
        for key, data in objects.items():
            client.put_object(Bucket="markers", Key=key, Body=data)

    yield put, {"endpoint_url": endpoint, "key": "a", "secret": "b"}
    client.close()
    server.stop()


def build_quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return build(*arguments, workers=1, **options)


def test_folder_markers_give_no_warning(tmp_path, bucket):
    put, options = bucket
    put({"a/": b"", "a/x.parquet/": b"", "a/x.parquet/1.jsonl": LINES[0], "a/y": b"", "a/y/z/2.jsonl": LINES[1]})
    build_quietly("s3://markers/a", tmp_path / "out", storage_options=options)
    assert texts(tmp_path / "out") == TEXTS[:2]


@pytest.mark.parametrize("given", ["b", "b/", "b*"])
def test_a_marker_does_not_hide_its_folder(tmp_path, bucket, given):
    put, options = bucket
    put({"b": b"", "b/1.jsonl": WHOLE, "empty.jsonl": b""})
    build_quietly([f"s3://markers/{given}", "s3://markers/empty.jsonl"], tmp_path / "out", storage_options=options)
    assert texts(tmp_path / "out") == TEXTS


@pytest.mark.parametrize("name", ["b.jsonl.gz", "b.txt.zst", "b.parquet"])
def test_a_download_that_never_began_is_refused(tmp_path, name):
    jsonl(tmp_path / "in/a.jsonl", TEXTS)
    (tmp_path / "in" / name).touch()
    with pytest.raises(RecordError, match=f"{name}.*no bytes"):
        build(tmp_path / "in", tmp_path / "out")


def test_a_compressed_file_of_nothing_is_just_empty(tmp_path):
    jsonl(tmp_path / "in/a.jsonl", TEXTS)
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress(b""))
    assert build_quietly(tmp_path / "in", tmp_path / "out").empty == 1


@pytest.mark.parametrize("name", ["a.jsonl.part", "a.jsonl.bak", "a.jsonl.crdownload", "_temporary/0/a.jsonl"])
def test_partial_files_and_backups_are_refused(tmp_path, name):
    jsonl(tmp_path / "in/a.jsonl", TEXTS)
    leftover = jsonl(tmp_path / "in" / name, TEXTS[:3])
    with pytest.raises(ValueError, match=name):
        build(tmp_path / "in", tmp_path / "out")
    assert build_quietly(leftover, tmp_path / "alone").documents == 3


def test_a_link_to_nothing_is_named_as_one(tmp_path):
    jsonl(tmp_path / "in/a.jsonl", TEXTS)
    (tmp_path / "in/b.jsonl").symlink_to("../blobs/1f")
    with pytest.raises(FileNotFoundError, match=r"b\.jsonl is a link to \.\./blobs/1f"):
        build(tmp_path / "in", tmp_path / "out")


class Encoded(BaseHTTPRequestHandler):
    """Labels its one body as gzip whatever was asked for, as a bucket does for an object with that metadata."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), Encoded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def url_of(name, body):
            server.body = body
            return f"http://127.0.0.1:{server.server_port}/{name}"

        yield url_of
        server.shutdown()


@pytest.mark.parametrize(("name", "layers"), [("a.jsonl", 1), ("a.jsonl.gz", 1), ("a.jsonl.gz", 2)])
def test_gzip_that_is_labelled_as_a_content_encoding(tmp_path, serve, name, layers):
    body = gzip.compress(WHOLE if layers == 1 else gzip.compress(WHOLE))
    build_quietly(serve(name, body), tmp_path / "out")
    assert texts(tmp_path / "out") == TEXTS


def test_a_truncated_content_encoding_is_an_error(tmp_path, serve):
    body = gzip.compress(" ".join(TEXTS).encode())
    with pytest.raises(RecordError, match="truncated"):
        build(serve("a.txt", body[: len(body) // 2]), tmp_path / "out")


def test_reading_to_the_end_of_a_download_logs_nothing(tmp_path, serve, caplog):
    build_quietly(serve("a.jsonl.gz", gzip.compress(WHOLE)), tmp_path / "out")
    assert caplog.messages == []
