"""The reader of plain text, and cutting any text file into lines."""

import io
import re
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

from guideloom._ingest.files._decoding import CHUNK
from guideloom._ingest.files._options import ReadOptions
from guideloom._ingest.files._records import HAS_NULS, InputWarning, Records, decoded, not_unicode
from guideloom.errors import RecordError

# The lines that are not blank, with their numbers. A line that is too long is None.
Lines: TypeAlias = Iterator[tuple[int, bytes | None]]

_LINE_END = re.compile(rb"[ \t]*\n")
_END_OF_TEXT = re.compile(r"<\|end_?of_?text\|>|</s>|<eos>")  # Code and articles spell these too, within a line.

NO_SEPARATOR = InputWarning("the text of --split-on is in no file of plain text, so nothing was split")


def lines_of(stream: io.BufferedReader, limit: int, start: int = 0, end: int | None = None, number: int = 0) -> Lines:
    """Yield the lines that begin after byte `start` (or at the file's start) and up to byte `end`.

    `limit` is the most bytes in a line, and `number` is the count of newlines before `start`.
    """
    readline = stream.readline
    position = 0 if end is None else stream.tell()
    last = sys.maxsize if end is None else end
    if start:
        position = stream.seek(start) + _skip_line(stream)
        number += 1
    else:
        last = max(last, position)  # Line 1 belongs to the first part, even if a byte-order mark is longer than that.
    while position <= last and (line := readline(limit + 2)):
        position += len(line)
        number += 1
        if len(line) > limit and len(line.removesuffix(b"\n").removesuffix(b"\r")) > limit:
            yield number, None
            position += 0 if line.endswith(b"\n") else _skip_line(stream)
        elif not line.isspace():
            yield number, line


def _skip_line(stream: io.BufferedReader) -> int:
    skipped = 0
    while part := stream.readline(CHUNK):
        skipped += len(part)
        if part.endswith(b"\n"):
            break
    return skipped


def plain_text(stream: io.BufferedReader, lines: Lines, options: ReadOptions, name: str) -> Records:
    """Yield the documents of plain text. Refuse an end-of-text token that seems to separate documents within one."""
    if options.split_on:
        records = _text_between(stream, options.split_on, options)
    elif options.split_text == "file":
        records = _text_file(stream, options)
    elif options.split_text == "line":
        records = _text_lines(lines, options)
    else:
        records = _text_paragraphs(lines, options)
    for number, text in records:
        if type(text) is not str:
            yield number, text
        elif options.encoding is None and "\0" in text:
            yield number + text.count("\n", 0, text.index("\0")), RecordError(HAS_NULS)
        else:
            if options.makes_documents and "<" in text and (found := _separator_in(text)):
                line = number + text.count("\n", 0, found.start())
                yield line, _about_separator(found[0], f"{name}, line {line}", options)
            yield number, text


def _about_separator(separator: str, place: str, options: ReadOptions) -> InputWarning:
    """Raise for an end-of-text token in a text, or return a warning if the user has asked for `--format text`."""
    advice = f"give --split-on '{separator}'"
    if options.format != "text":
        raise RecordError(
            f"{place}: {separator} would be learned as ordinary text. To end a document there, {advice}. To keep it as "
            "text, give --format text."
        )
    return InputWarning(f"with --format text, {separator} stays ordinary text (to end a document there, {advice})")


def _separator_in(text: str) -> re.Match[str] | None:
    """Find an end-of-text token that follows a sentence, or begins or ends a line.

    A token that looks like an HTML tag counts only if it has a line to itself.
    """
    for found in _END_OF_TEXT.finditer(text):
        before = text[found.start() - 1] if found.start() else "\n"
        after = text[found.end() : found.end() + 1] or "\n"
        if before == after == "\n" or ("|" in found[0] and (before in "\n.!?" or after == "\n")):
            return found
    return None


def _text_file(stream: io.BufferedReader, options: ReadOptions) -> Records:
    """Yield the whole file as one document."""
    data = bytearray()
    while len(data) <= options.max_record_bytes and (chunk := stream.read(CHUNK)):
        data += chunk
    if len(data) > options.max_record_bytes:
        yield 1, options.too_large(", or see --split-text and --split-on")
        return
    try:
        yield 1, data.decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        yield 1 + data.count(b"\n", 0, error.start), not_unicode(error)


def _text_between(stream: io.BufferedReader, separator: str, options: ReadOptions) -> Records:
    """Yield the texts between separators. Each loses its last line end, and the line end after its separator."""
    mark = separator.replace("\r\n", "\n").encode()
    limit = options.max_record_bytes
    line = 1
    for index, (data, newlines, is_last) in enumerate(_split(stream, mark, limit + 3)):
        if is_last and not index:
            yield line, NO_SEPARATOR
        line_end = _LINE_END.match(data) if index else None
        start, first_line = (line_end.end(), line + 1) if line_end else (0, line)
        text = data[start:].removesuffix(b"\n")
        if len(text) > limit or len(data) > limit + 2:
            yield first_line, options.too_large()
        elif text.strip():
            yield first_line, decoded(text)
        line += newlines + mark.count(b"\n")


def _split(stream: io.BufferedReader, mark: bytes, limit: int) -> Iterator[tuple[bytes, int, bool]]:
    """Yield each part, its count of newlines, and whether it is the last. CRLF becomes LF.

    Of a long part, only the first `limit` bytes are sure to come.
    """
    pending = bytearray()
    beginning, newlines = b"", 0  # Of a part that is too long to keep.
    while chunk := stream.read(CHUNK):
        if chunk.endswith(b"\r") and stream.peek().startswith(b"\n"):
            chunk += stream.read(1)
        searched = max(0, len(pending) - len(mark) + 1)
        pending += chunk.replace(b"\r\n", b"\n")
        if pending.find(mark, searched) >= 0:
            *parts, rest = bytes(pending).split(mark)
            for part in parts:
                yield beginning or part, newlines + part.count(b"\n"), False
                beginning, newlines = b"", 0
            pending = bytearray(rest)
        if len(pending) > limit + len(mark):
            beginning = beginning or bytes(pending[:limit])
            newlines += pending.count(b"\n", 0, -len(mark))
            del pending[: -len(mark)]  # What stays may be the start of a mark.
    yield beginning or bytes(pending), newlines + pending.count(b"\n"), True


def _text_lines(lines: Lines, options: ReadOptions) -> Records:
    for number, line in lines:
        yield number, options.too_large() if line is None else decoded(line.removesuffix(b"\n").removesuffix(b"\r"))


def _text_paragraphs(lines: Lines, options: ReadOptions) -> Records:
    def finished() -> Any:
        if size > options.max_record_bytes:
            return options.too_large()
        return decoded(b"".join(parts).replace(b"\r\n", b"\n").removesuffix(b"\n"))

    parts: list[bytes] = []
    first = previous = 0  # The numbers of the paragraph's first line, and of its last line so far.
    size = 0
    for number, line in lines:
        if first and number > previous + 1:
            yield first, finished()
            parts, first, size = [], 0, 0
        first = first or number
        previous = number
        size += options.max_record_bytes + 1 if line is None else len(line)
        if line and size <= options.max_record_bytes:
            parts.append(line)
    if first:
        yield first, finished()
