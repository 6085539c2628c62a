"""The readers of JSON Lines and JSON.

A JSON array is read one item at a time with Python's parser. ijson is not used: it turns a lone surrogate into "?"
silently, refuses the NaN that Python writes, and gives no line numbers.
"""

import codecs
import io
import json
import re
from itertools import accumulate
from typing import Any

import msgspec

from guideloom._ingest.files._decoding import CHUNK
from guideloom._ingest.files._options import ReadOptions
from guideloom._ingest.files._plain_text import Lines
from guideloom._ingest.files._records import Records, not_unicode
from guideloom.errors import RecordError

_SPACE = re.compile(r"[ \t\r\n]*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')  # The last one may be cut off.


def json_lines(lines: Lines, options: ReadOptions) -> Records:
    """Yield each line's object, or the error that says why the line has none."""
    decode = msgspec.json.Decoder(dict).decode
    name = options.text_field
    brackets = 2 * options.max_depth  # A record with fewer bytes than this beside its text cannot be too deep.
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
    """Parse a line that msgspec refused with Python's parser, which accepts NaN and explains errors better."""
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
    """Return a record, or an error if it is too deep or no object. With `bare_text`, a string is a record too."""
    if type(record) in (dict, list) and options.is_too_deep(record):
        return options.too_deep()
    if type(record) is dict or (bare_text and type(record) is str):
        return record
    return RecordError(f"it must be a JSON object, not {json.dumps(record)[:40]}")


class JsonReader:
    """Reads the items of an array, or objects that follow each other, with one at a time in memory.

    After a mistake in the syntax there is no telling where the next item starts, so that ends the file.
    """

    def __init__(self, stream: io.BufferedReader, options: ReadOptions, name: str) -> None:
        self._stream, self._options, self._name = stream, options, name
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._parse = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = 0  # Where the unparsed part of the text begins.
        self._line = 1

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
        """Parse the next value, reading more of the file while it is incomplete. Return its line and its record."""
        limit = self._options.max_record_bytes
        line = self._line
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
        """Move to the next character that is not white space, and return it. At the file's end, return ""."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Read more text, and say if there was any. The unparsed text doubles, so a long item takes linear time."""
        data = self._stream.read(max(CHUNK, len(self._text) - self._at))
        if text := self._decoder.decode(data, final=not data):
            self._text, self._at = self._text[self._at :] + text, 0
        return bool(data or text)

    def _fatal(self, reason: object) -> RecordError:
        return RecordError(
            f"{self._name}, line {self._line}: {reason}. Nothing after it can be read: correct the file."
        )
