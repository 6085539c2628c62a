"""Keeps every test, and every process that one starts, away from real clouds, telemetry and the caller's ranks."""

import gc
import multiprocessing
import os
import re
import sys
from importlib.util import find_spec

import pytest
from hypothesis import settings

for name in list(os.environ):
    if name.startswith(("AWS_", "FSSPEC_", "SLURM_", "OMPI_", "PMI_", "MV2_")) or name in (
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
    ):
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
    JAX_PLATFORMS="cpu",
    GLOO_SOCKET_IFNAME="lo" if os.path.exists("/sys/class/net/lo") else "lo0",
    OMP_NUM_THREADS="1",
)

# Tests hand local functions to worker processes, which takes fork: Linux's default only until Python 3.13.
# The other start methods are tested in programs of their own.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)

pytest_plugins = ["remote.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=10)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out slow tests and servers, and try fewer examples.")


def pytest_configure(config):
    settings.load_profile("quick" if config.option.quick else "seeded")
    if config.option.quick:
        config.option.markexpr = "not slow and not server"


def pytest_itemcollected(item):
    if item.path.parent.name == "remote" or {"site", "bucket", "web", "moto"}.intersection(item.fixturenames):
        item.add_marker("server")


def pytest_collection_finish():
    gc.freeze()  # Collecting has imported every large library. Each later collection would walk all their objects.


def pytest_unconfigure():
    gc.unfreeze()  # Or DuckDB would report its classes as leaked on exit.


def _skip_for_absent_library(report):
    """Turn a failure into a skip if it is for want of a library that this run leaves out on purpose.

    tools/test-versions names those libraries. The failure may be in a program that the test started.
    """
    left_out = os.environ.get("GUIDELOOM_TESTS_WITHOUT", "").split()
    wanted = re.findall(
        r"(?:No module named '|ExtraError: This needs )(\w+)", report.longreprtext if report.failed else ""
    )
    for library in wanted:
        if library in left_out and not find_spec(library):
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"Skipped: needs {library}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_for_absent_library((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_for_absent_library((yield))
