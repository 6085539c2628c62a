"""Hashes of users' functions and inputs, by which a rerun knows that it has the same ones.

A hash is equal in any process and on any machine. A pickle is not, since it depends on addresses and on the order of
sets. The user's own code counts with its bytecode and the values that it names. A library's code counts by its name.
GuideLoom's own counts by its name without the module, since private modules may move between releases.
Whatever cannot be hashed is reported, so that nobody takes two functions for one.
"""

import copyreg
import dataclasses
import dis
import marshal
import os
import re
import struct
import sys
import sysconfig
import threading
from collections.abc import Iterator, MappingView, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from guideloom._core import is_tensor
from guideloom.storage import StorageSpec

_OUR_PACKAGE = "guideloom"
_LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes})
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_WITHOUT_REFERENCES = 2  # The last version of marshal in which equal values give equal bytes.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_READS_ENVIRONMENT = frozenset({"environ", "environb", "getenv"})
# These differ between array tasks, and say where the work is done and not what it is.
_OF_THE_LAUNCHER = re.compile(r"SLURM_.*|(LOCAL_)?(RANK|WORLD_SIZE)|CUDA_VISIBLE_DEVICES|TMPDIR")
_LOADS_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_LOADS_ENCLOSING = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})


class Fingerprint(NamedTuple):
    digest: str
    unseen: str | None  # What the digest does not cover, as a clause for a message.


def function_fingerprint(function: Any, storage_format: Any) -> Fingerprint:
    """Hash what a function and a format do."""
    hasher = _Hasher(with_files=False)
    try:
        digest = hasher.digest([function, storage_format])
    except RecursionError:
        return Fingerprint("unknown", "it holds data that is nested too deeply to be hashed")
    return Fingerprint(hasher.digest([digest, hasher.environment_read()]).hex(), hasher.unseen)


def input_digest(value: Any) -> tuple[bytes, list[str]]:
    """Hash an input, and list each `Path` within it. A path counts with the size and the time of its file."""
    hasher = _Hasher(with_files=True)
    return hasher.digest(value), hasher.paths


class _Hasher:
    """Hashes values and all that they hold. With `with_files`, a path counts with the version of its file."""

    def __init__(self, with_files: bool) -> None:
        self._with_files = with_files
        self._seen: dict[int, tuple[Any, bytes]] = {}  # Each value is held, so that no other can get its id.
        self._environment = {} if with_files else dict(os.environ)
        self._variables: set[str] = set()  # The names in the environment that were met as text.
        self._names: set[str] = set()  # The globals and attributes that the user's code names.
        self.unseen: str | None = None
        self.paths: list[str] = []

    def environment_read(self) -> list[Any]:
        """Return the environment variables and the command line, as far as the code that was hashed reads them."""
        names = sorted(self._variables) if self._names & _READS_ENVIRONMENT else []
        variables = [(name, self._environment[name]) for name in names if not _OF_THE_LAUNCHER.fullmatch(name)]
        return [variables, sys.argv[1:] if "argv" in self._names else None]

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _LEAVES or (kind in (list, tuple) and _LEAVES.issuperset(map(type, value))):
            if self._environment:
                self._variables.update(filter(self._environment.__contains__, [value] if kind in _LEAVES else value))
            return xxh3_128_digest(marshal.dumps(value, _WITHOUT_REFERENCES))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b""  # For a value that holds itself.
            parts = map(self.digest, (kind.__name__, *self._parts(value)))
            self._seen[id(value)] = value, xxh3_128_digest(b"".join(parts))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        """Return the values that make up this one."""
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return list(value), list(value.values())
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, PurePath):
            self.paths.append(str(value))
            return str(value), _version(value) if self._with_files else None
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            return str(value.dtype), value.shape, xxh3_128_digest(value.ravel().view(np.uint8).data)
        if isinstance(value, CodeType | FunctionType | MethodType | ModuleType | type | staticmethod | classmethod):
            return self._code_parts(value)
        if value is os.environ:
            self._names.add("environ")
            return ()
        try:
            return _state(value)
        except RecursionError:
            raise
        except Exception:  # An open file, a connection, a generator and the like.
            self.unseen = f"it names an object of the type {type(value).__name__}, which cannot be hashed"
            return (type(value),)

    def _code_parts(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, CodeType):  # Without its file and lines, so that comments and moves change nothing.
            self._names.update(value.co_names)
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
        if isinstance(value, MethodType | staticmethod | classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if isinstance(value, ModuleType):
            return value.__name__, _attributes(value) if _is_users(value.__name__) else None
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if not _is_users(value.__module__):
            return _library_name(value)
        return value.__name__, value.__bases__, _attributes(value)

    def _function_parts(self, function: FunctionType) -> tuple[Any, ...]:
        if not _is_users(function.__globals__.get("__name__")):
            self._names.add(function.__name__)
            # A library's function may wrap the user's, or hold the user's settings in its closure.
            own = vars(function)
            inner = (own["__wrapped__"], own.get("registry")) if "__wrapped__" in own else _enclosing(function)
            return *_library_name(function), inner
        steps = [step for step in _instructions(function.__code__) if step.opname != "EXTENDED_ARG"]
        self.unseen = _hidden_values(steps) or self.unseen
        return function.__code__, function.__defaults__, function.__kwdefaults__, list(_named_values(function, steps))


def _library_name(definition: type | FunctionType) -> tuple[str | None, str]:
    """Return the module and the name of a library's class or function."""
    module = definition.__module__
    return _OUR_PACKAGE if _is_ours(module or "") else module, definition.__qualname__


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _OUR_PACKAGE


def _version(path: PurePath) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None


def _state(value: Any) -> tuple[Any, ...]:
    """Take an object apart as pickle would."""
    if is_tensor(value):
        data = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
        return str(value.dtype), tuple(value.shape), data.numpy()
    if isinstance(value, StorageSpec):  # Without what it has cached, which depends on how it was used.
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, _LOCKS):
        return ()
    if isinstance(value, MappingProxyType):
        return (dict(value),)
    if isinstance(value, MappingView):
        return (list(value),)  # type: ignore[call-overload]
    if isinstance(value, memoryview):
        return value.format, value.shape, value.tobytes()
    if isinstance(value, struct.Struct):
        return (value.format,)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # A function that is built in, or is behind a cache.
        return reduced, getattr(value, "__wrapped__", None)
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])


