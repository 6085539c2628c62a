"""Refusing token files whose names show that some are held-out data. Tools put val.bin right beside train.bin.

The words that mean "held out" are those that `build` knows. A directory is refused at any difference in those words,
since the user has chosen no files. A glob is the user's choice, so it is refused only on a clearer sign: a name with
"train" beside the held-out name, or a held-out name that says nothing else.
"""

import os
import re
from collections.abc import Sequence

from guideloom._core import common_folder
from guideloom._ingest import HELD_OUT, ONLY_HELD_OUT, TRAINING
from guideloom.errors import SchemaError

_WORD = re.compile(r"h[eo]ld[-_]out|[a-z]+")
_MASK = "mask"  # OLMo keeps label masks beside the tokens, in files of the same suffix.


def _words(name: str) -> set[str]:
    return set(_WORD.findall(name.lower()))


def _purposes(name: str) -> frozenset[str]:
    """Return the words of a name which say that a file is not for training."""
    return frozenset(word for word in _words(name) if word == _MASK or HELD_OUT.match(word))


def refuse_mixed_directory(directory: str, paths: Sequence[str]) -> None:
    """Raise unless the names of all files in a directory say the same of their purpose."""
    examples = {_purposes(name): name for name in map(os.path.basename, paths)}
    if len(examples) > 1:
        one, other, *_ = examples.values()
        raise SchemaError(
            f"{directory} holds both {one} and {other}, which seem to serve different purposes. "
            "Name the files that you mean with a glob, such as '*train*', or '*' for all of them."
        )


def refuse_mixed_glob(pattern: str, paths: Sequence[str]) -> None:
    """Raise if a glob such as '*.bin' takes val.bin along with train.bin. One that ends in '*' asks for all files."""
    if pattern.endswith("*"):
        return
    shared = len(common_folder(paths))
    names = {path: path[shared:] for path in paths}
    held_out = {path: name for path, name in names.items() if _purposes(name) and "train" not in _words(name)}
    training = [path for path in paths if path not in held_out]
    if not any(ONLY_HELD_OUT.fullmatch(os.path.basename(path)) for path in held_out):
        training = [path for path in training if TRAINING.search(names[path])]
    if training and held_out:
        raise SchemaError(
            f"{pattern} matches both {training[0]} and {next(iter(held_out))}, which seem to serve different purposes. "
            "Name the files that you mean, as in '*train*', or end the glob with '*' for all of them."
        )
