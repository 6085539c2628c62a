"""The check that a folder or a glob brings only training data: no held-out split, second copy or stray file.

The check goes by names, and only refuses: it never changes what is read. A file that the user names as an input of its
own is always taken.
"""

import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from guideloom._core import common_folder
from guideloom._ingest._split_names import HELD_OUT, ONLY_HELD_OUT, TRAINING
from guideloom._ingest.files._decoding import COMPRESSED
from guideloom._ingest.files._guess import ARROW_CACHE, RECORDS, RECORDS_SUFFIX, TEXT, first_few, is_named_like
from guideloom._ingest.files._input_file import InputFile

_FEW_TEXTS = 20  # So few .txt files are the parts of a corpus. More may be documents, which are named by their titles.
_TAR = re.compile(r".*\.(tar(\.\w+)?|tgz)", re.IGNORECASE)
_CODE = re.compile(
    r".*\.(py|pyi|ipynb|sh|c|h|cc|cpp|hpp|cu|cs|java|kt|scala|go|rs|js|jsx|mjs|ts|tsx|vue|rb|php|pl|lua|r|jl|swift|m|hs"
    r"|ml|ex|dart|sql|css|html|yaml|yml|toml|cfg|ini|cmake)|Makefile|Dockerfile",
    re.IGNORECASE,
)
_SCRIPT = re.compile(r".*\.(sh|bash|bat|ps1)|(download|fetch|get|prepare|preprocess).*\.(py|ipynb)", re.IGNORECASE)
_LEFTOVER = re.compile(  # The folder is Spark's.
    r"(\.(part|partial|crdownload|download|incomplete|aria2|tmp|bak|backup|old|orig|swp)|~)$"
    r"|(^|[/\\])(_temporary[/\\]|(wget-log(\.[0-9]+)?|nohup\.out)$)",
    re.IGNORECASE,
)
_COPY_MARK = re.compile(
    r"( ?\([0-9]+\)|( - |[-_. ])(copy( [0-9]+)?|backup|bak|old|orig))(?=(\.\w+)*$)|\.[0-9]$", re.IGNORECASE
)

_NAME_EACH = "name each file or folder as an input of its own"


def check_inputs(files: Sequence[InputFile], *, format_by_name: bool = False, to_take_all: str = _NAME_EACH) -> None:
    """Refuse a failed download, and a folder or a glob whose files should not all be trained on.

    Args:
        files: The files that will be read, from one call of `find_files`.
        format_by_name: Whether a file that is not named as records would become a document of plain text.
        to_take_all: How the user can ask for all the files, if not by giving several inputs.
    """
    files = [file for file in files if not file.is_marker]
    by_input: dict[int, list[InputFile]] = defaultdict(list)
    for file in files:
        file.refuse_failed_download()
        by_input[file.input_number].append(file)
    for found in by_input.values():
        if len(found) > 1 and (objection := _objection(found, format_by_name)):
            raise ValueError(f"{objection} To read them all, {to_take_all}.")
    # Separate inputs only get a warning: the user named them, unless the shell expanded a glob without quotes.
    if len(by_input) > 1 and (objection := _objection(files, format_by_name)):
        warnings.warn(f"{objection} Since they were named one by one, all are read.", stacklevel=3)


def _objection(files: list[InputFile], format_by_name: bool) -> str | None:
    """Return what is wrong with reading these files together and how to avoid it, or None if nothing is."""
    paths = [file.name for file in files]
    is_code = 2 * sum(is_named_like(_CODE, path) for path in paths) > len(paths)
    if held_out := _held_out(paths, is_code):
        return held_out
    if not is_code:  # Source code has backups, links and scripts as a matter of course.
        if copies := _copies(files):
            pairs = first_few([f"{copy} beside {original}" for copy, original in copies.items()])
            return f"The inputs include {pairs}, so records would come twice. {_leave_out(copies, paths)}"
        leftovers = [path for path in paths if _LEFTOVER.search(path) or is_named_like(ARROW_CACHE, path)]
        if 0 < len(leftovers) < len(paths):
            what = "an unfinished download, a backup, a log or a cache"
            return f"The inputs include {first_few(leftovers)}, named like {what}. {_leave_out(leftovers, paths)}"
        if scripts := _scripts(paths):
            return f"The inputs include the script {first_few(scripts)} among the data. {_leave_out(scripts, paths)}"
    has_records = format_by_name and any(is_named_like(RECORDS, path) for path in paths)
    if has_records and (others := [p for p in paths if not is_named_like(RECORDS, p) and not is_named_like(TEXT, p)]):
        return (
            f"Among files of records, the inputs include {first_few(others)}, which may be no data. "
            f"{_leave_out(others, paths)} If all files have one format, give --format, such as --format text."
        )
    return None


def _leave_out(unwanted: Iterable[str], paths: list[str]) -> str:
    """Tell the user how to leave files out: with a glob, if their suffix tells them from the wanted files."""
    unwanted = set(unwanted)
    root = common_folder(paths)
    wanted = [path for path in paths if path not in unwanted]
    suffix = re.search(r"(\.[^./\\]+)?(\.(gz|zst|bz2|xz))?$", wanted[0])
    pattern = f"*{suffix[0] if suffix else ''}"
    if all(fnmatchcase(path, pattern) != (path in unwanted) for path in paths):
        return f"Give the input as {_glob(root, wanted, pattern)!r}."
    return "Move that out of the inputs, or name the rest with a glob."


def _glob(root: str, paths: list[str], name: str) -> str:
    is_flat = all(path == root + os.path.basename(path) for path in paths)
    return glob.escape(root) + (name if is_flat else f"**/{name}")


