"""The package as users get it: installed elsewhere, with no extras."""

import shutil
import sys

import pytest
from support import ROOT, counting_storage, python, run

import guideloom

INSTALLED = {"PYTHONPATH": "", "GUIDELOOM_NO_KERNELS": ""}  # So that nothing comes from this checkout.
USE = """
import guideloom, guideloom.data, pathlib, sys
assert pathlib.Path(guideloom.__file__).is_relative_to(sys.prefix)
assert (pathlib.Path(guideloom.__file__).parent / "py.typed").exists()
loader = guideloom.BatchLoader.from_storage(guideloom.open_storage("data"), sequence_length=3)
print([bytes(batch["tokens"][0, :2].tolist()) for batch in loader])
view = guideloom.CausalLMDataset(guideloom.open_storage("data"), 5, shift_labels=True, document_masking=True)
assert view[0]["labels"].tolist() == [98, 256, -100, 100, 256]
print(list(guideloom.data.DataLoader([1, 2], batch_size=2))[0], len(guideloom.DataPipeline([[1, 2]])))
try:
    guideloom.StatefulDataLoader
except ImportError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git", "no compiler"])
def test_build_and_load_work_without_torch(tmp_path, source):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "guideloom", checkout / "guideloom", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, checkout)  # It is built from the source archive.
        (requirement,) = tmp_path.glob("*-cp311-abi3-*.whl")
    elif source == "no compiler":
        requirement = checkout
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Add everything"]):
            run(*git, *command)
        requirement = f"guideloom @ git+file://localhost{checkout}"
    programs, work = tmp_path / "venv" / "bin", tmp_path / "work"
    if source == "git":  # With the pip that Python ships, which takes fewer forms of URL than a new one.
        run(sys.executable, "-m", "venv", tmp_path / "venv")
        run(programs / "pip", "install", "--no-compile", requirement, env=INSTALLED)
    else:
        run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
        pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
        run(*pip, "install", "--no-compile", requirement, env=INSTALLED | {"CC": str(tmp_path / "absent")})
    version = run(programs / "guideloom", "--version", env=INSTALLED).stdout
    assert ("Kernels: NumPy" if source == "no compiler" else "Kernels: C (") in version
    work.mkdir()
    (work / "corpus.jsonl").write_text('{"text": "ab"}\n{"text": "cd"}\n')
    run(programs / "guideloom", "build", "corpus.jsonl", "-o", "data", cwd=work, env=INSTALLED)
    run(programs / "guideloom", "inspect", "data", cwd=work, env=INSTALLED)
    result = run(programs / "python", "-c", USE, cwd=work, env=INSTALLED)
    assert ("without its C kernels" in result.stderr) == (source == "no compiler")
    batches, others, advice = result.stdout.splitlines()
    assert (batches, others) == ("[b'ab', b'cd']", "[1 2] 1")
    assert "pip install '.[torch]'" in advice


@pytest.mark.slow
def test_loading_imports_no_extra_and_nothing_slow(tmp_path):
    counting_storage(tmp_path, [4])
    code = """
        import sys, guideloom
        next(iter(guideloom.BatchLoader.from_storage(guideloom.open_storage(sys.argv[1]), sequence_length=2)))
        print(*{name.partition(".")[0] for name in sys.modules} - (sys.stdlib_module_names - {"asyncio"}))
    """
    loaded = set(python(code, tmp_path).stdout.split()) - set(python("import sys; print(*sys.modules)").stdout.split())
    assert loaded <= {"guideloom", "numpy", "msgspec", "xxhash", "typing_extensions"}


def test_names_that_load_at_first_use_are_listed():
    assert {"Hit", "bench", "convert"} <= set(dir(guideloom))
