"""The reader of WebDataset's tars. Nothing is extracted: a member's name only says which sample and field it is."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from guideloom._ingest.files._decoding import CHUNK, decompressed
from guideloom._ingest.files._guess import is_clutter
from guideloom._ingest.files._input_file import CountingFile, InputFile, printable_name
from guideloom._ingest.files._options import MAX_MEDIA_BYTES
from guideloom._ingest.files._records import NOTHING, Records
from guideloom.errors import GuideLoomError, RecordError

KEY = "__key__"
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)  # The key ends at the first dot after the last slash.
# What describes a whole tar: WebDataset's names for that, and the usual notes.
_OF_THE_TAR = re.compile(r"(\./)?__[^/]*__|(.*/)?(README|LICEN[CS]E)", re.DOTALL)
_BLOCK, _PAGE = tarfile.BLOCKSIZE, 4096
_LONGEST_END = tarfile.RECORDSIZE // _BLOCK + 1  # Two blocks of zeros end a tar, and more fill up its last record.


def tar_samples(source: InputFile, advance: Callable[[int], None] = lambda _: None) -> Records:
    """Yield the samples. A sample is a run of members with one key, and its number, from 1, stands for its line."""
    seen: dict[str, frozenset[str]] = {}
    shapes: dict[frozenset[str], frozenset[str]] = {}  # Samples with the same fields share one set of them.
    number = 0
    for key, members in groupby(_members(source, advance), lambda member: member[0]):
        if key is None:
            for _, name, _ in members:
                yield (
                    number + 1,
                    RecordError(f"a member's name must be of a sample's form, KEY.FIELD, not {name[:200]!r}"),
                )
            continue
        number += 1
        fields: dict[str, Any] = {}
        for _, name, data in members:
            if name in fields or name == KEY:
                raise RecordError(f"{source.name} has {f'{key}.{name}'[:200]!r} twice. Give each sample its own key.")
            fields[name] = data
        if key in seen and seen[key].isdisjoint(fields):
            raise RecordError(
                f"In {source.name}, the files of the sample {key[:200]!r} do not follow one another. Pack it again, "
                "with `tar --sort=name`."
            )
        seen[key] = shapes.setdefault(frozenset(fields), frozenset(fields))
        try:
            sample: Any = {KEY: key} | {name: _value(key, name, data) for name, data in fields.items()}
        except RecordError as error:
            sample = error
        yield number, sample
    if not number:
        yield 1, NOTHING


def _value(key: str, name: str, data: bytes | str) -> Any:
    """Decode a member that is a class, a text or JSON. Any other member stays as its bytes."""
    kind = name.rpartition(".")[2]
    if isinstance(data, str):
        raise RecordError(f"its {name[:60]!r} {data}, not a file that can be stored (the key is {key[:200]!r})")
    try:
        if kind == "cls":
            return int(data.decode("utf-8-sig"))
        if kind == "txt":
            return data.decode("utf-8-sig")
        return json.loads(data) if kind == "json" else data
    except (ValueError, RecursionError) as error:
        wanted = {"cls": "an integer", "json": "JSON", "txt": "UTF-8"}[kind]
        raise RecordError(f"its {name[:60]!r} must be {wanted}, not that of {key[:200]!r} ({error})") from None


def _members(source: InputFile, advance: Callable[[int], None]) -> Iterator[tuple[str | None, str, bytes | str]]:
    """Yield each member's key, its field name and its content. A member without a key gives None and its path."""
    try:
        with source.open(seekable=False) as file:
            raw: io.BufferedReader = io.BufferedReader(CountingFile(source, file, advance), CHUNK)
            stream = decompressed(raw, source.name)  # tarfile would check no CRC, and stop after the first stream.
            with _Tar.open(fileobj=stream, mode="r|", bufsize=2**16, ignore_zeros=True, encoding="utf-8") as tar:
                tar.has_checksums = stream is not raw
                while member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]
                    path = printable_name(member.name)
                    if member.isdir() or is_clutter(path, "./..") or _OF_THE_TAR.fullmatch(path):
                        continue
                    name = _NAME.fullmatch(path)
                    yield (name[1], name[2].lower(), _content(tar, member)) if name else (None, path, b"")
                tar.check_end()
    except GuideLoomError:
        raise
    except _ZerosError as error:
        raise RecordError(
            f"{source.name} is truncated or damaged: it has zeros at byte {error}, where members may be lost. Copy it "
            "again. If it is sound, and was joined with `cat` or padded, pack it again as one plain tar."
        ) from None
    except (tarfile.TarError, EOFError, RecursionError) as error:
        raise RecordError(
            f"{source.name} is truncated, damaged or not a tar ({error}). Copy it again or, if it is compressed with "
            "anything but gzip, zstd, bzip2 or xz, decompress it."
        ) from None


def _content(tar: "_Tar", member: tarfile.TarInfo) -> bytes | str:
    """Return a member's bytes or, if it cannot be stored, a text that says why."""
    if not member.isreg():
        return "is a link or a device (tar stores what links lead to with --dereference --hard-dereference)"
    if member.size > MAX_MEDIA_BYTES:
        return f"is larger than {MAX_MEDIA_BYTES:,} bytes"
    data = tar.extractfile(member).read(member.size)  # type: ignore[union-attr]
    tar.zeros_from = member.offset_data + len(data.rstrip(b"\0"))
    return data


class _ZerosError(Exception):
    """A tar has zeros that are not its end. The message is their position."""


class _StrictHeader(tarfile.TarInfo):
    """Raises for a damaged header, which tarfile would silently take for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        offset = tar.offset
        try:
            member = super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]  # A block of zeros.
            tar.zero_blocks += 1
            raise
        except tarfile.EmptyHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None
        if tar.zero_blocks:
            tar.check_joint(offset)
        tar.zero_blocks, tar.zeros_from = 0, tar.offset
        return member


class _Tar(tarfile.TarFile):
    """Tells the zeros that end a tar, or stand between joined tars, from the zeros that a damaged disk leaves."""

    tarinfo = _StrictHeader
    has_checksums = False  # Whether it is compressed, so that the decompressor would notice damage.
    start = 0  # Where the current tar begins, if several were joined.
    zero_blocks = 0  # The blocks of zeros since the last member.
    zeros_from = 0  # Where the zeros begin, counting any at the end of that member.

    def check_joint(self, offset: int) -> None:
        """Raise unless the zeros before the header at this offset are exactly the end of a tar."""
        fills_a_record = (offset - self.start) % tarfile.RECORDSIZE == 0
        is_an_end = self.zero_blocks == 2 or (2 < self.zero_blocks <= _LONGEST_END and fills_a_record)
        may_be_a_lost_page = not self.has_checksums and offset % _PAGE == 0 and offset - self.zeros_from >= _PAGE
        if may_be_a_lost_page or not is_an_end:
            raise _ZerosError(f"{self.zeros_from:,}")
        self.start = offset

    def check_end(self) -> None:
        if not self.zero_blocks:
            raise EOFError("its end is missing")
        if self.zero_blocks > _LONGEST_END and not self.has_checksums:  # As an unfinished download leaves.
            raise _ZerosError(f"{self.zeros_from:,}")
