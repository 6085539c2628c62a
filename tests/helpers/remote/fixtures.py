"""Every test that takes `site` runs over HTTP and on each S3 server, and one that takes `bucket` on the latter."""

import os
import shutil
import uuid
from importlib.util import find_spec

import pytest
from remote import servers

from guideloom import open_storage


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with servers.moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    if not shutil.which("weed"):
        refuse = pytest.fail if os.environ.get("GUIDELOOM_REQUIRE_SEAWEEDFS") == "1" else pytest.skip
        refuse("SeaweedFS's `weed` is not on PATH. .ci/run shows how to install it.")
    with servers.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    if not shutil.which("azurite-blob") or not find_spec("adlfs"):
        refuse = pytest.fail if os.environ.get("GUIDELOOM_REQUIRE_AZURITE") == "1" else pytest.skip
        refuse("`azurite-blob` is not on PATH, or adlfs is not installed. .ci/run shows how to install them.")
    with servers.azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


class Site:
    """A new, empty folder on a server, reached through a front."""

    def __init__(self, front, server=None):
        self.front, self.server, self.prefix = front, server, uuid.uuid4().hex
        self.url = f"s3://bucket/{self.prefix}" if server else f"http://127.0.0.1:{front.port}/{self.prefix}"
        self.options = servers.s3_options(front.port) if server else {"headers": {"Authorization": servers.SECRET}}

    def put(self, name, data):
        if self.server:
            self.server.client.put_object(Bucket="bucket", Key=f"{self.prefix}/{name}", Body=data)
        else:
            (self.front.folder / self.prefix).mkdir(parents=True, exist_ok=True)
            (self.front.folder / self.prefix / name).write_bytes(data)

    def delete(self, name):
        if self.server:
            self.server.client.delete_object(Bucket="bucket", Key=f"{self.prefix}/{name}")
        else:
            (self.front.folder / self.prefix / name).unlink()

    def upload(self, folder):
        for path in folder.iterdir():
            self.put(path.name, path.read_bytes())

    def files(self):
        client, start = self.server.client, f"{self.prefix}/"
        keys = [entry["Key"] for entry in client.list_objects_v2(Bucket="bucket", Prefix=start).get("Contents", [])]
        return {key.removeprefix(start): client.get_object(Bucket="bucket", Key=key)["Body"].read() for key in keys}

    def open(self, backend=None, name=None, **options):
        url = f"{self.url}/{name}" if name else self.url
        return open_storage(url, read_interface=backend, storage_options=self.options, **options)


def _site(kind, request, tmp_path):
    server = None if kind == "http" else request.getfixturevalue(kind)
    with servers.Front(folder=tmp_path / "served", upstream=server and server.port) as front:
        yield Site(front, server)


@pytest.fixture(params=["http", "moto", "seaweedfs"])
def site(request, tmp_path):
    yield from _site(request.param, request, tmp_path)


@pytest.fixture(params=["moto", "seaweedfs"])
def bucket(request, tmp_path):
    yield from _site(request.param, request, tmp_path)


@pytest.fixture
def web(request, tmp_path):
    yield from _site("http", request, tmp_path)