def _attributes(holder: type | ModuleType) -> dict[str, Any]:
    """Return what a class or a module of the user's defines."""
    own = {name: each for name, each in vars(holder).items() if not name.startswith(("__", "_abc")) or callable(each)}
    own.pop("__annotate_func__", None)  # From Python 3.14, annotations are a function, which holds the class's line.
    return own


@cache
def _is_users(module: str | None) -> bool:
    """Say whether a module is the user's own, and not a library."""
    name = module or ""
    # A part of a compiled library may have no file of its own.
    files = (_file_of(sys.modules.get(each)) for each in (name, name.partition(".")[0]))
    return _is_users_file(name, next(filter(None, files), ""))


def _file_of(module: ModuleType | None) -> str:
    known = getattr(module, "__dict__", {})
    return str(known.get("__file__") or "".join(known.get("__path__", ())))


def _is_users_file(module: str, file: str) -> bool:
    if _is_ours(module) or module.partition(".")[0] in sys.builtin_module_names:  # Ours may be installed by path.
        return False
    return not (_INSTALLED.search(file) or file == "frozen" or file.startswith(sysconfig.get_path("stdlib") + os.sep))


def _enclosing(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    return variables


def _named_values(function: FunctionType, steps: Sequence[dis.Instruction]) -> Iterator[Any]:
    """Yield the globals and the enclosing variables that a function reads. Of `args.size`, that is only the size."""
    enclosing = _enclosing(function)
    for place, step in enumerate(steps):
        if step.opname in _LOADS_GLOBAL or step.opname in _LOADS_ENCLOSING:
            value = (function.__globals__ if step.opname in _LOADS_GLOBAL else enclosing).get(step.argval)
            following = steps[place + 1 : place + 9]
            for attribute in takewhile(lambda each: each.opname in ("LOAD_ATTR", "LOAD_METHOD"), following):
                is_library = isinstance(value, ModuleType) and not _is_users(value.__name__)
                if is_library or isinstance(value, type) or attribute.argval not in getattr(value, "__dict__", {}):
                    break
                value = vars(value)[attribute.argval]
            yield value


def _hidden_values(steps: Sequence[dis.Instruction]) -> str | None:
    """Say how a function gets at values of the user's that its names do not show."""
    for place, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval in ("globals", "eval", "exec"):
            return f"it calls {step.argval}()"
        # Importing the module here could start CUDA or JAX before the workers are forked.
        if step.opname == "IMPORT_NAME" and (steps[place - 2].argval or _imports_users(step.argval)):
            return f"it imports your module {step.argval or '.'} only when it runs"
    return None


def _imports_users(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.modules:
        return _is_users(package)
    spec = find_spec(package)
    return spec is not None and _is_users_file(package, spec.origin or "".join(spec.submodule_search_locations or ()))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
