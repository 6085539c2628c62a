"""Prints pip constraints that hold every dependency in pyproject.toml at its declared floor."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        name, floor = requirement.split(">=", 1)
        print(f"{name.partition('[')[0]}=={floor}")
