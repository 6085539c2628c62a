"""What the commands share: safe text, JSON output and a progress bar."""

import json
import os
import re
import sys
from typing import Any

from guideloom._io import without_secrets

# Control characters other than newline and tab, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _printable(text: str) -> str:
    """Spell out whatever a terminal would act on, or could not encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    print(_printable(text))


def note(text: str) -> None:
    print(_printable(text), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def say_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def shown_path(path: str) -> str:
    """Return a path as results name it: absolute or, for a URL, without its secrets."""
    path = path.removeprefix("file://")
    full = without_secrets(path) if "://" in path else os.path.join(os.getcwd(), os.path.expanduser(path))
    return full.rstrip("/") or "/"


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / max(1, whole):.1%})"
