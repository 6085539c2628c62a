"""Servers on loopback: moto, SeaweedFS, Azurite, and a front that records requests and plays faults."""

import base64
import hashlib
import http.client
import json
import os
import re
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

KEY, SECRET = "loopback-key-id", "loopback-secret-value"


def free_ports(count):
    with ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in sockets]


def s3_options(port):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET}


class Server(NamedTuple):
    port: int
    pid: int
    client: object


@contextmanager
def _s3_server(command, port, folder):
    import boto3  # Every run of the tests imports this module, and most need no server.
    import botocore.config
    import botocore.exceptions

    config = botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=20)
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys)
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                with suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
                    client.create_bucket(Bucket="bucket")
                client.put_object(Bucket="bucket", Key="ready", Body=bytes(100_000))
                break
            time.sleep(0.2)
        yield Server(port, process.pid, client)
    finally:
        process.kill()
        process.wait()


def moto(folder):
    (port,) = free_ports(1)
    return _s3_server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder)


def seaweedfs(folder):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.raftHashicorp"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=10MiB"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    return _s3_server(command, ports[0], folder)


def azure_options(port, secret=SECRET):
    key, endpoint = base64.b64encode(secret.encode()).decode(), f"http://127.0.0.1:{port}/account"
    return {"connection_string": f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}"}


@contextmanager
def azurite(folder):
    from azure.storage.blob import BlobServiceClient

    (port,) = free_ports(1)
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    environment = {**os.environ, "AZURITE_ACCOUNTS": f"account:{base64.b64encode(SECRET.encode()).decode()}"}
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while "successfully listens" not in (log := (folder / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, log[-3000:]
            time.sleep(0.2)
        with BlobServiceClient.from_connection_string(azure_options(port)["connection_string"]) as service:
            yield Server(port, process.pid, service.create_container("container"))
    finally:
        process.kill()
        process.wait()


class Answer(NamedTuple):
    """A fault that is a whole reply."""

    status: int
    headers: dict
    body: bytes = b""


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    start: int
    size: int  # Of the range that was asked for, or 0.


_ERRORS = {
    "503": (503, "SlowDown"),
    "500": (500, "InternalError"),
    "429": (429, "TooManyRequests"),
    "expired": (400, "ExpiredToken"),
    "401": (401, "Unauthorized"),
    "403": (403, "AccessDenied"),
    "404": (404, "NoSuchKey"),
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        front, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, size = (int(match[1]), int(match[2]) + 1 - int(match[1])) if match else (0, 0)
        seen = Seen(self.command, self.path, dict(self.headers), start, size)
        front.seen.append(seen)
        fault = front.fault_for(seen)
        front.on_request(seen)
        if isinstance(fault, Answer):
            return self.send(*fault)
        if fault == "drip headers":
            return self.drip(b"HTTP/1.1 200 OK\r\nX-Padding: " + b"x" * 1000, 1)
        if fault in _ERRORS:  # Like a real server's, the message repeats what was sent.
            status, code = _ERRORS[fault]
            message = f"{self.headers.get('Authorization')} {self.path.replace('&', ' ')}"
            return self.send(status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())
        if fault == "silence":
            self.close_connection = True
            return self.rfile.read(1)  # Until the client gives up.
        if fault == "reset":
            return self.reset()
        headers = dict(self.headers)
        for name in list(headers):
            if name.lower() == {"no range": "range", "no condition": "if-none-match"}.get(fault):
                del headers[name]
        if fault == "other range":
            headers["Range"] = f"bytes={start + 2}-{start + size + 1}"
        status, headers, data = front.fetch(self.command, self.path, headers, body)
        if fault == "lost answer":
            return self.reset()
        if fault == "gzip":
            headers["Content-Encoding"] = "gzip"
        if fault == "flip":
            middle = len(data) // 2
            data = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        if fault == "short":
            data = data[:-1]
            headers = {name: value for name, value in headers.items() if name != "Content-Length"}
        if fault == "cut":
            data, self.close_connection = data[:-1], True
        if fault in ("drip", "slow"):
            self.send(status, {"Content-Length": len(data), **headers}, b"")
            return self.drip(data, 1 if fault == "drip" else 40_000)
        return self.send(status, headers, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def send(self, status, headers, data):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(data), "Date": self.date_time_string(), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def drip(self, data, step):
        for start in range(0, len(data), step):
            self.wfile.write(data[start : start + step])
            time.sleep(0.05)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        pass


class Front(ThreadingHTTPServer):
    """Serves a folder, or passes requests on to another port."""

    request_queue_size = 512

    def __init__(self, *, folder=None, upstream=None, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.folder, self.upstream, self.port = folder, upstream, self.server_address[1]
        self.seen, self.played = [], 0
        self.on_request = lambda seen: None
        self.lists = self.has_etags = True
        self._lock = threading.Lock()
        self.play(None)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(*arguments)

    def play(self, fault, pattern="", times=float("inf")):
        """Answer the next requests whose "METHOD /path" matches with a fault."""
        self._fault, self._pattern, self._times, self.played = fault, pattern, times, 0

    def fault_for(self, seen):
        with self._lock:
            if self._fault and self.played < self._times and re.search(self._pattern, f"{seen.method} {seen.path}"):
                self.played += 1
                return self._fault
        return None

    def data_requests(self, part=".rows"):
        """Leave out the requests that only ask what a file is: by HEAD, or for one byte."""
        return [seen for seen in self.seen if part in seen.path and seen.method == "GET" and seen.size > 1]

    def fetch(self, method, path, headers, body):
        if self.upstream is None:
            return self._from_folder(self.folder / unquote(urlsplit(path).path).strip("/"), headers)
        connection = http.client.HTTPConnection("127.0.0.1", self.upstream)
        try:
            connection.request(method, path, body, {k: v for k, v in headers.items() if k.lower() != "expect"})
            reply = connection.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "connection", "date")}
            return reply.status, kept, reply.read()
        finally:
            connection.close()

    def _from_folder(self, path, headers):
        headers = {name.title(): value for name, value in headers.items()}
        if path.is_dir() and self.lists:
            links = ["../", "?C=N;O=D", *(entry.name for entry in path.iterdir())]
            return 200, {"Content-Type": "text/html"}, "".join(f'<a href="{link}">x</a>' for link in links).encode()
        if not path.is_file():
            return 404 if self.lists else 403, {}, b""
        data = path.read_bytes()
        reply = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'} if self.has_etags else {}
        if "Range" not in headers:
            return 200, {**reply, "Content-Length": len(data)}, data
        start, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        if not (part := data[start : last + 1]):
            return 416, {}, b""
        reply["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, {**reply, "Content-Length": len(part)}, part
