"""A text dataset that `torch.save` wrote names its tokenizer's private classes, wherever those are now."""

import json
from pathlib import Path

import fsspec
import pytest

RELEASES = sorted((Path(__file__).parent / "fixtures").iterdir())
LIBRARIES = {"bytes": "torch", "file": "tokenizers", "tokenizers": "tokenizers", "tiktoken": "tiktoken"}


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", LIBRARIES)
def test_a_text_dataset_that_was_saved_with_a_tokenizer_gives_the_same_ids(release, kind):
    torch = pytest.importorskip("torch")
    pytest.importorskip(LIBRARIES[kind])
    fsspec.filesystem("memory").put(str(release / "story.txt"), "story.txt")
    dataset = torch.load(release / f"text-{kind}.pt", weights_only=False)
    expected = json.loads((release / "text-tokenizers.json").read_text())[kind]
    assert [block["input_ids"].tolist() for block in dataset] == expected
