"""Lists what programs can depend on: public names, their arguments, and the commands' flags."""

import importlib
import inspect
import re

from support import cli

MODULES = ["", ".config", ".corpus", ".data", ".dataset", ".errors", ".filesystem", ".io", ".loader", ".pytorch"]
MODULES += [".shuffle", ".storage", ".storage_format", ".text", ".types"]
LAZY = {
    "": ["DataConfig", "DataPipeline", "StatefulDataLoader", "build_dataloader", "collate_batch", "infinite_batches"],
    ".pytorch": ["Trainer", "resumable"],
}
LAZY[""] += ["convert"]
PRIVATE = {"FileSystemDocument", "FileSystemStream"}  # docs/compatibility.md says so, as it does of these constructors:
MADE_BY_METHODS = re.compile(r"Reader|Writer|Iterator|Selection|JoinReport")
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
    for suffix in MODULES:
        module = importlib.import_module(f"guideloom{suffix}")
        public = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
        for name in sorted({*public, *LAZY.get(suffix, ())} - PRIVATE):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = arguments(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                if inspect.isfunction(value.__init__) and not MADE_BY_METHODS.search(name):
                    found[path] = arguments(value.__init__)[1:]
                found |= {f"{path}.{member}": taken for member, taken in members(value).items()}
                bases = [base.__name__ for base in value.__mro__[1:]] if issubclass(value, Exception) else []
                found |= {f"{path} is a {base}": None for base in bases}
    return found


def flags(command):
    """Return the flags that a command's help lists."""
    listed = re.findall(r"^  (-\S.*?)(?:  |$)", cli(*command.split(), "--help").stdout, re.MULTILINE)
    return sorted(re.findall(r"(?<![\w<\[-])--?[a-z][\w-]*", " ".join(listed)))


def commands():
    return ["", *re.findall(r"^  (\w+)  ", cli("--help").stdout.partition("Commands:")[2], re.MULTILINE)]
