"""Importing what is optional or slow only when it is used."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from guideloom.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import an optional dependency. If it is missing, raise an error with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise MissingExtraError(
            f"This needs {module}, which is not installed. In your GuideLoom checkout, run: pip install '.[{extra}]'"
        ) from None


def lazy_names(package: str, modules: Mapping[str, str], extra: str | None = None) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which imports each name at first use from the submodule that `modules` gives.

    A name that maps to itself stands for the submodule. `extra` names a library that all the submodules need.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if extra:
            require(extra, extra)
        module = importlib.import_module(f"{package}.{modules[name]}")
        return module if name == modules[name] else getattr(module, name)

    return find
