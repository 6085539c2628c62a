"""The key `dataset`, for files that `torch.save` wrote."""

import pickle
import pickletools
from pathlib import Path

import pytest

from guideloom import DataConfig, build_dataloader
from guideloom.config import CharTokenizer, ConfigError

torch = pytest.importorskip("torch")

from guideloom.config import SyntheticTokenDataset, TextFileTokenDataset  # noqa: E402

FIXTURES = Path(__file__).parents[1] / "compatibility" / "fixtures"
WITH_PRIVATE_NAMES = sorted(FIXTURES.glob("0.[12].0/text*.pt"))


def blocks_in(path):
    return [batch["input_ids"][0].tolist() for batch in build_dataloader(DataConfig(dataset=path, trust_dataset=True))]


@pytest.mark.parametrize("file", WITH_PRIVATE_NAMES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_file_that_names_a_moved_class_must_be_saved_again(file):
    with pytest.raises(ConfigError, match=rf"{file.name} was saved by another release.*save it again"):
        blocks_in(file)


def test_a_class_that_left_its_module_is_told_from_a_missing_class_of_the_users(tmp_path):
    for module, message in ("guideloom.config", "save it again"), ("os", "torch cannot load"):
        (tmp_path / "set.pt").write_bytes(f"c{module}\nGone\n.".encode())
        with pytest.raises(ConfigError, match=message):
            blocks_in(tmp_path / "set.pt")


@pytest.mark.parametrize(
    "make",
    [
        lambda: SyntheticTokenDataset(5, 4, 50),
        lambda: TextFileTokenDataset("story.txt", 4, encoding="cp1252"),
        lambda: TextFileTokenDataset("story.txt", 4, CharTokenizer(300), encoding="cp1252"),
        lambda: TextFileTokenDataset("story.txt", 4, "bytes", encoding="cp1252"),
    ],
    ids=["synthetic", "text", "a tokenizer", "a tokenizer's name"],
)
def test_a_saved_dataset_names_only_public_paths_and_loads_in_another_folder(tmp_path, monkeypatch, make):
    (folder := tmp_path / "run [1]").mkdir()
    monkeypatch.chdir(folder)
    Path("story.txt").write_text("The café's warp and weft.", "cp1252")
    dataset = make()
    expected = [block["input_ids"].tolist() for block in dataset]
    classes = [name for code, name, _ in pickletools.genops(pickle.dumps(dataset, 2)) if code.name == "GLOBAL"]
    assert {name.split()[0] for name in classes} == {"guideloom.config"}
    torch.save(dataset, tmp_path / "set.pt")
    monkeypatch.chdir(tmp_path)
    assert blocks_in("set.pt") == expected
