"""Helpers that tests in several folders use."""

import io
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np

from guideloom import StreamNumpyFormat, StreamStorage

ROOT = Path(__file__).parents[2]
TOKENS = np.dtype([("tokens", "<u2")])


def token_storage(path, shards, dtype=TOKENS, read_interface=None, seal=True):
    """Write a list of shards, each a list of records, each a list of tokens."""
    storage = StreamStorage(path, StreamNumpyFormat(dtype), read_interface)
    with storage.sync_writer() as writer:
        for shard, records in enumerate(shards):
            writer.extend(shard, ({"tokens": record} for record in records))
            writer.commit(shard)
    if seal:
        storage.seal()
    return storage


def counting_storage(path, sizes, **options):
    """Write shards of these sizes, one record each, whose tokens count up from 0."""
    edges = np.cumsum([0, *sizes])
    return token_storage(path, [[np.arange(a, b)] for a, b in pairwise(edges)], **options)


def run(*command, check=True, env=None, **options):
    """Run a program to its end. Scripts can import from tests/ and from this folder."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), str(ROOT / "tests" / "helpers")])
    environment = {**os.environ, "PYTHONPATH": path, **(env or {})}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    return _checked(result, check)


def _checked(result, must_succeed):
    assert not must_succeed or result.returncode == 0, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)


def cli(*arguments, check=True, cwd=".", env=None):
    """Run a command of ours. That happens in this process, which is much quicker, unless it needs an `env`."""
    if env is not None:
        return run(sys.executable, "-m", "guideloom", *arguments, check=check, cwd=cwd, env=env)
    from guideloom.cli import main

    command, status = ["guideloom", *map(str, arguments)], 0
    with (
        chdir(cwd),
        mock.patch.object(sys, "argv", command),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        warnings.catch_warnings(action="default", category=UserWarning),
    ):
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
    return _checked(subprocess.CompletedProcess(command, status, stdout.getvalue(), stderr.getvalue()), check)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes, script, *arguments, env=None, **options):
    """Run a script under torchrun, with its process group to be made from `os.environ["INIT_METHOD"]`.

    Torch's TCP store listens on every interface, whatever address it is given, so everything meets through files.
    """
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={processes}"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "INIT_METHOD": f"file://{folder}/group", **(env or {})}
        return run(*launcher, *meeting, "--local-addr=127.0.0.1", script, *arguments, env=env, **options)
