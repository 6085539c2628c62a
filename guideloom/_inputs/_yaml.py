"""Reading a YAML file as people write them. Nothing in it is executed."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from guideloom._util import require

MAX_BYTES = 2**20
MAX_DEPTH = 64
_MAX_KEYS = 10_000  # In one mapping, after merges: with some PyYAML releases, each `<<` can double them.
_EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
_NO_BREAK = re.compile(r"^\xa0|:\xa0|\xa0$")

yaml = require("yaml", "text")


class _Loader(yaml.SafeLoader):  # type: ignore[name-defined,misc]
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth >= MAX_DEPTH:
            raise ValueError(f"The file is nested more than {MAX_DEPTH} levels deep.")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_scalar_node(self, anchor: Any) -> Any:
        node = super().compose_scalar_node(anchor)
        if not node.style and _NO_BREAK.search(node.value):  # It would pass for a part of a key or of a value.
            raise ValueError(f"Line {node.start_mark.line + 1} has no-break spaces: replace them with plain ones.")
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:  # PyYAML would keep the last in silence.
                    raise ValueError(f"Line {key.start_mark.line + 1} repeats the key {key.value!r}. Keep one.")
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MAX_KEYS:
            raise ValueError(f"The mapping in line {node.start_mark.line + 1} has more than {_MAX_KEYS:,} keys.")


def _exponent(loader: Any, node: Any) -> int | float:
    number = float(node.value.replace("_", ""))
    return int(number) if number.is_integer() else number


# PyYAML takes 1e5 for text. And tags of the trainer's own, in other sections, must not make the file unreadable.
_Loader.add_implicit_resolver("!exponent", _EXPONENT, list("-+0123456789"))
_Loader.add_constructor("!exponent", _exponent)
_Loader.add_constructor(None, lambda loader, node: [node.tag])


class _DecimalLoader(_Loader):
    def compose_scalar_node(self, anchor: Any) -> Any:
        node = super().compose_scalar_node(anchor)
        if node.tag == "tag:yaml.org,2002:int" and node.value.isdecimal():
            node.value = str(int(node.value))
        return node


def read_yaml(path: str | os.PathLike[str], *, octal: bool = True) -> Any:
    """Return the document, or raise a `ValueError` that says where it is wrong. With `octal`, 0500 is 320."""
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"The file has more than {MAX_BYTES:,} bytes, which is too much for a configuration.")
    loader = _Loader if octal else _DecimalLoader
    try:
        return yaml.load(_without_json_tabs(data), loader)  # From bytes, it knows UTF-8, UTF-16 and their marks.
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"Line {mark.line + 1}, column {mark.column + 1}"
        hint = " The file has no-break spaces: replace them with plain ones." if "\xa0" in (mark.buffer or "") else ""
        raise ValueError(f"{place} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"The file is not text in UTF-8 ({str(error).splitlines()[0]}). Save it as UTF-8.") from None


def _without_json_tabs(data: bytes) -> bytes:
    """JSON is YAML too, unless it is indented with tabs. In valid JSON, no tab is part of a text."""
    with suppress(ValueError, RecursionError):
        json.loads(text := data.decode(json.detect_encoding(data)))
        return text.replace("\t", " ").encode()
    return data
