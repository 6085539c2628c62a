"""Lists what programs can depend on: public names, their arguments, and the commands' flags."""

import importlib
import inspect
import re

from support import cli

# The import paths that the manual shows. Every other module is private, and may move.
MODULES = ["guideloom", *(f"guideloom.{name}" for name in ("config", "corpus", "data", "errors", "pytorch", "text"))]
# `import *` leaves these out, since they need an extra.
NOT_IN_ALL = {
    "guideloom": "DataConfig DataPipeline StatefulDataLoader build_dataloader collate_batch infinite_batches",
    "guideloom.pytorch": "Trainer resumable",
}
# docs/compatibility.md says that these constructors are private.
MADE_BY_METHODS = re.compile(
    r"Reader|Writer|Iterator|Selection|JoinReport|(Storage|View)Summary|Hit|Explanation|BatchPlace|Trial"
)
SPECIAL = re.compile(r"__(len|iter|next|getitems?|call|a?enter|a?exit)__")


def arguments(function):
    """Describe each argument by its name, its kind and its default, if it has one."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
        described.append([parameter.name, parameter.kind.name, *default])
    return described


def is_ours(value):
    return value.__module__.startswith("guideloom")


def members(kind):
    """Return a class's public members, with the arguments of those that are methods."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        for name in [*vars(base), *inspect.get_annotations(base)]:
            if not name.startswith("_") or SPECIAL.fullmatch(name):
                value = getattr(kind, name, None)
                found[name] = arguments(value) if inspect.isroutine(value) and not name.startswith("_") else None
    return found


def names():
    """Return each public name's arguments, or None if it takes none."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted([*module.__all__, *NOT_IN_ALL.get(module.__name__, "").split()]):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = arguments(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                if inspect.isfunction(value.__init__) and not MADE_BY_METHODS.search(name):
                    shown = getattr(value, "__signature__", None)  # That of a view leaves out its internal fields.
                    found[path] = arguments(value) if shown else arguments(value.__init__)[1:]
                found |= {f"{path}.{member}": taken for member, taken in members(value).items()}
                bases = [base.__name__ for base in value.__mro__[1:]] if issubclass(value, Exception) else []
                found |= {f"{path} is a {base}": None for base in bases}
    return found


def is_public(path):
    """Say whether a name lies in a module that the manual shows. The lists of 0.1.0 and 0.2.0 also have others."""
    module = re.match(r"[a-z_.]+(?=\.)", path)[0]  # It ends before a class's name, or else before the last name.
    return module in MODULES


def flags(command):
    """Return the flags that a command's help lists."""
    listed = re.findall(r"^  (-\S.*?)(?:  |$)", cli(*command.split(), "--help").stdout, re.MULTILINE)
    return sorted(re.findall(r"(?<![\w<\[-])--?[a-z][\w-]*", " ".join(listed)))


def commands():
    return ["", *re.findall(r"^  (\w+)  ", cli("--help").stdout.partition("Commands:")[2], re.MULTILINE)]
