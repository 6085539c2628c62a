"""A file that the Hub fails to give is not a file that the tokenizer lacks."""

import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from chat_support import END, TEMPLATE, answer, marked, save_tokenizer, user

from guideloom.corpus import build

constants = pytest.importorskip("huggingface_hub.constants")

OWN = f"<b>user:Q<e><b>assistant:«A<e>»{END}"
PLAIN = f"user:\nQ\n\nassistant:\n«A{END}»"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        file = self.server.folder / name
        status = self.server.failures.get(name, 200 if file.is_file() else 404)
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        if status == 404 and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve one tokenizer on loopback, to the real client with an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.failures, server.is_mirror = save_tokenizer(tmp_path / "model"), {}, False
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # The client waits, and tries again.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def chat(output, **options):
    build(iter([[user("Q"), answer("A")]]), output, tokenizer="mill/loom", chat=True, **options)
    return marked(output)[0]


@pytest.mark.parametrize(("file", "status"), [("chat_template.jinja", 503), ("tokenizer_config.json", 429)])
def test_a_file_that_the_hub_fails_to_give_stops_the_build(tmp_path, hub, file, status):
    (hub.folder / "chat_template.jinja").write_text(TEMPLATE)
    hub.failures[file] = status
    with pytest.raises(ValueError, match=f"could not say whether .* has a {file}.*{status}"):
        chat(tmp_path / "out")
    hub.failures.clear()
    assert chat(tmp_path / "out") == OWN


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_404_is_a_missing_file(tmp_path, hub, is_mirror):
    hub.is_mirror = is_mirror
    assert chat(tmp_path / "out") == PLAIN


@pytest.mark.slow
def test_offline_a_file_is_missing_only_if_the_cache_says_so(tmp_path, hub, monkeypatch):
    build(iter(["Text asks for no template."]), tmp_path / "text", tokenizer="mill/loom")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ValueError, match=r"has a chat_template\.jinja"):
            chat(tmp_path / "unknown")
        assert chat(tmp_path / "given", chat_template=TEMPLATE) == OWN
    assert chat(tmp_path / "online") == PLAIN
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert chat(tmp_path / "known") == PLAIN
