"""Telling data from the files that tools and people leave beside it, by name."""

import os
import re
import warnings
from fnmatch import fnmatchcase

_SEPARATOR = re.compile(f"[/{re.escape(os.sep)}]")
_CLUTTER = re.compile(r"\..*|__pycache__|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini")
_RECORDS = re.compile(r".*\.(jsonl|ndjson|json|parquet|csv|tsv)(\.\w+)?", re.IGNORECASE)
_TEXT = re.compile(r".*\.txt(\.\w+)?", re.IGNORECASE)
_TRAINING = re.compile(r"(.*[^a-z])?train(ing)?([^a-z].*)?", re.IGNORECASE)
_HELD_OUT = re.compile(r"(.*[^a-z])?(val|valid|validation|test|dev|eval)([^a-z].*)?", re.IGNORECASE)
_NOTES = re.compile(
    r"((README|LICEN[CS]E)([-_.][a-z]{2}|-[a-z]{3,6}|-[0-9]\.[0-9])?|NOTICE|COPYING|CITATION|CHANGELOG|AUTHORS"
    r"|(MD5|SHA[0-9]+|CHECK)SUMS?)(\.(md|txt|rst|html|cff|bib))?"
    r"|.*\.(md5|sha1|sha256|sha512)|dataset_infos?\.json|_(common_)?metadata|_(started|committed)_\w+",
    re.IGNORECASE,
)


def is_clutter(path: str, pattern: str = "") -> bool:
    """Say whether a path leads through anything hidden or a system's own, which the glob `pattern` does not spell."""
    spelled = list(filter(_CLUTTER.fullmatch, _SEPARATOR.split(pattern)))
    clutter = filter(_CLUTTER.fullmatch, _SEPARATOR.split(path))
    return any(name not in spelled and not any(fnmatchcase(name, own) for own in spelled) for name in clutter)


def without_notes(paths: list[str]) -> list[str]:
    """Leave out what only describes record files. Among plain texts, a README may be one of them."""
    data = [path for path in paths if not _is(_NOTES, path)]
    return data if any(_is(_RECORDS, path) for path in data) else paths


def warn_of_strays(paths: list[str]) -> None:
    has_records = any(_is(_RECORDS, path) for path in paths)
    strays = [p for p in paths if _is(_NOTES, p) or (has_records and not _is(_RECORDS, p) and not _is(_TEXT, p))]
    if any(_is(_TRAINING, path) for path in paths):
        strays = sorted({*strays, *(path for path in paths if _is(_HELD_OUT, path) and not _is(_TRAINING, path))})
    if 0 < len(strays) < len(paths):
        more = f" and {len(strays) - 3:,} more" if len(strays) > 3 else ""
        warnings.warn(
            f"The inputs include {', '.join(strays[:3])}{more}. If that is no training data, name the rest with a "
            "glob, such as 'corpus/*.jsonl'.",
            stacklevel=3,
        )


def _is(kind: re.Pattern[str], path: str) -> bool:
    return bool(kind.fullmatch(os.path.basename(path)))
