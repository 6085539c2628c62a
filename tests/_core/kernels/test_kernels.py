"""The C code builds without a warning, stays within its buffers, and gives what the NumPy code gives."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, cli, python, run

SOURCES = sorted((ROOT / "guideloom" / "_core" / "kernels" / "c").glob("*.c"))
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"]

needs_gcc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC on Linux")


@pytest.mark.slow
@needs_gcc
@pytest.mark.parametrize("options", [[], ["-DPORTABLE"]], ids=["this processor", "portable"])
@pytest.mark.parametrize("sanitized", [True, False], ids=["sanitized", "optimized"])
def test_seeded_arguments_give_numpys_results_or_are_refused(tmp_path, options, sanitized):
    module, environment = tmp_path / "_native.so", {"GUIDELOOM_NO_KERNELS": "1"}
    options = [*options, *STRICT, *([*SANITIZED, "-O1"] if sanitized else ["-O3"])]
    run("gcc", *options, "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", *SOURCES, "-o", module)
    if sanitized:
        library = run("gcc", "-print-file-name=libasan.so").stdout.strip()
        environment |= {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    result = run(sys.executable, Path(__file__).with_name("fuzz.py"), module, 1500, env=environment)
    _, checksums, equal, mismatches, refused = result.stdout.split(";")
    assert checksums == "tables" or "-DPORTABLE" not in options
    assert int(equal) > 1000 and int(mismatches) > 5 and int(refused) > 10_000


@pytest.mark.parametrize("turned_off", ["0", "1"])
def test_the_checksums_are_crc32c(turned_off):
    code = """
        from guideloom._core.kernels import block_checksums
        for data in (b"123456789", bytes(32), b"\\xff" * 32, bytes(range(32))):
            print(block_checksums(data)[::-1].hex())
    """
    found = python(code, env={"GUIDELOOM_NO_KERNELS": turned_off}).stdout.split()
    assert found == ["e3069283", "8a9136aa", "62a8ab43", "46dd794e"]


@pytest.mark.slow
@needs_gcc
def test_the_version_says_which_kernels_are_in_use():
    assert "\nKernels: C (" in cli("--version", env={"GUIDELOOM_NO_KERNELS": ""}).stdout
    assert cli("--version", env={"GUIDELOOM_NO_KERNELS": "1"}).stdout.endswith("\nKernels: NumPy\n")
