"""Users' functions, which a recipe names by their import path."""

import importlib
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

from guideloom.errors import RecipeError, UnsafeDataError
from guideloom.views._value import FrozenValue


@dataclass(frozen=True)
class UnimportedFunction(FrozenValue):
    """Stands for a function that was not imported. It refuses every call, so that no sample goes by unmapped."""

    name: str

    def __call__(self, *_: object) -> NoReturn:
        raise UnsafeDataError(
            f"The recipe was loaded with import_functions=False, so {self.name!r} cannot make its samples. If you "
            "trust the recipe, load it with trust=True in the place of that."
        )


def import_function(name: str) -> Any:
    module, _, inner = name.partition(":") if ":" in name else name.rpartition(".")
    try:
        return reduce(getattr, inner.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name!r} cannot be imported ({error}). Name it as module:function, on PYTHONPATH.") from None


def import_path(function: Any) -> str:
    """Return the name under which `import_function` finds this very function."""
    if isinstance(function, UnimportedFunction):
        return function.name
    module = getattr(function, "__module__", None)
    name = f"{module}:{getattr(function, '__qualname__', '')}"
    with suppress(ValueError):
        if module != "__main__" and import_function(name) is function:
            return name
    raise RecipeError(
        f"A recipe names a function by its import path, and {function!r} has none. Define it in a module."
    )
