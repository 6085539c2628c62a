"""Users' text, made safe to print."""

import re
import sys

# Control characters other than newline and tab, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return a text with escapes in place of the characters that a terminal would act on, or could not encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return without_controls(text).encode(encoding, "backslashreplace").decode(encoding)


def without_controls(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