# Held-out splits


def _held_out(paths: list[str], is_code: bool) -> str | None:
    """Return a message if some of these files are named like a held-out split."""
    root = common_folder(paths)
    record_files = [path for path in paths if _has_many_records(path)] if not is_code else []
    # The name of a file of many records tells what it is for. Any other may be a title, such as "Turing test.txt".
    training, held_out = _splits(_entries(record_files, root))
    if not (training and held_out):
        training, held_out = _splits(_top_folders(paths, root) if is_code else _entries(paths, root))
        twins = {_without_split(path) for path in training} & {_without_split(path) for path in held_out}
        training = [path for path in training if _without_split(path) in twins]
        held_out = [path for path in held_out if _without_split(path) in twins and not is_named_like(_CODE, path)]
    if not held_out:
        texts = [path for path in paths if is_named_like(TEXT, path)] if len(paths) <= _FEW_TEXTS else []
        if not is_code and (held_out := _held_out_alone(sorted({*record_files, *texts}), root)):
            return f"The inputs include {first_few(held_out)}, named like held-out data. {_leave_out(held_out, paths)}"
        return None
    names = {os.path.basename(path) for path in training}
    word = next(TRAINING.finditer(min(names)))[0]
    pattern = names.pop() if len(names) == 1 else f"*{word}*"
    splits = {*training, *held_out}
    others = [path for path in paths if splits.isdisjoint(_entries([path], root))]
    rest = f" That leaves out {first_few(others)}: name what you want of it as further inputs." if others else ""
    return (
        f"The inputs include {first_few(held_out)} beside {first_few(training)}, so held-out data would be trained on. "
        f"Give the input as {_glob(root, training, pattern)!r}, and make each split a dataset of its own."
        f"{rest}"
    )


def _held_out_alone(paths: list[str], root: str) -> list[str]:
    """Find held-out files beside data that is not named for training: "val.txt", "test/0.tar", or "x_dev" by "x"."""
    others = {path for path in paths if not HELD_OUT.search(path, len(root))}
    twins = set(map(_without_split, others))

    def is_held_out(path: str) -> bool:
        names = re.split(r"[/\\]", path[len(root) :])
        if any(map(TRAINING.search, names)):
            return False
        return _without_split(path) in twins or any(map(ONLY_HELD_OUT.fullmatch, names))

    return [path for path in paths if others and path not in others and is_held_out(path)]


def _has_many_records(path: str) -> bool:
    """Say whether a file is named like a file of many records."""
    return is_named_like(RECORDS, path) or is_named_like(_TAR, path)


def _entries(paths: list[str], root: str) -> list[str]:
    """List the files, and the folders that lie between them and the root."""
    entries: set[str] = set()
    for path in paths:
        while len(path) > len(root) and path not in entries and os.path.basename(path):
            entries.add(path)
            path = os.path.dirname(path)
    return sorted(entries)


def _top_folders(paths: list[str], root: str) -> list[str]:
    """List the root's entries, if all are named like splits. In source code, `tests/` beside `src/` is no split."""
    names = {re.split(r"[/\\]", path[len(root) :])[0] for path in paths}
    are_splits = all(TRAINING.search(name) or HELD_OUT.search(name) for name in names)
    return sorted(root + name for name in names) if are_splits else []


def _splits(entries: list[str]) -> tuple[list[str], list[str]]:
    """Pick the files and folders that are named for training, and those that are named as held out."""
    training, held_out = [], []
    for path in entries:
        name = os.path.basename(path)
        if TRAINING.search(name):
            training.append(path)
        elif HELD_OUT.search(name):
            held_out.append(path)
    return training, held_out


def _without_split(path: str) -> tuple[str, str]:
    """Return what "wiki.train-01.txt" and "wiki.test.txt" share: a folder, and the other letters before the suffix."""
    folder, name = os.path.split(path)
    word = TRAINING.search(name) or HELD_OUT.search(name)
    before, after = (name[: word.start()], name[word.end() :]) if word else ("", name)
    return folder, re.sub(r"-of-|[\W\d_]", "", before + after.partition(".")[0]).lower()


# Copies and scripts


def _copies(files: list[InputFile]) -> dict[str, str]:
    """Map the name of each file that repeats another file to the name of the original."""
    sizes = {file.name: file.size for file in files}
    first_of: dict[object, str] = {}
    copies = {}
    for file in files:
        name = COMPRESSED.sub("", file.name)
        stem, suffix = os.path.splitext(name)
        keys: list[object] = [(stem, "records in any format") if RECORDS_SUFFIX.fullmatch(suffix) else name]
        if (
            file.inode and file.size and (_has_many_records(name) or is_named_like(TEXT, name))
        ):  # Equal media may be linked.
            keys.append((file.inode, file.size, file.version))
        for key in keys:
            original = first_of.setdefault(key, file.name)
            if original != file.name and original not in copies:
                copies[file.name] = original
        original = _COPY_MARK.sub("", file.name)  # As browsers, wget and file managers name a second copy.
        if original != file.name and file.size and sizes.get(original) == file.size and original not in copies:
            copies[file.name] = original
    return copies


def _scripts(paths: list[str]) -> list[str]:
    """Find the scripts that fetched or made the data, which often hold a token."""
    scripts = [path for path in paths if is_named_like(_SCRIPT, path)]
    data = [path for path in paths if _has_many_records(path) or is_named_like(TEXT, path)]
    return scripts if len(scripts) <= len(data) == len(paths) - len(scripts) else []
