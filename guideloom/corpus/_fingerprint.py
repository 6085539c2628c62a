"""Hashes of users' functions and inputs, by which a rerun knows that it has the same ones.

They are equal in any process and on any machine, which pickles are not: those depend on addresses and on the order of
sets. The user's own code counts with its bytecode and the values that it names. A library's counts by its name.
"""

import copyreg
import dis
import marshal
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from guideloom._util import is_tensor

_LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes})
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_WITHOUT_REFERENCES = 2  # The last version of marshal in which equal values give equal bytes.


def name_of(function: Any, storage_format: Any) -> str:
    """Name a function by what it is called, and by what it and the format do."""
    named = function
    while isinstance(named, partial):
        named = named.func
    try:
        digest = _Hasher(with_files=False).of([function, storage_format])
    except RecursionError:
        raise ValueError(f"{named!r} holds data that is nested too deeply to be compared. Give it a `name`.") from None
    return f"{getattr(named, '__name__', type(named).__name__)}-{digest.hex()[:16]}"


def input_digest(value: Any) -> bytes:
    """Hash an input. A `Path` within it counts with the size and the time of its file."""
    return _Hasher(with_files=True).of(value)


class _Hasher:
    def __init__(self, with_files: bool) -> None:
        self._with_files = with_files
        self._seen: dict[int, tuple[Any, bytes]] = {}  # Each value is held, so that no other can get its id.

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _LEAVES or (kind in (list, tuple) and _LEAVES.issuperset(map(type, value))):
            return xxh3_128_digest(marshal.dumps(value, _WITHOUT_REFERENCES))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b""  # For a value that holds itself.
            parts = map(self.of, (kind.__name__, *self._parts(value)))
            self._seen[id(value)] = value, xxh3_128_digest(b"".join(parts))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        """Return the values that make up this one."""
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return list(value), list(value.values())
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value))
        if isinstance(value, PurePath):
            return str(value), _version(value) if self._with_files else None
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            return str(value.dtype), value.shape, xxh3_128_digest(value.ravel().view(np.uint8).data)
        if isinstance(value, CodeType | FunctionType | MethodType | ModuleType | type | staticmethod | classmethod):
            return _code_parts(value)
        with suppress(Exception):  # A lock, an open file and the like count by their class alone.
            return _state(value)
        return (type(value),)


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
    if isinstance(value, property):
        return (value.fget,)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # A function that is built in, or is behind a cache.
        return reduced, getattr(value, "__wrapped__", None)
    return *reduced[:3], *(list(items or ()) for items in reduced[3:5])


def _code_parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, CodeType):  # Without its file and lines, so that comments and moves change nothing.
        return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, ModuleType):
        return (value.__name__,)
    is_function = isinstance(value, FunctionType)
    if not _is_users(value.__globals__.get("__name__") if is_function else value.__module__):
        return value.__module__, value.__qualname__, vars(value).get("__wrapped__") if is_function else None
    if is_function:
        return value.__code__, value.__defaults__, value.__kwdefaults__, list(_named_values(value))
    own = {name: each for name, each in vars(value).items() if not name.startswith(("__", "_abc")) or callable(each)}
    own.pop("__annotate_func__", None)  # From Python 3.14, annotations are a function, which holds the class's line.
    return value.__name__, value.__bases__, own


@cache
def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    is_library = _INSTALLED.search(file) or file.startswith(sysconfig.get_path("stdlib") + os.sep)
    return not is_library and (module or "").partition(".")[0] not in {"guideloom", *sys.builtin_module_names}


def _named_values(function: FunctionType) -> Iterator[Any]:
    """Yield the globals and the enclosing variables that a function reads. Of `args.size`, that is only the size."""
    steps = [step for step in _instructions(function.__code__) if step.opname != "EXTENDED_ARG"]
    enclosing = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            enclosing[name] = cell.cell_contents
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}  # Counters, caches.
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_DEREF": enclosing}
    for step, following in pairwise(steps):
        if step.opname in scopes and step.argval not in assigned:
            value = scopes[step.opname].get(step.argval)
            is_library = isinstance(value, ModuleType) and not _is_users(value.__name__)
            takes_part = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and not is_library
            is_holder = takes_part and not isinstance(value, type)
            yield getattr(value, "__dict__", {}).get(following.argval, value) if is_holder else value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
