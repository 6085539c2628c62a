"""Inputs and outputs at URLs, on servers that the tests run on loopback."""

import asyncio
import gzip
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, cycle, repeat

import aiohttp
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import jsonl, origins, prose, texts, tree
from remote.servers import Front
from support import cli, free_port

from guideloom.corpus import build
from guideloom.errors import ReadError, ShardExistsError

TEXTS = prose(100)
SIGNED = "/it%27s.jsonl?type=text%2Fplain&name%2A=%27a%27&signature=%7Ez"


@pytest.fixture
def folder(tmp_path):
    jsonl(tmp_path / "in/a.jsonl", TEXTS[:60])
    pq.write_table(pa.table({"text": TEXTS[60:99]}), tmp_path / "in/b.parquet", row_group_size=10)
    (tmp_path / "in/c.txt.gz").write_bytes(gzip.compress(TEXTS[99].encode()))
    return tmp_path / "in"


@pytest.mark.slow
def test_from_s3_to_s3(tmp_path, folder):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    try:
        options = {"endpoint_url": f"http://127.0.0.1:{port}"}
        store = fsspec.filesystem("s3", **options)
        store.mkdir("corpus")
        store.put(str(folder), "corpus/in", recursive=True)
        settings = {"storage_options": options, "shard_bytes": 3000, "workers": 2}
        summary = build("s3://corpus/in", "s3://corpus/in/out", **settings)
        assert texts("s3://corpus/in/out", storage_options=options) == TEXTS
        assert build("s3://corpus/in/", "s3://corpus/in/out", **settings).shards_kept == summary.shards > 3
        build("s3://corpus/in/*.jsonl", tmp_path / "out", **settings)
        assert origins(tmp_path / "out") == [("s3://corpus/in/a.jsonl", line, None) for line in range(1, 61)]
        store.pipe("corpus/in/a.jsonl", (folder / "a.jsonl").read_bytes().replace(b"warp", b"weft"))
        with pytest.raises(ShardExistsError, match="have changed"):
            build("s3://corpus/in/*.jsonl", tmp_path / "out", **settings)
    finally:
        server.stop()


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.path.startswith("/private") and self.headers.get("X-Key") != "open":
            return self.send_error(403)
        if self.path == "/moved":
            self.send_response(302)
            self.send_header("Location", SIGNED)
            return self.end_headers()
        if self.path.startswith("/it") and self.path != SIGNED:
            return self.send_error(403)
        return super().send_head()

    def copyfile(self, source, destination):
        time.sleep(0.5 * self.path.startswith("/slow"))
        super().copyfile(source, destination)


@pytest.fixture
def root(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_web_server_without_ranges_and_a_signed_link(tmp_path, root):
    links = [f"{root}/{name}?signature=hush-hush" for name in ("a.jsonl", "c.txt.gz")]
    build(links, tmp_path / "out", shard_bytes=3000, workers=2)
    with pytest.raises(FileNotFoundError, match="absent.jsonl") as caught:
        build(f"{root}/absent.jsonl?signature=hush-hush", tmp_path / "none")
    assert texts(tmp_path / "out") == [*TEXTS[:60], TEXTS[99]]
    assert origins(tmp_path / "out")[0] == (f"{root}/a.jsonl", 1, None)
    assert "hush" not in f"{tree(tmp_path / 'out')}{caught.value}"


@pytest.mark.parametrize("path", [SIGNED, "/moved", "/é 1.jsonl?a=é 1"])
def test_a_link_is_sent_as_it_was_signed(tmp_path, folder, root, path):
    for name in ("it's.jsonl", "é 1.jsonl"):
        jsonl(folder / name, ["a"])
    build(root + path, tmp_path / "out")
    assert texts(tmp_path / "out") == ["a"]


def test_a_refusal_is_named_and_options_can_be_keyed_by_protocol(tmp_path, folder, root):
    jsonl(folder / "private.jsonl", ["a"])
    with pytest.raises(ReadError, match="private.jsonl cannot be read: the server answered 403") as caught:
        build(f"{root}/private.jsonl?signature=hush-hush", tmp_path / "out")
    assert "hush" not in str(caught.value)
    options = {"s3": {"anon": True}, "http": {"headers": {"X-Key": "open"}}}
    build(f"{root}/private.jsonl", tmp_path / "out", storage_options=options)
    assert texts(tmp_path / "out") == ["a"]


@pytest.mark.parametrize("path", ["", "/more", "/more/"])
def test_a_web_folders_page_is_no_document(tmp_path, folder, root, path):
    jsonl(folder / "more/a.jsonl", ["a"])
    with pytest.raises(ReadError, match="URL of each file"):
        build(root + path, tmp_path / "out")


@pytest.mark.slow
def test_a_download_may_outlast_aiohttps_limit(tmp_path, folder, root, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))  # For its five minutes.
    fsspec.get_filesystem_class("http").clear_instance_cache()
    jsonl(folder / "slow.jsonl", ["a"])
    build(f"{root}/slow.jsonl", tmp_path / "out")
    assert texts(tmp_path / "out") == ["a"]


