"""The manual's map of the code, and its list of public names, match the code."""

import re

from support import ROOT

import guideloom

ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()


def test_the_paths_on_the_architecture_page_exist():
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", ARCHITECTURE)
    missing = [path for path in paths if not (ROOT / ("" if path.startswith("tests") else "guideloom") / path).exists()]
    assert len(paths) > 50 and set(missing) <= {"c/", "guideloom/"}


def test_the_picture_shows_every_package_and_its_folders():
    picture = ARCHITECTURE.split("```")[1]
    faces = [*ROOT.glob("guideloom/*/__init__.py"), *ROOT.glob("guideloom/*/*/__init__.py")]
    assert [face.parent.name for face in faces if face.parent.name not in re.findall(r"\w+", picture)] == []


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: guideloom\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(set(guideloom.__all__) - {*listed, *guideloom.errors.__all__}) == []
