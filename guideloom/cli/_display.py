"""What the commands print with: text that is safe for a terminal, and JSON."""

import json
import os
import sys
from typing import Any

from guideloom import printable, without_secrets


def say(text: str = "") -> None:
    print(printable(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def say_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def say_result(result: Any, as_json: bool) -> None:
    """Print what `describe` or `find` returned."""
    if as_json:
        say_json(result.to_dict())
    else:
        print(result)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shown_path(path: str) -> str:
    """Return a path as results name it: absolute or, for a URL, without its secrets."""
    path = path.removeprefix("file://")
    full = without_secrets(path) if "://" in path else os.path.join(os.getcwd(), os.path.expanduser(path))
    return full.rstrip("/") or "/"


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / max(1, whole):.1%})"