@pytest.fixture
def front(folder):
    with Front(folder=folder) as front:
        yield front


@pytest.fixture
def no_pauses(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _, *result: sleep(0, *result))


@pytest.mark.parametrize("fault", ["503", "429", "reset", "cut"])
@pytest.mark.parametrize("shard_bytes", [None, 3000])
def test_a_passing_fault_at_any_request_changes_nothing(tmp_path, front, no_pauses, fault, shard_bytes):
    links = [f"http://127.0.0.1:{front.port}/{name}" for name in ("a.jsonl", "b.parquet", "c.txt.gz")]
    build(links, tmp_path / "calm", shard_bytes=shard_bytes, workers=1)
    faults = cycle([fault, fault, None])  # Twice, since fsspec tries a GET after a HEAD that failed.
    front.fault_for = lambda _: next(faults)
    build(links, tmp_path / "out", shard_bytes=shard_bytes, workers=1)
    assert texts(tmp_path / "out") == TEXTS
    assert tree(tmp_path / "out") == tree(tmp_path / "calm")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "short"])
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(tmp_path, folder, front, fault, has_ranges):
    many = prose(20_000)
    size = jsonl(folder / "big.jsonl", many).stat().st_size
    faults = chain([None, fault], repeat(None if has_ranges else "no range"))  # The first only looks at one record.
    front.fault_for = lambda seen: next(faults) if seen.method == "GET" else None
    build(f"http://127.0.0.1:{front.port}/big.jsonl", tmp_path / "out", shard_bytes=size)
    assert texts(tmp_path / "out") == many
    assert sum(seen.method == "GET" and not seen.start for seen in front.seen) == (2 if has_ranges else 3)


def test_a_lasting_fault_is_named_and_never_taken_for_a_server_without_ranges(tmp_path, front, no_pauses):
    front.fault_for = lambda seen: "503" if seen.start else None
    with pytest.raises(ReadError, match="a.jsonl cannot be read: the server answered 503"):
        build(f"http://127.0.0.1:{front.port}/a.jsonl", tmp_path / "out", shard_bytes=3000)
    assert sum(seen.start > 0 for seen in front.seen) == 11


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_glob_takes_hidden_files_only_if_it_spells_the_dot(tmp_path, protocol):
    root = f"{protocol}://{tmp_path}/.cache"
    for name in ("a.txt", ".a.txt.crc", ".git/HEAD", "Thumbs.db"):
        with fsspec.open(f"{root}/{name}", "w") as file:
            file.write(name)
    for pattern, expected in {"*": "a.txt", "**": "a.txt", ".a*": ".a.txt.crc"}.items():
        build(f"{root}/{pattern}", tmp_path / "out", overwrite=True)
        assert texts(tmp_path / "out") == [expected]


def test_the_files_of_a_folder_are_named_without_its_password(tmp_path):
    url = f"memory://ann:hush-hush@{tmp_path.name}"
    with fsspec.open(f"{url}/a.txt", "w") as file:
        file.write("a")
    build(url, tmp_path / "out")
    assert origins(tmp_path / "out") == [(f"memory:///{tmp_path.name}/a.txt", 1, None)]


def test_the_command_line_shows_no_secret_in_a_url_that_it_cannot_use(tmp_path, folder):
    url = "memory://ann:hush-hush@bucket/chat.jinja?token=hush-hush"
    failure = cli("build", folder, "-o", tmp_path / "out", "--chat", "--chat-template", url, check=False)
    assert failure.returncode == 1 and "template" in failure.stderr and "hush" not in failure.stderr


def test_into_memory(tmp_path, folder):
    url = f"memory://{tmp_path.name}"
    build(folder, url, shard_bytes=3000, validation=0.3)
    assert sorted(texts(url) + texts(f"{url}/validation")) == sorted(TEXTS)
