"""Reading YAML 1.2. Nothing in a file is executed, and a mapping's keys are text.

ruamel.yaml parses the file into nodes. Its `load` is not used: it has no limit on what aliases repeat, and it forgets
how a scalar was written, which recipes need for names such as `007` and for their meaning in YAML 1.1.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from guideloom._core import require

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_REPEATED = 200_000  # Values that aliases may repeat. Otherwise a few lines could stand for billions.

_CORE = "tag:yaml.org,2002:"
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_OCTAL = re.compile(r"[-+]?0[0_]*[1-7]_*[0-7][0-7_]*")  # From 010 on, where octal and decimal differ.
_NO_BREAK = re.compile(r"^\xa0|:\xa0|\xa0$")

ruamel = require("ruamel.yaml", "text")


def _setting(text: str, value: Any) -> Any:
    """Return a scalar's value in a trainer's config, which other tools read too, mostly as YAML 1.1.

    In YAML 1.1 `yes` is true, so it is true here. 0500 is 320 there and 500 in YAML 1.2, so it stays text, which a
    numeric setting refuses.
    """
    return text if _OCTAL.fullmatch(text) else _SWITCHES.get(text.lower(), value)


def read_yaml(path: str | os.PathLike[str], unquoted: Callable[[str, Any], Any] = _setting) -> Any:
    """Return the document, or raise a `ValueError` that says where it is wrong.

    `unquoted` is given the text of each unquoted scalar and its value in YAML 1.2, and returns what to put there.
    """
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"The file has more than {MAX_BYTES:,} bytes, which is too much for a configuration.")
    yaml = ruamel.YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        root = yaml.compose(data)  # From bytes, it knows UTF-8, UTF-16 and their marks.
    except ruamel.composer.MaxDepthExceededError:
        raise _too_deep() from None
    except ruamel.error.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"Line {mark.line + 1}, column {mark.column + 1}"
        hint = " The file has no-break spaces: replace them with plain ones." if "\xa0" in (mark.buffer or "") else ""
        raise ValueError(f"{place} is not valid YAML: {error.problem}.{hint}") from None
    except ruamel.YAMLError as error:
        raise ValueError(f"The file is not text in UTF-8 ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    return None if root is None else _PlainValues(yaml.constructor, unquoted).value(root, 1)


def _too_deep() -> ValueError:
    return ValueError(f"The file is nested more than {MAX_DEPTH} levels deep.")


class _PlainValues:
    """Turns the parser's nodes into plain values, and counts what aliases repeat."""

    def __init__(self, constructor: Any, unquoted: Callable[[str, Any], Any]) -> None:
        self._constructor, self._unquoted = constructor, unquoted
        self._seen: set[int] = set()
        self._repeated = 0

    def value(self, node: Any, depth: int) -> Any:
        self._visit(node)
        if depth > MAX_DEPTH:
            raise _too_deep()
        if not node.tag.startswith(_CORE) or "python/" in node.tag:
            return [node.tag]  # Tags of the trainer's own, in other sections, must not make the file unreadable.
        if node.id == "sequence":
            return [self.value(item, depth + 1) for item in node.value]
        if node.id == "mapping":
            return self._mapping(node, depth)
        if node.tag == f"{_CORE}null":
            return None
        if node.style and node.tag == f"{_CORE}str":
            return node.value
        return self._unquoted(node.value, self._scalar(node))

    def _visit(self, node: Any) -> None:
        """Count a node that an alias repeats. Refuse a no-break space that would silently become part of a key."""
        if id(node) in self._seen:
            self._repeated += 1 + (len(node.value) // 100 if node.id == "scalar" else 0)
            if self._repeated > MAX_REPEATED:
                raise ValueError(f"The file's aliases repeat more than {MAX_REPEATED:,} values. Use fewer of them.")
        elif node.id == "scalar" and not node.style and _NO_BREAK.search(node.value):
            raise ValueError(f"Line {node.start_mark.line + 1} has no-break spaces: replace them with plain ones.")
        self._seen.add(id(node))

    def _scalar(self, node: Any) -> Any:
        if node.tag not in (f"{_CORE}bool", f"{_CORE}int", f"{_CORE}float"):
            return node.value
        try:
            value = self._constructor.construct_object(node)
        except (ValueError, LookupError):  # Such as 0x_, which only looks like a number.
            return node.value
        is_count = isinstance(value, float) and "e" in node.value.lower() and value.is_integer()  # Such as 1e5.
        return int(value) if is_count else value

    def _mapping(self, node: Any, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, entry in node.value:
            self._visit(key)
            value = self.value(entry, depth + 1)
            line = key.start_mark.line + 1
            if key.tag == f"{_CORE}merge":
                for other in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise ValueError(f"The << in line {line} must be given a mapping, or a list of them.")
                    merged |= other
            elif key.id != "scalar":
                raise ValueError(f"A key in line {line} is a {key.id}, but must be text. Put it in quotes.")
            elif key.value in own:
                raise ValueError(f"Line {line} repeats the key {key.value!r}. Keep one.")
            else:
                own[key.value] = value
        return merged | own
