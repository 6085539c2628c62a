"""Importing what is optional or slow only when it is used."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from guideloom.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or give the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise MissingExtraError(
            f"This needs {module}, which is not installed. In your GuideLoom checkout, run: pip install '.[{extra}]'"
        ) from None


def lazy_names(package: str, modules: Mapping[str, str], extra: str | None = None) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which takes each name from the submodule that `modules` gives for it.

    A name that is its own submodule's gives that module. `extra` is a library that all of them need.
    """

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if extra:
            require(extra, extra)
        module = importlib.import_module(f"{package}.{modules[name]}")
        return module if name == modules[name] else getattr(module, name)

    return find
