"""Readers of plain text, JSON Lines and JSON."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TypeAlias

import msgspec

from guideloom._ingest.files._records import HAS_NULS, InputWarning, ReadOptions, Records, decoded, not_unicode
from guideloom._ingest.files._text import CHUNK
from guideloom.errors import RecordError

# The lines that are not blank, with their numbers. One that is too long is None.
Lines: TypeAlias = Iterator[tuple[int, bytes | None]]

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')  # The last one may be cut off.
_LINE_END = re.compile(rb"[ \t]*\n")
_END_OF_TEXT = re.compile(r"<\|end_?of_?text\|>|</s>|<eos>")  # Code and articles spell these too, within a line.

NO_SEPARATOR = InputWarning("the text of --split-on is in no file of plain text, so nothing was split")


def lines_of(stream: io.BufferedReader, limit: int, start: int = 0, end: int | None = None, number: int = 0) -> Lines:
    """Read the lines that begin after byte `start` (or at the file's start) and up to byte `end`.

    `number` is the count of newlines before `start`.
    """
    readline, position = stream.readline, 0 if end is None else stream.tell()
    if start:
        position, number = stream.seek(start) + _skip_line(stream), number + 1
    last = sys.maxsize if end is None else end if start else max(end, position)  # Line 1 may follow a mark.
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
    """Read the documents of plain text, and refuse a separator that remains in them."""
    if options.split_on:
        records = _text_between(stream, options.split_on, options)
    elif options.split_text == "file":
        records = _text_file(stream, options)
    else:
        records = (_text_lines if options.split_text == "line" else _text_paragraphs)(lines, options)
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
    advice = f"give --split-on '{separator}'"
    if options.format != "text":
        raise RecordError(
            f"{place}: {separator} would be learned as ordinary text. To end a document there, {advice}. To keep it as "
            "text, give --format text."
        )
    return InputWarning(f"with --format text, {separator} stays ordinary text (to end a document there, {advice})")


def _separator_in(text: str) -> re.Match[str] | None:
    """Find an end-of-text that follows a sentence, or begins or ends a line. One like an HTML tag must stand alone."""
    for found in _END_OF_TEXT.finditer(text):
        before = text[found.start() - 1] if found.start() else "\n"
        after = text[found.end() : found.end() + 1] or "\n"
        if before == after == "\n" or ("|" in found[0] and (before in "\n.!?" or after == "\n")):
            return found
    return None


def _text_file(stream: io.BufferedReader, options: ReadOptions) -> Records:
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
    """Read the texts between separators. Each loses its last line end, and that of the separator before it."""
    mark, limit = separator.replace("\r\n", "\n").encode(), options.max_record_bytes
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
    first = previous = size = 0
    for number, line in lines:
        if first and number > previous + 1:
            yield first, finished()
            parts, first, size = [], 0, 0
        first, previous = first or number, number
        size += options.max_record_bytes + 1 if line is None else len(line)
        if line and size <= options.max_record_bytes:
            parts.append(line)
    if first:
        yield first, finished()


def json_lines(lines: Lines, options: ReadOptions) -> Records:
    decode, name, brackets = msgspec.json.Decoder(dict).decode, options.text_field, 2 * options.max_depth
    for number, line in lines:
        if line is None:
            yield number, options.too_large()
            continue
        try:
            record = decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            yield number, _leniently(line, options)
            continue
        text = record.get(name)
        shallow = type(text) is str and len(line) - len(text) < brackets  # The usual case, and much quicker to see.
        yield number, record if shallow or not options.is_too_deep(record) else options.too_deep()


def _leniently(line: bytes, options: ReadOptions) -> Any:
    """Give a line that the fast parser refused to Python's, which takes the NaN that it writes, and explains more."""
    try:
        return _checked(json.loads(line.decode("utf-8-sig").rstrip("\r\n")), options, bare_text=False)
    except UnicodeError as error:
        return not_unicode(error)
    except RecursionError:
        return options.too_deep()
    except ValueError as error:
        return _refusal(error, options)


def _refusal(error: ValueError, options: ReadOptions, start: int = 0) -> RecordError:
    """Say why the record at `start` in the parser's text could not be parsed."""
    if not isinstance(error, json.JSONDecodeError):
        return RecordError(f"it is not valid JSON ({error})")
    # Too much nesting comes first, since it depends on the version of Python whether the parser gets past it.
    brackets = re.sub(r"[^][{}]+", "", _STRING.sub("", error.doc[start : error.pos]))
    if any(depth > options.max_depth for depth in accumulate(1 if bracket in "[{" else -1 for bracket in brackets)):
        return options.too_deep()
    reason = "more follows the first value" if error.msg == "Extra data" else error.msg.removesuffix(" at")
    return RecordError(f"it is not valid JSON ({reason}, at {error.doc[error.pos : error.pos + 20]!r})")


def _checked(record: Any, options: ReadOptions, *, bare_text: bool) -> Any:
    if type(record) in (dict, list) and options.is_too_deep(record):
        return options.too_deep()
    if type(record) is dict or (bare_text and type(record) is str):
        return record
    return RecordError(f"it must be a JSON object, not {json.dumps(record)[:40]}")


class JsonValues:
    """Reads the items of an array, or objects that follow each other, with one at a time in memory.

    After a mistake in the syntax there is no telling where the next item starts, so that ends the file.
    """

    def __init__(self, stream: io.BufferedReader, options: ReadOptions, name: str) -> None:
        self._stream, self._options, self._name = stream, options, name
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Records:
        while first := self._peek():
            if first != "[":
                yield self._item(bare_text=False)
                continue
            self._move(self._at + 1)
            while self._peek() != "]":
                yield self._item(bare_text=True)
                if (after := self._peek()) not in (",", "]"):
                    raise self._fatal(f"the array {'lacks a comma' if after else 'is cut off'}")
                if after == ",":
                    self._move(self._at + 1)
            self._move(self._at + 1)

    def _item(self, *, bare_text: bool) -> tuple[int, Any]:
        limit, line = self._options.max_record_bytes, self._line
        while True:
            try:
                record, end = self._parse(self._text, self._at)
                if end < len(self._text) - 2 or not self._read_more():  # A number may go on in the next chunk.
                    break
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if unfinished and len(self._text) - self._at > limit:
                    raise self._fatal(self._options.too_large()) from None
                if not (unfinished and self._read_more()):
                    refusal = _refusal(error, self._options, self._at)
                    self._move(error.pos)
                    raise self._fatal(refusal) from None
            except RecursionError:
                raise self._fatal(self._options.too_deep()) from None
            except ValueError as error:
                raise self._fatal(_refusal(error, self._options)) from None
        if 4 * (end - self._at) > limit and len(self._text[self._at : end].encode(errors="surrogateescape")) > limit:
            raise self._fatal(self._options.too_large())
        self._move(end)
        return line, _checked(record, self._options, bare_text=bare_text)

    def _peek(self) -> str:
        """Go to the next character that is not white space. At the file's end there is none."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double what is unparsed, so that a long item is not parsed anew for every chunk."""
        data = self._stream.read(max(CHUNK, len(self._text) - self._at))
        if text := self._decoder.decode(data, final=not data):
            self._text, self._at = self._text[self._at :] + text, 0
        return bool(data or text)

    def _fatal(self, reason: object) -> RecordError:
        return RecordError(
            f"{self._name}, line {self._line}: {reason}. Nothing after it can be read: correct the file."
        )
