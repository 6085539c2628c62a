"""Progress bars, on a real pseudo-terminal and in a real notebook kernel.

No test waits for a fixed time: each job stands still until the test has seen its bar.
"""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import textwrap
from contextlib import ExitStack, suppress

import pyte
import pytest
from support import counting_storage

import guideloom
from guideloom._core import shown

PRELUDE = """
import multiprocessing, os, sys, threading
import guideloom
from guideloom._core import shown

def has_bar():
    return any(thread.name == "guideloom-bar" for thread in threading.enumerate())
"""


class Terminal:
    """A program whose stdout and stderr are a terminal. Its `input()` waits for `go_on`."""

    def __init__(self, code, columns=80, **environment):
        self._reader, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self.screen = pyte.Screen(columns, 24)
        self._stream = pyte.ByteStream(self.screen)
        self.written = b""
        self.process = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)],
            stdin=subprocess.PIPE,
            stdout=terminal,
            stderr=terminal,
            env=os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"} | environment,
        )
        os.close(terminal)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self.hang_up()

    @property
    def lines(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip().splitlines()

    def _read(self):
        assert select.select([self._reader], [], [], 60)[0], f"The program hangs at {self.lines}"
        with suppress(OSError):  # Linux's way to say that the program has closed the terminal.
            data = os.read(self._reader, 2**16)
            self.written += data
            self._stream.feed(data)
            return data
        return b""

    def wait_for(self, text):
        for _ in range(1000):
            if any(text in line for line in self.lines) or not self._read():
                break
        assert text in "\n".join(self.lines)

    def go_on(self):
        os.write(self.process.stdin.fileno(), b"\n")

    def hang_up(self):
        if self._reader is not None:
            os.close(self._reader)
            self._reader = None

    def finish(self):
        while self._read():
            pass
        assert self.process.wait() == 0, self.lines
        return self.lines


@pytest.mark.slow
@pytest.mark.parametrize("columns", [80, 30])
def test_a_build_shows_one_line_and_erases_it(tmp_path, columns):
    code = f"""
        def texts():
            yield "warp"
            input()
            yield "weft"

        print("before", end="", flush=True)
        print(guideloom.corpus.build(texts(), {str(tmp_path / "out")!r}, workers=1).documents, "documents")
    """
    with Terminal(code, columns, COLUMNS="200") as terminal:
        terminal.wait_for("Build")
        frames = terminal.written.count(b"Build")
        while terminal.written.count(b"Build") == frames:
            assert terminal._read()
        assert len(terminal.lines) == 2
        terminal.go_on()
        assert terminal.finish() == ["before", "2 documents"]


@pytest.mark.slow
def test_prints_stay_whole_and_inner_jobs_and_workers_draw_nothing():
    code = """
        def job(name):
            with shown(None, "Inner") as report:
                report(1, 2)
                print(name, "has", sum(thread.name == "guideloom-bar" for thread in threading.enumerate()))

        def in_child(name):
            child = multiprocessing.get_context("fork").Process(target=job, args=[name])
            child.start()
            child.join()

        in_child("a worker")
        with shown(False, "Quiet"):
            job("in a quiet job")
        streams = sys.stdout, sys.stderr
        with shown(None, "[bold]Outer {0}", in_bytes=False) as report:
            report(3, 10)
            input()
            assert (sys.stdout, sys.stderr) == streams
            job("nested")
            in_child("forked")
            report(1, 7)
            input()
    """
    with Terminal(code) as terminal:
        terminal.wait_for("3/10")
        assert terminal.lines[-1].startswith("[bold]Outer {0}")
        terminal.go_on()
        terminal.wait_for("1/7")
        terminal.go_on()
        printed = [line for line in terminal.finish() if not line.startswith("[bold]Outer")]
    assert printed == ["a worker has 0", "in a quiet job has 0", "nested has 1", "forked has 0"]
    assert b"Inner" not in terminal.written


@pytest.mark.slow
def test_a_job_that_ends_at_once_writes_nothing():
    code = """
        import guideloom._core._progress_bar
        guideloom._core._progress_bar._DELAY = 600  # So that a busy machine cannot make the job a long one.
        with shown(None, "Quick") as report:
            assert has_bar()
            report(1, 1)
    """
    with Terminal(code) as terminal:
        terminal.finish()
    assert terminal.written == b""


@pytest.mark.slow
def test_logs_pipes_and_dumb_terminals_get_no_bar(tmp_path):
    code = f"""
        import io
        def draws():
            with shown(None, "Job"):
                return has_bar()

        os.environ["TERM"] = "dumb"
        assert not draws()
        os.environ["TERM"] = "xterm"
        for sys.stderr in (open({str(tmp_path / "log")!r}, "w"), open(os.pipe()[1], "w"), io.StringIO(), None):
            assert not draws()
        sys.stderr = sys.__stderr__
        assert "rich" not in sys.modules
        assert draws()
    """
    with Terminal(code, FORCE_COLOR="1", TTY_COMPATIBLE="1") as terminal:
        terminal.finish()


@pytest.mark.slow
def test_ctrl_c_ends_the_bar_and_the_next_job_has_its_own():
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with shown(None, "First") as report:
                report(1000, 4000)
                input()
        except KeyboardInterrupt:
            print("interrupted")
        with shown(True, "Second"):
            input()
    """
    with Terminal(code) as terminal:
        terminal.wait_for("1.0/4.0 kB")
        terminal.process.send_signal(signal.SIGINT)
        terminal.wait_for("Second")
        terminal.go_on()
        assert terminal.finish() == ["interrupted"]
        assert not terminal.screen.cursor.hidden


@pytest.mark.slow
def test_a_job_outlives_its_terminal():
    code = """
        threading.excepthook = lambda _: os._exit(1)
        with shown(None, "Job") as report:
            input()
            report(1, 2)
    """
    with Terminal(code) as terminal:
        terminal.wait_for("Job")
        terminal.hang_up()
        terminal.go_on()
        assert terminal.process.wait() == 0


@pytest.mark.slow
def test_a_notebook_needs_no_widgets_for_bars_or_conditions(tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client").KernelManager(transport="tcp", ip="127.0.0.1")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cell = f"""
        sys.modules["ipywidgets"] = None
        import time
        with shown(None, "<b>Job", in_bytes=False) as report:
            report(3, 10)
            while not os.path.exists({str(tmp_path / "seen")!r}):
                time.sleep(0.02)
            print("a print")
        import guideloom  # DuckDB has a bar of its own, which wants widgets.
        guideloom.corpus.build(iter(["a", "bc"]), {str(tmp_path / "data")!r}, workers=1, progress=False)
        assert len(guideloom.open_storage({str(tmp_path / "data")!r}).where("length > 2")) == 1
    """
    messages = []

    def receive(message):
        messages.append((message["msg_type"], message["content"]))
        if message["msg_type"] == "update_display_data" or len(messages) > 100:
            (tmp_path / "seen").touch()

    with ExitStack() as stack:
        manager.start_kernel()
        stack.callback(manager.shutdown_kernel, now=True)
        client = manager.client()
        client.start_channels()
        stack.callback(client.stop_channels)
        client.wait_for_ready(120)
        reply = client.execute_interactive(PRELUDE + textwrap.dedent(cell), output_hook=receive, timeout=120)
    assert reply["content"]["status"] == "ok"
    (first,) = [content for kind, content in messages if kind == "display_data"]
    updates = [content for kind, content in messages if kind == "update_display_data"]
    assert "&lt;b&gt;Job" in first["data"]["text/html"] and "3/10" in updates[0]["data"]["text/html"]
    assert all(update["transient"] == first["transient"] for update in updates)
    assert not any(updates[-1]["data"].values())
    assert "".join(content["text"] for kind, content in messages if kind == "stream") == "a print\n"


@pytest.mark.parametrize("wrong", ["false", 0, 1, [], sys.stderr])
def test_a_wrong_progress_is_refused(tmp_path, wrong):
    counting_storage(tmp_path, [3])
    with pytest.raises(TypeError, match=f"progress must be None .* not {type(wrong).__name__}"):
        guideloom.verify(tmp_path, progress=wrong)


def test_a_function_is_called_also_within_another_job():
    calls = []
    with shown(False, "Outer"), shown(lambda *amounts: calls.append(amounts), "Inner") as report:
        report(1, None)
    assert calls == [(1, None)]
